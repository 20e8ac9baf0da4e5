"""Checks of sigmas and spacings."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from torchops._harness import modes
from torchops._numerics import compute_dtype

# One number, or one per axis or channel; as a tensor, also a row of those for each batch item.
Scales = float | Sequence[float] | Sequence[Tensor] | Tensor

_LARGEST_FLOAT32 = torch.finfo(torch.float32).max  # `new_full` refuses more; a product is infinite.


def _checked_number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float, Real)):
        raise TypeError(
            f"{name} must be a number, a sequence of numbers or a tensor, "
            f"got {type(value).__name__}"
        )
    if not float(value) > 0:
        raise ValueError(f"{name} must be positive, got {value}")
    return float(value)


def _has_rows(entry: Any) -> bool:
    return isinstance(entry, (list, tuple)) or (isinstance(entry, Tensor) and entry.dim() > 1)


def checked_scales(name: str, scales: Any) -> float | tuple[float, ...] | Tensor:
    """Checks all that can be checked without reading a tensor's values."""
    if isinstance(scales, Tensor):
        if scales.dtype == torch.bool or scales.is_complex():
            raise TypeError(f"{name} must hold real numbers, got {scales.dtype}")
        if scales.dim() > 2:
            raise ValueError(f"{name} must have at most two axes, got {tuple(scales.shape)}")
        return scales
    if not isinstance(scales, (int, float, list, tuple)) and hasattr(scales, "tolist"):
        scales = scales.tolist()  # from NumPy
    if isinstance(scales, (list, tuple)) and any(map(_has_rows, scales)):
        raise TypeError(f"{name} must be one tensor, (B, 1) or (B, n), to differ by batch item")
    if not isinstance(scales, (list, tuple)):
        return _checked_number(name, scales)
    tensors = [value for value in scales if isinstance(value, Tensor)]
    if not tensors:
        return tuple(_checked_number(name, value) for value in scales)
    dtype, device = compute_dtype(*tensors), tensors[0].device
    pieces = [checked_scales(name, value) for value in scales]
    return torch.cat([torch.as_tensor(p, dtype=dtype, device=device).reshape(-1) for p in pieces])


def per_axis(
    name: str, scales: Scales, count: int, unit: str, like: Tensor, batch: int | None
) -> Tensor:
    """(batch or 1, count). With no `batch`, they cannot differ by item."""
    values = checked_scales(name, scales)
    if isinstance(values, Tensor):
        # A later check refuses NaN and names the cause, so the device is not waited for here.
        values = values.to(like)
        values = torch.where(values > 0, values, math.nan)
    elif isinstance(values, float) and count == 0:
        values = like.new_empty(1)
    elif isinstance(values, float) and not modes.is_compiled() and values < _LARGEST_FLOAT32:
        values = like.new_full((), values)
    elif isinstance(values, float):
        values = like.new_ones(()) * values  # Unlike a constant, this needs no recompile to change.
    else:
        values = like.new_tensor(values)
    values = values if values.dim() == 2 else values.reshape(1, -1)
    if batch is None and (values.shape[0] != 1 or values.shape[1] not in (1, count)):
        raise ValueError(f"{name} must have 1 value or {count}, one per {unit}, got {scales}")
    if values.shape[0] != 1 and values.shape[0] != batch:
        raise ValueError(
            f"{name} must have batch size {batch} or 1 on the first of its two axes, "
            f"got shape {tuple(values.shape)}"
        )
    if values.shape[1] != 1 and values.shape[1] != count:
        raise ValueError(
            f"{name} must have 1 value or {count}, one per {unit}, got {values.shape[1]}; to "
            f"differ by batch item, it must have shape (B, 1) or (B, {count})"
        )
    return values.expand(-1, count)
