"""MXNet's softmax_cross_entropy and TorchCriterion."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchops._checks import (
    FLOAT_DTYPES,
    check_callable,
    check_count,
    check_device,
    check_factor,
    check_tensor,
)
from torchops._harness import Differentiable, modes
from torchops._harness.subclasses import call_on_subclasses, has_subclass
from torchops._numerics import compute_dtype
from torchops.logits import cross_entropy

_LARGEST_ROW_LOSS = -math.log(1e-8)
_LABEL_DTYPES = (*FLOAT_DTYPES, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
# MXNet ignores no label. No float truncates to this one.
_NO_LABEL = -(2**63) + 1


class CapRowLosses(Differentiable):
    """Caps the value but not the gradient. Adding a detached correction would turn inf into NaN."""

    name = "cap_row_losses"
    differentiable = ("losses",)
    has_kernels = False

    class Inputs(NamedTuple):
        losses: Tensor

    def reference(self, inputs: Inputs) -> Tensor:
        return inputs.losses.clamp(max=_LARGEST_ROW_LOSS)

    shapes = composite = reference

    def vmap(self, inputs: Inputs, dims: Any, size: int) -> tuple[Tensor, int]:
        return self.dispatch(inputs), dims.losses

    def backward(self, saved: Inputs, upstream: Tensor, wanted: Sequence[bool]) -> list[Tensor]:
        return [upstream]

    def tangent(self, saved: Inputs, of_losses: Tensor) -> Tensor:
        return of_losses.clone()


_capped = CapRowLosses()


def softmax_cross_entropy(data: Tensor, label: Tensor) -> Tensor:
    """The sum of the rows' cross-entropies, each capped at ``-log(1e-8)``, with shape ``(1,)``.

    As in MXNet, the gradient ignores the cap.

    Args:
        data: logits, ``(N, C)``.
        label: class indices, ``(N,)``. Floats are truncated.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, shape or device.
        IndexError: a label is out of range. On CUDA that is a device-side assertion.

    Examples:
        >>> from torchops.compat import mxnet
        >>> data = torch.tensor([[1.0, 2.0, 3.0], [11.0, 7.0, 5.0]])
        >>> mxnet.softmax_cross_entropy(data, torch.tensor([2.0, 0.0]))
        tensor([0.4282])
    """
    if has_subclass(data, label):
        return call_on_subclasses(softmax_cross_entropy, locals())
    check_tensor("data", data)
    check_tensor("label", label, _LABEL_DTYPES)
    check_device("label", label, "data", data.device)
    if data.dim() != 2 or data.shape[1] == 0 or label.shape != data.shape[:1]:
        raise ValueError(
            "data and label must have shapes (N, C) and (N,) with C > 0, "
            f"got {tuple(data.shape)} and {tuple(label.shape)}"
        )
    # Cast as it is, NaN would become class 0 on ARM.
    indices = label.nan_to_num(-1, -1, -1).long()
    if indices.is_cpu and modes.is_concrete(indices):  # Elsewhere the kernel checks them.
        strays = indices[(indices < 0) | (indices >= data.shape[1])]
        if len(strays) > 0:
            hint = "; NaN and infinity count as -1" if label.is_floating_point() else ""
            last = data.shape[1] - 1
            raise IndexError(f"label {int(strays[0])} is out of range: expected 0 to {last}{hint}")
    losses = cross_entropy(
        data, indices, ignore_index=_NO_LABEL, reduction="none", dtype=compute_dtype(data)
    )
    total = _capped(losses).sum(0, keepdim=True)
    return total if total.dtype == data.dtype or modes.autocasts(data) else total.to(data.dtype)


class TorchCriterion(nn.Module):
    """``forward(data, label)`` returns ``criterion(data, label) * grad_scale``, once for each item.

    The result has shape ``(B,)``. MXNet summed it and then divided the gradients by ``B``, so train
    on its ``.mean()``. Labels get no gradient. New code should use
    `torchops.ScaledCriterion`.

    Args:
        criterion: a Module or a function that returns one number.
        label_shape: the shape of one item's label: ``label`` is ``(B, *label_shape)``.
        grad_scale: multiplies the result, and so its gradients.

    Raises:
        TypeError: an argument has the wrong type.
        ValueError: ``label`` has another shape, or the criterion returns more than one number.

    Examples:
        >>> from torchops.compat import mxnet
        >>> criterion = mxnet.TorchCriterion(torch.nn.MSELoss(), label_shape=(3,), grad_scale=0.5)
        >>> criterion(torch.ones(2, 3), torch.zeros(2, 3))
        tensor([0.5000, 0.5000])
    """

    def __init__(
        self,
        criterion: Callable[[Tensor, Tensor], Tensor],
        label_shape: Sequence[int] = (),
        grad_scale: float = 1.0,
    ) -> None:
        super().__init__()
        check_callable("criterion", criterion)
        if not isinstance(label_shape, (tuple, list)):
            raise TypeError(f"label_shape must be a tuple of integers, got {label_shape!r}")
        self.criterion = criterion
        self.label_shape = tuple(check_count("label_shape", size, 0) for size in label_shape)
        self.grad_scale = check_factor("grad_scale", grad_scale)

    def forward(self, data: Tensor, label: Tensor) -> Tensor:
        check_tensor("data", data)
        check_tensor("label", label, (*_LABEL_DTYPES, torch.bool))
        if data.dim() == 0:
            raise ValueError("data must have shape (B, ...), got ()")
        expected = (data.shape[0], *self.label_shape)
        if label.shape != expected:
            raise ValueError(
                f"label must have shape (B, *label_shape) = {expected}, got {tuple(label.shape)}"
            )
        loss = self.criterion(data, label.detach())
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise ValueError(f"criterion must return a tensor of one number, got {got}")
        return (loss.reshape(1) * self.grad_scale).repeat(data.shape[0])

    def extra_repr(self) -> str:
        return f"label_shape={self.label_shape}, grad_scale={self.grad_scale}"
