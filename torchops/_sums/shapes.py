"""Shapes and layouts of channel-first tensors, whose batch size may be 1 for a whole batch."""

from functools import reduce
from typing import Any

import torch
from torch import Tensor

from torchops._harness import modes


def is_channels_last(data: Tensor) -> bool:
    return bool(data.shape[1] > 1 and data.stride(1) == 1 and not data.is_contiguous())


def with_channels(like: Tensor, channels: int) -> Tensor:
    return like.new_empty((like.shape[0], channels, *like.shape[2:]))


def empty_channels(like: Tensor, shape: tuple[int, ...], channels_last: bool) -> Tensor:
    order = [0, *range(2, len(shape)), 1] if channels_last else list(range(len(shape)))
    return torch.empty_permuted(shape, order, dtype=like.dtype, device=like.device)


def by_channel(values: Tensor, like: Tensor) -> Tensor:
    """(B, C), shaped to multiply `like`, (B, C, *S)."""
    return values.reshape(*values.shape, *[1] * (like.dim() - 2))


def common_items(*tensors: Tensor | None) -> int:
    """The batch size that they broadcast to."""
    sizes = [tensor.shape[0] for tensor in tensors if tensor is not None]
    if modes.is_jit_traced():  # Sizes are tensors then, and may be 1 only in the example.
        return reduce(lambda one, other: torch.where(one == 1, other, one), sizes)  # type: ignore
    return next((size for size in sizes if size != 1), sizes[0])


def for_items(tensor: Tensor | None, items: int) -> Any:
    if tensor is None or (not modes.is_jit_traced() and tensor.shape[0] == items):
        return tensor
    return tensor.expand(items, *tensor.shape[1:])


def leading(tensor: Tensor, dim: int | None, size: int) -> Tensor:
    """With vmap's axis first, whether or not it is mapped."""
    return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)


def mapped_as_batch(operator: Any, inputs: Any, dims: Any, size: int) -> tuple[Tensor, int]:
    """The vmap rule of an operator whose tensors all have a batch axis, and whose result is one."""
    flat = zip(operator.layout.flatten(inputs), operator.layout.flatten(dims), strict=True)
    values = [leading(v, dim, size) if isinstance(v, Tensor) else v for v, dim in flat]
    batch = common_items(*(v.transpose(0, 1) for v in values if isinstance(v, Tensor)))
    folded = [
        v.expand(size, batch, *v.shape[2:]).flatten(0, 1) if isinstance(v, Tensor) else v
        for v in values
    ]
    return operator.overload(*folded).unflatten(0, (size, batch)), 0


def pixel_lines(like: Tensor) -> list[Tensor]:
    """The indices of each spatial axis of a float tensor."""
    return [torch.arange(size, dtype=like.dtype, device=like.device) for size in like.shape[2:]]
