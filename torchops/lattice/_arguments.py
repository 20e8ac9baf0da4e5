"""Checks of the filter's arguments."""

import math
from collections.abc import Sequence

from torch import Tensor

from torchops._channel_first import check_channel_first
from torchops._harness import modes
from torchops._sums.arguments import count_items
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
    check_dims(pos_name, pos.shape)
    items = count_items(pos, mask, query, query_mask, pos_name)
    queries = (0,) if query is None else query.shape[2:]
    check_size(pos_name, items, pos.shape[1], pos.shape[2:], queries)
    return items
