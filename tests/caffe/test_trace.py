"""A layer's `jit.trace` is right at other shapes, or raises."""

import copy

import pytest
import torch

from tests.caffe.golden import LAYER_NAMES, as_tuple, layer_case
from torchops.caffe import CaffeError

pytestmark = [
    pytest.mark.compiles,
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning"),
]


def resized(bottoms):
    """The same values repeated or cut, along one axis at a time in every bottom that shares it."""
    for axis, length in enumerate(bottoms[0].shape):
        for size in {1, length - 1, length + 1, 2 * length + 1} - {0, length}:
            places = torch.arange(size) % length
            yield [
                b.index_select(axis, places) if b.shape[axis : axis + 1] == (length,) else b
                for b in bottoms
            ]


# Tracing raises where a kernel overhangs.
@pytest.mark.parametrize("name", sorted(set(LAYER_NAMES) - {"conv_overhanging_kernel"}))
def test_every_layer(name):
    _, op, bottoms = layer_case(name)
    op, bottoms = op.eval(), [bottom.detach() for bottom in bottoms]
    cases = []
    for shaped in [bottoms, *resized(bottoms)]:
        try:
            cases.append((shaped, as_tuple(copy.deepcopy(op)(*shaped))))
        except (CaffeError, IndexError):
            continue
    for traced_with, _ in cases[:: max(len(cases) // 4, 1)]:
        trace = torch.jit.trace(copy.deepcopy(op), tuple(traced_with), check_trace=False)
        for shaped, expected in cases:
            try:
                actual = as_tuple(trace(*shaped))
            except (RuntimeError, torch.jit.Error):
                assert shaped is not traced_with
                continue
            shapes = [tuple(traced_with[0].shape), tuple(shaped[0].shape)]
            torch.testing.assert_close(
                actual, expected, equal_nan=True, rtol=1e-4, atol=1e-4, msg=f"{shapes} differ"
            )
