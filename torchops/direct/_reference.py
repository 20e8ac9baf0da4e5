"""The direct sums in plain torch, for devices without kernels. Clouds take every pair."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchops._numerics import reciprocal_or_zero
from torchops._sums.shapes import by_channel, for_items
from torchops.direct import _reach

_PAIRS_AT_ONCE = 2**22


def _overlap(offset: int, size: int) -> tuple[slice, slice]:
    """The points of an axis that have another at `offset`, and those others."""
    start, stop = max(-offset, 0), min(size - offset, size)
    return slice(start, stop), slice(start + offset, stop + offset)


def _window_offsets(scales: list[float], shape: Sequence[int]) -> Iterator[tuple[Any, Any, float]]:
    """Each one's targets, sources and squared distance."""
    reach = _reach.window_reach(scales)
    radii = [_reach.steps_within(reach, *axis) for axis in zip(scales, shape, strict=True)]
    for offsets in itertools.product(*(range(-radius, radius + 1) for radius in radii)):
        squared = sum((offset * scale) ** 2 for offset, scale in zip(offsets, scales, strict=True))
        if squared <= reach:
            targets, sources = zip(*map(_overlap, offsets, shape), strict=True)
            yield (..., *targets), (..., *sources), squared


def window_sum(
    data: Tensor, guide: Tensor, scales: Tensor, mask: Tensor | None, normalize: bool
) -> Tensor:
    batch, _, *shape = data.shape
    present = torch.ones_like(guide[:, :1], dtype=torch.bool) if mask is None else mask[:, None]
    guide = for_items(torch.where(present, guide, 0), batch)
    values = torch.where(present, torch.cat([data, data.new_ones(batch, 1, *shape)], dim=1), 0)
    sums = torch.zeros_like(values)
    for item, own_scales in enumerate(for_items(scales, batch)):
        colors = by_channel(own_scales[None, len(shape) :], guide)[0]
        for targets, sources, spatial in _window_offsets(own_scales[: len(shape)].tolist(), shape):
            differences = (guide[item][targets] - guide[item][sources]) * colors
            weights = torch.exp(-(differences.square().sum(0) + spatial) / 2)
            sums[item][targets] += weights * values[item][sources]
    output = sums[:, :-1] * reciprocal_or_zero(sums[:, -1:]) if normalize else sums[:, :-1]
    return torch.where(present, output, 0)


def separable_sum(data: Tensor, scales: Tensor, powers: list[int]) -> Tensor:
    for axis, power in enumerate(powers):
        lines, size = data.movedim(axis + 2, -1), data.shape[axis + 2]
        sums = torch.zeros_like(lines)
        for item, scale in enumerate(for_items(scales, len(data))[:, axis].tolist()):
            radius = _reach.steps_within(_reach.SEPARABLE_REACH, scale, size)
            for offset in range(-radius, radius + 1):
                targets, sources = _overlap(offset, size)
                weight = math.exp(-((offset * scale) ** 2) / 2) * offset**power
                sums[item, ..., targets] += weight * lines[item, ..., sources]
        data = sums.movedim(-1, axis + 2)
    return data


def _excesses(source: Any, target: Any) -> Iterator[Tensor]:
    """Squared distances less the shifts, (B, some targets, sources); infinite for absent points."""
    step = max(1, _PAIRS_AT_ONCE // max(1, source.pos.numel()))
    for first in range(0, max(1, target.pos.shape[2]), step):
        some = slice(first, first + step)
        squared = (target.pos[..., some, None] - source.pos[:, :, None]).square().sum(1)
        if source.shifts is not None:
            squared -= source.shifts[:, None]
        if target.shifts is not None:
            squared -= target.shifts[:, some, None]
        exists = target.present[:, some, None] & source.present[:, None]
        yield torch.where(exists, squared, math.inf)


def nearest(source: Any, target: Any) -> Tensor:
    if source.pos.shape[2] == 0:
        return torch.zeros_like(target.present, dtype=target.pos.dtype)
    least = torch.cat([squared.amin(2) for squared in _excesses(source, target)], dim=1)
    return least.nan_to_num(posinf=0)


def _within_reach(data: Tensor, weights: Tensor) -> Tensor:
    """data @ weights.mT, where a weight of 0 hides even a NaN."""
    sums = [torch.where(weights > 0, weights * line[:, None], 0).sum(2) for line in data.unbind(1)]
    return torch.stack(sums, dim=1)


def cloud_sum(data: Tensor, source: Any, target: Any, reach: float, normalize: bool) -> Tensor:
    data, blocks = torch.where(source.present[:, None], data, 0), []
    is_finite = data.isfinite().all()
    for excess in _excesses(source, target):
        weights = torch.where(excess <= reach, torch.exp(-excess / 2), 0)
        if normalize:
            weights = weights * reciprocal_or_zero(weights.sum(2, keepdim=True))
        with torch.autocast(data.device.type, enabled=False):
            blocks.append(data @ weights.mT if is_finite else _within_reach(data, weights))
    return torch.where(target.present[:, None], torch.cat(blocks, dim=2), 0)
