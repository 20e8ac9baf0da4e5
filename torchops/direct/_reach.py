"""How far the sums go, as squared distances in sigmas. csrc/direct/window_shape.h has the same.

Those with a visible step are irrational, so that no round sigma puts a point on it, where gradcheck
would fail.
"""

import math
from collections.abc import Sequence

import torch

SEPARABLE_REACH = 1.5 * math.pi**2


def window_radius(axes: int) -> float:
    """It leaves out under 2% of the Gaussian's variance, which is what blurs a smooth image."""
    return math.sqrt(9.869604401089358 + axes * 4 / 3)  # pi^2; Dynamo would make math.pi symbolic.


def window_reach(scales: Sequence[float]) -> float:
    """Below a sigma of one pixel, it is counted from the nearest neighbour's weight."""
    return window_radius(len(scales)) ** 2 + max(min(scales) ** 2 - 1, 0)


def cloud_reach(dtype: torch.dtype) -> float:
    """Pairs that weigh under 2^-36 of a target's heaviest are left out; in float64, 2^-64."""
    return 2 * math.log(2) * (64 if dtype == torch.float64 else 36)


def steps_within(reach: float, scale: float, size: int) -> int:
    """On an axis of `size` points."""
    return int(min(math.sqrt(reach) / scale if scale else size, size - 1))
