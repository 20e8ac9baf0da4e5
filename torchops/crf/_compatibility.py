"""A term's compatibility: how much each class attracts each other."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchops._checks import FLOAT_DTYPES, INTEGER_DTYPES, check_factor, check_tensor

# A number (Potts), (C,) or (C, C).
Compatibility = float | Sequence[float] | Sequence[Sequence[float]] | Tensor


def _checked_numbers(name: str, value: Any) -> Any:
    """A float, or nested lists of them."""
    if isinstance(value, Tensor) and value.requires_grad:
        raise TypeError(f"{name} would lose the gradients of the tensors in a list; stack them")
    if not isinstance(value, (int, float, list, tuple)) and hasattr(value, "tolist"):
        value = value.tolist()  # from NumPy, or a tensor in a list
    if isinstance(value, (list, tuple)):
        return [_checked_numbers(name, entry) for entry in value]
    return check_factor(name, value)


def checked_compatibility(name: str, value: Any, classes: int) -> float | Tensor:
    """`classes` is the logits' channel count; one channel stands for two classes."""
    if not isinstance(value, Tensor):
        numbers = _checked_numbers(name, value)
        if isinstance(numbers, float):
            return numbers
        try:
            value = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        except (TypeError, ValueError) as error:
            raise TypeError(f"{name} must be a number, a vector or a matrix: {error}") from None
    check_tensor(name, value, (*FLOAT_DTYPES, *INTEGER_DTYPES))
    count = max(classes, 2)
    if value.shape not in ((), (count,), (count, count), (classes,)):
        raise ValueError(
            f"{name} must be a number, or have shape ({count},) or ({count}, {count}) for "
            f"{count} classes, got {tuple(value.shape)}"
        )
    return value  # type: ignore[no-any-return]
