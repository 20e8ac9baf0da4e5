"""MXNet's softmax_cross_entropy and TorchCriterion."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchops import _library
from torchops._checks import (
    FLOAT_DTYPES,
    check_callable,
    check_count,
    check_device,
    check_factor,
    check_tensor,
)
from torchops._dtypes import compute_dtype
from torchops.logits._cross_entropy import cross_entropy

_LARGEST_ROW_LOSS = -math.log(1e-8)
_LABEL_DTYPES = (*FLOAT_DTYPES, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
# MXNet ignores no label. No float truncates to this one.
_NO_LABEL = -(2**63) + 1

_cap: Any = _library.define(
    "cap_row_losses(Tensor losses) -> Tensor",
    reference=lambda losses: losses.clamp(max=_LARGEST_ROW_LOSS),
    fake=torch.empty_like,
    vmap=lambda info, in_dims, losses: (_cap(losses), in_dims[0]),
    native=False,
)


@_library.traceable
class _CapValue(torch.autograd.Function):
    """Caps the value but not the gradient. Adding a detached correction would turn inf into NaN."""

    generate_vmap_rule = True

    @staticmethod
    def forward(losses: Tensor) -> Any:
        return _cap(losses)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        return upstream

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor) -> Tensor:
        _library.refuse_nested_forward_mode()
        return tangent.clone()


_library.register_autograd(_cap, _CapValue)


def softmax_cross_entropy(data: Tensor, label: Tensor) -> Tensor:
    """The sum of the rows' cross-entropies, each capped at ``-log(1e-8)``, with shape ``(1,)``.

    As in MXNet, the gradient ignores the cap.

    Args:
        data: logits, ``(N, C)``.
        label: class indices, ``(N,)``. Floats are truncated.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, shape or device.
        IndexError: a label is out of range. On CUDA that is a device-side assertion.

    Example:
        >>> from torchops.compat import mxnet
        >>> data = torch.tensor([[1.0, 2.0, 3.0], [11.0, 7.0, 5.0]])
        >>> mxnet.softmax_cross_entropy(data, torch.tensor([2.0, 0.0]))
        tensor([0.4282])
    """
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
    try:
        losses = cross_entropy(
            data, indices, ignore_index=_NO_LABEL, reduction="none", dtype=compute_dtype(data)
        )
    except IndexError as error:
        message = str(error).replace("target", "label").partition(", or ignore_index")[0]
        hint = "; NaN and infinity count as -1" if label.is_floating_point() else ""
        raise IndexError(message + hint) from None
    capped: Tensor = _library.apply(_CapValue, losses)
    total = capped.sum(0, keepdim=True)
    return total if total.dtype == data.dtype or _library.autocasts(data) else total.to(data.dtype)


class TorchCriterion(nn.Module):
    """``forward(data, label)`` returns ``criterion(data, label) * grad_scale``, once for each item.

    The result has shape ``(B,)``. MXNet summed it and then divided the gradients by ``B``, so train
    on its ``.mean()``. Labels get no gradient. New code should use
    :class:`torchops.ScaledCriterion`.

    Args:
        criterion: a Module or a function that returns one number.
        label_shape: the shape of one item's label: ``label`` is ``(B, *label_shape)``.
        grad_scale: multiplies the result, and so its gradients.

    Raises:
        TypeError: an argument has the wrong type.
        ValueError: ``label`` has another shape, or the criterion returns more than one number.

    Example:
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
