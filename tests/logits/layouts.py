"""Inputs that reach each regime of the kernels, and how closely results must match float64."""

from dataclasses import dataclass

import pytest
import torch

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: str(dtype)[6:])


@dataclass(frozen=True)
class Layout:
    name: str
    shape: tuple
    # Takes a contiguous tensor of that shape to a view of equal values with other strides.
    arrange: object = None

    def place(self, values, device, dtype):
        values = values.to(device, dtype, copy=True)
        return self.arrange(values) if self.arrange else values


def classes_last(values):
    return values.movedim(1, -1).contiguous().movedim(-1, 1)


def axes_reversed(values):
    order = list(reversed(range(values.dim())))
    return values.permute(order).contiguous().permute(order)


def with_gaps(values):
    return torch.stack([values, torch.full_like(values, torch.nan)], -1)[..., 0]


def off_alignment(values):
    return torch.cat([values.new_zeros(1), values.flatten()])[1:].view(values.shape)


# The comments say: on the CPU; on CUDA.
LAYOUTS = [
    Layout("one_class", (5, 1)),
    # Transposed in squares; through a tile, whose last is partial and ends between packs.
    Layout("rows_3", (301, 3)),
    Layout("rows_21", (131, 21)),
    # Whole squares; teams of one or two threads, and of several.
    Layout("rows_8", (37, 8)),
    Layout("rows_64", (19, 64)),
    # Along rows, with a partial vector; a tile whose rows are shared among threads.
    Layout("rows_101", (35, 101)),
    # Rows that start at every offset from a pack, in teams within a warp and of several warps.
    Layout("rows_413", (9, 413)),
    Layout("rows_2051", (9, 2051)),
    # Many blocks, on several threads; wider than shared memory.
    Layout("rows_70001", (3, 70001)),
    # Planes of several spans; tiles of planes, the last partial.
    Layout("planes", (2, 21, 27, 48)),
    Layout("planes_of_150", (2, 150, 72)),
    # Planes that end inside a vector; a thread a row, and a team a row.
    Layout("odd_planes", (3, 11, 7, 7)),
    Layout("odd_planes_of_700", (1, 700, 35)),
    Layout("planes_within_a_vector", (45, 5, 3)),
    Layout("few_long_interleaved_rows", (1, 4100, 2)),
    Layout("channels_last", (2, 21, 9, 10), classes_last),
    Layout("sequence", (2, 300, 5), classes_last),
    Layout("transposed", (40, 13), axes_reversed),
    Layout("rows_out_of_order", (3, 5, 4, 6), axes_reversed),
    Layout("gaps", (6, 7, 5), with_gaps),
    Layout("off_alignment", (5, 200), off_alignment),
]
each_layout = pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: layout.name)


def assert_matches(actual, expected, scale=None):
    """Allows one rounding to the result's dtype, and a little more in the type it computes in.

    Terms of the size `scale` may have cancelled; by default that is the largest expected value.
    """
    assert actual.shape == expected.shape
    resolution = torch.finfo(actual.dtype)
    computing = 2e-13 if actual.dtype == torch.float64 else 3e-6
    scale = expected.abs().max().item() if scale is None else scale
    torch.testing.assert_close(
        actual.detach().cpu().double(),
        expected.detach(),
        rtol=resolution.eps / 2 + computing,
        atol=computing * scale + resolution.smallest_normal * resolution.eps,
    )


def random_values(shape, dtype, spread=1.0):
    """float64 values that `dtype` holds exactly."""
    return (torch.randn(shape, dtype=torch.float64) * spread).to(dtype).double()
