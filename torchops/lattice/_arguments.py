"""Checks of the filter's arguments."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torchops._checks import FLOAT_DTYPES, check_device, check_tensor
from torchops.lattice._geometry import MAX_DIMS

MAX_CORNERS = 2**31 - 2**16 - 1  # the kernels number corners in 32 bits


def check_channel_first(
    name: str, value: Tensor, channels: str, dtypes: Sequence[torch.dtype] = FLOAT_DTYPES
) -> None:
    check_tensor(name, value, dtypes)
    if value.dim() < 3:
        raise ValueError(
            f"{name} must have shape (B, {channels}, *S) with at least one spatial axis, "
            f"got {tuple(value.shape)}"
        )


def check_same_points(name: str, value: Tensor, other_name: str, other: Tensor) -> None:
    """`other` must lie on the same points as `value`, with the same batch size or 1."""
    check_device(name, value, other_name, other.device)
    if value.shape[2:] != other.shape[2:]:
        raise ValueError(
            f"{name} must have {other_name}'s spatial shape, {tuple(other.shape[2:])}, got "
            f"{tuple(value.shape[2:])}; both are channel-first, (B, C, *S)"
        )
    if other.shape[0] != 1 and other.shape[0] != value.shape[0]:
        raise ValueError(
            f"{name} must have {other_name}'s batch size, {other.shape[0]}, got {value.shape[0]}"
        )


def check_mask(name: str, mask: Tensor | None, points_name: str, points: Tensor) -> None:
    if mask is None:
        return
    check_tensor(name, mask, [torch.bool])
    check_device(name, mask, points_name, points.device)
    if mask.dim() != points.dim() - 1 or mask.shape[1:] != points.shape[2:]:
        raise ValueError(
            f"{name} must have shape (B, *S) with {points_name}'s spatial shape, "
            f"{tuple(points.shape[2:])}, got {tuple(mask.shape)}"
        )


def check_dims(name: str, shape: Sequence[int]) -> None:
    if not 1 <= shape[1] <= MAX_DIMS:
        raise ValueError(
            f"{name} must have 1 to {MAX_DIMS} channels (D), got {shape[1]} in shape {tuple(shape)}"
        )


def check_size(name: str, items: int, dims: int, *shapes: Sequence[int]) -> None:
    if torch.compiler.is_compiling():
        return  # This would put a bound on dynamic sizes, and the kernel checks too.
    corners = items * (dims + 1) * sum(math.prod(shape) for shape in shapes)
    if corners > MAX_CORNERS:
        raise ValueError(
            f"{name} has too many points: batch * (points + queries) * (D + 1) is {corners}, and "
            f"the limit is {MAX_CORNERS}, just under 2^31; filter the batch in parts"
        )


def check_positions(
    pos: Tensor, mask: Tensor | None, query: Tensor | None, query_mask: Tensor | None
) -> int:
    """Returns the number of batch items that get a lattice of their own."""
    check_channel_first("pos", pos, "D")
    dims = pos.shape[1]
    check_dims("pos", pos.shape)
    check_mask("mask", mask, "pos", pos)
    if query is not None:
        check_channel_first("query", query, "D")
        check_device("query", query, "pos", pos.device)
        if query.shape[1] != dims:
            raise ValueError(f"query must have pos's {dims} channels (D), got {query.shape[1]}")
        check_mask("query_mask", query_mask, "query", query)
    elif query_mask is not None:
        raise ValueError("query_mask needs a query; use mask for the points of pos")

    items = pos.shape[0]
    for name, tensor in (("mask", mask), ("query", query), ("query_mask", query_mask)):
        if tensor is None or tensor.shape[0] == 1:
            continue
        if items != 1 and items != tensor.shape[0]:
            raise ValueError(f"{name} must have batch size {items} or 1, got {tensor.shape[0]}")
        items = tensor.shape[0]
    check_size("pos", items, dims, pos.shape[2:], (0,) if query is None else query.shape[2:])
    return items


def check_batch(name: str, tensor: Tensor | None, batch: int) -> None:
    """Leaves whatever is not a tensor with a batch axis to the other checks."""
    if not isinstance(tensor, Tensor) or tensor.dim() < 2:
        return
    if tensor.shape[0] != 1 and tensor.shape[0] != batch:
        raise ValueError(
            f"{name} must have batch size {batch} or 1 on its first axis, "
            f"got shape {tuple(tensor.shape)}"
        )
