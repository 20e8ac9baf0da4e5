"""Making a cloud, and the weighted mean over one."""

import torch
from torch import Tensor

from torchops._harness import modes
from torchops._sums.shapes import for_items, is_channels_last
from torchops.direct._cloud_kernels import Cloud, Points, find_order
from torchops.direct._cloud_operator import cloud_sum
from torchops.direct._position_check import check_positions

MAX_POINTS = 2**31 - 2**16 - 1  # the kernels number points in 32 bits


def check_point_count(name: str, items: int, like: Tensor) -> None:
    if modes.is_compiled():
        return  # This would put a bound on dynamic sizes, and the kernel checks too.
    points = items * like.shape[2:].numel()
    if points > MAX_POINTS:
        raise ValueError(
            f"{name} has too many points: batch * points is {points}, and the limit is "
            f"{MAX_POINTS}, just under 2^31; take the batch in parts"
        )


def cloud_points(
    name: str, pos: Tensor, mask: Tensor | None, items: int, *, sort: bool = True
) -> Points:
    """From float32 or float64 (B, D, *S). A grid's points are near enough without sorting."""
    pos = for_items(pos.flatten(2), items)
    present = pos.new_ones((), dtype=torch.bool) if mask is None else mask.flatten(1)
    present = present.expand(items, pos.shape[2])
    present = present & check_positions(pos.detach(), present, None, name)[:, None]
    return Points(pos, present, find_order(pos.detach(), present) if sort else None)


def sum_over(cloud: Cloud, data: Tensor, normalize: bool) -> Tensor:
    """From (B, C, *S) to (B, C, targets), in the cloud's dtype."""
    values = data.flatten(2).to(cloud.source.pos.dtype)
    return cloud_sum(values, cloud, normalize, is_channels_last(data))


def weighted_mean(data: Tensor, source: Points, target: Points, reach: float) -> Tensor:
    """`reach` counts from each target's nearest source, so no target is left without one."""
    return sum_over(Cloud(source, target, reach).from_nearest(), data, True)
