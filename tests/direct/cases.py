"""`gauss_transform`'s rows in the table of autograd tests."""

import torchops
from tests.autograd_case import Case
from tests.lattice.cases import every_third_masked, random


def masked_queries(data, pos, query):
    masks = {"mask": every_third_masked(pos), "query_mask": every_third_masked(query)}
    return torchops.gauss_transform(data, pos, True, query=query, **masks)


def shared_density(data, pos, query):
    return torchops.gauss_transform(data, pos, query=query)


CASES = [
    Case("transform", torchops.gauss_transform, random((2, 2, 6), (2, 3, 6))),
    Case("transform-masked-queries", masked_queries, random((2, 1, 6), (2, 2, 6), (2, 2, 4))),
    Case("transform-shared", shared_density, random((2, 2, 5), (1, 2, 5), (1, 2, 3))),
]
