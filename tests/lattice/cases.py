"""The filter's rows in the table of autograd tests."""

import torch

import torchops
from tests.autograd_case import Case
from tests.lattice.oracles import pixel_grid


def random(*shapes):
    # bfloat16 values, so that the autocast test sees the same lattice on both sides.
    return lambda: [torch.randn(shape).bfloat16().double() for shape in shapes]


def every_third_masked(like):
    count = like.shape[0] * like.shape[2]
    return (torch.arange(count, device=like.device) % 3 != 1).view(like.shape[0], -1)


def normalized(data, pos):
    return torchops.permutohedral_filter(data, pos, True)


def masked_queries(data, pos, query):
    masks = {"mask": every_third_masked(pos), "query_mask": every_third_masked(query)}
    return torchops.permutohedral_filter(data, pos, True, query=query, **masks)


def transposed(data, pos, query):
    return torchops.Lattice(pos, query=query).filter(data, True, transpose=True)


CASES = [
    Case("filter", torchops.permutohedral_filter, random((2, 2, 6), (2, 3, 6))),
    Case("filter-normalized-shared", normalized, random((2, 2, 7), (1, 2, 7))),
    Case("filter-pixel-grid", normalized, lambda: [*random((1, 2, 3, 4))(), pixel_grid(3, 4) / 2]),
    Case("filter-masked-queries", masked_queries, random((2, 1, 6), (2, 2, 6), (2, 2, 4))),
    Case("filter-transposed", transposed, random((1, 2, 4), (1, 2, 7), (1, 2, 4))),
    Case(
        "filter-function",
        lambda data, pos: torchops.PermutohedralFunction.apply(data, pos, True)[0],
        random((1, 2, 7), (1, 2, 7)),
    ),
]
