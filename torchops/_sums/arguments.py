"""Checks of the data, the points and the queries of a Gaussian sum."""

from torch import Tensor

from torchops._channel_first import check_batch, check_channel_first, check_mask, check_same_points
from torchops._checks import check_device, check_flag
from torchops._sums.shapes import common_items

MAX_POSITION = 1e11


def check_data(data: Tensor, pos: Tensor, normalize: bool, **others: Tensor | None) -> None:
    """`others` are the masks and the queries."""
    check_channel_first("data", data, "C")
    check_channel_first("pos", pos, "D")
    check_same_points("data", data, "pos", pos)
    check_flag("normalize", normalize)
    for name, tensor in others.items():
        check_batch(name, tensor, data.shape[0])


def count_items(
    pos: Tensor, mask: Tensor | None, query: Tensor | None, query_mask: Tensor | None, pos_name: str
) -> int:
    """Checks the rest against `pos`. Returns how many batch items have points of their own."""
    check_mask("mask", mask, pos_name, pos)
    if query is not None:
        check_channel_first("query", query, "D")
        check_device("query", query, "pos", pos.device)
        if query.shape[1] != pos.shape[1]:
            raise ValueError(
                f"query must have pos's {pos.shape[1]} channels (D), got {query.shape[1]}"
            )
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
    return common_items(pos, mask, query, query_mask)
