"""Checks of the filter's arguments."""

import math
from collections.abc import Sequence

from torch import Tensor

from torchops._channel_first import check_channel_first, check_mask
from torchops._checks import check_device
from torchops._harness import modes
from torchops.lattice._geometry import MAX_DIMS

MAX_CORNERS = 2**31 - 2**16 - 1  # the kernels number corners in 32 bits


def check_dims(name: str, shape: Sequence[int]) -> None:
    if not 1 <= shape[1] <= MAX_DIMS:
        raise ValueError(
            f"{name} must have 1 to {MAX_DIMS} channels (D), got {shape[1]} in shape {tuple(shape)}"
        )


def check_size(name: str, items: int, dims: int, *shapes: Sequence[int]) -> None:
    if modes.is_compiled():
        return  # This would put a bound on dynamic sizes, and the kernel checks too.
    corners = items * (dims + 1) * sum(math.prod(shape) for shape in shapes)
    if corners > MAX_CORNERS:
        raise ValueError(
            f"{name} has too many points: batch * (points + queries) * (D + 1) is {corners}, and "
            f"the limit is {MAX_CORNERS}, just under 2^31; filter the batch in parts"
        )


def check_limits(name: str, shape: Sequence[int]) -> None:
    """Refuses positions of `shape`, (B, D, *S), before they are made."""
    check_dims(name, shape)
    check_size(name, shape[0], shape[1], shape[2:])


def check_positions(
    pos: Tensor, mask: Tensor | None, query: Tensor | None, query_mask: Tensor | None, pos_name: str
) -> int:
    """Returns the number of batch items that get a lattice of their own."""
    check_channel_first(pos_name, pos, "D")
    dims = pos.shape[1]
    check_dims(pos_name, pos.shape)
    check_mask("mask", mask, pos_name, pos)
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
    check_size(pos_name, items, dims, pos.shape[2:], (0,) if query is None else query.shape[2:])
    return items
