"""The Gaussian's own derivative, as further sums.

Moving target q and source p changes their weight by (p - q) . (dq - dp) times itself. For a direct
sum that is exact, and on the lattice it is the smooth gradient. The further sums follow the same
rule, so it holds to any order. It subtracts sums as large as the positions, so it runs in float64;
first-order backward passes have kernels that take the differences first.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from torchops._numerics import widest_dtype
from torchops._sums.derivatives import Side
from torchops._sums.shapes import by_channel

Sum = Callable[[Tensor], Tensor]

# Axes share a sum, and so its weights, up to this many channels.
_CHANNELS_AT_ONCE = 32


def _weighted_sums(apply: Sum, factors: Tensor, data: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """apply(factor * data) for each axis's factor, as (B, a few axes, C, *S)."""
    channels = int(data.shape[1])
    step = max(1, _CHANNELS_AT_ONCE // max(1, channels))
    for first in range(0, int(factors.shape[1]), step):
        axes = slice(first, first + step)
        products = factors[:, axes, None] * data[:, None]
        batch, count = products.shape[:2]
        sums = apply(products.reshape(batch, count * channels, *data.shape[2:]))
        yield axes, sums.reshape(batch, count, channels, *sums.shape[2:])


def _gradient(apply: Sum, cotangent: Tensor, data: Tensor, sources: Tensor, targets: Tensor) -> Any:
    pulls = [(cotangent[:, None] * s).sum(2) for _, s in _weighted_sums(apply, sources, data)]
    gradient = torch.cat(pulls, dim=1) - targets * (cotangent * apply(data)).sum(1, keepdim=True)
    return gradient.sum_to_size(targets.shape)


class GaussianRule:
    """`apply` and `apply_adjoint` must be differentiable in the positions, by this rule."""

    def __init__(self, apply: Sum, apply_adjoint: Sum, source: Side, target: Side) -> None:
        self._apply, self._apply_adjoint = apply, apply_adjoint
        self.source, self.target = source, target
        self.dtype = widest_dtype(source.present)

    def apply(self, data: Tensor) -> Tensor:
        return self._apply(data)

    def apply_adjoint(self, cotangent: Tensor) -> Tensor:
        return self._apply_adjoint(cotangent)

    def source_gradient(self, cotangent: Tensor, data: Tensor) -> Any:
        sources, targets = self._centered()
        return _gradient(self.apply_adjoint, data, cotangent, targets, sources)

    def target_gradient(self, cotangent: Tensor, data: Tensor) -> Any:
        return _gradient(self.apply, cotangent, data, *self._centered())

    def moved(self, data: Tensor, of_source: Tensor | None, of_target: Tensor | None) -> Tensor:
        (sources, targets), terms = self._centered(), []
        if of_source is not None:
            steps = self.source.keep(of_source).to(self.dtype)
            terms.append(-self.apply((sources * steps).sum(1, keepdim=True) * data))
            for axes, sums in _weighted_sums(self.apply, steps, data):
                terms.append((targets[:, axes, None] * sums).sum(1))
        if of_target is not None:
            steps = self.target.keep(of_target).to(self.dtype)
            terms.append(-(targets * steps).sum(1, keepdim=True) * self.apply(data))
            for axes, sums in _weighted_sums(self.apply, sources, data):
                terms.append((steps[:, axes, None] * sums).sum(1))
        return sum(terms[1:], terms[0])

    def _centered(self) -> tuple[Tensor, Tensor]:
        """Both sides' positions, after the sources' box is moved until it touches 0.

        Unlike the mean, which one outlier drags away, this makes no position larger.
        """
        pos, present = self.source.pos.detach().to(self.dtype), self.source.present
        center = pos.new_zeros(pos.shape[:2])
        if pos.numel() > 0:
            low = torch.where(present, pos, math.inf).flatten(2).amin(2)
            high = torch.where(present, pos, -math.inf).flatten(2).amax(2)
            center = torch.where(low <= high, low.clamp(min=0) + high.clamp(max=0), 0)
        sources, targets = (
            side.keep(side.pos.to(self.dtype) - by_channel(center, side.pos))
            for side in (self.source, self.target)
        )
        return sources, targets


class Scaled:
    """Positions that are features, (B, D, *S), times a scale for each axis, (B, D)."""

    def __init__(self, features: Side, scales: Tensor) -> None:
        dtype = widest_dtype(scales)
        self._keep = features.keep
        self._features = features.keep(features.pos).to(dtype)
        self._scales = by_channel(scales.to(dtype), features.pos)
        self.side = Side(self._features * self._scales, features.present)

    def gradients(self, of_positions: Tensor) -> tuple[Tensor, Tensor]:
        """Those of the features and of the scales, for each batch item."""
        of_scales = (of_positions * self._features).sum(tuple(range(2, of_positions.dim())))
        return of_positions * self._scales, of_scales

    def tangent(self, of_features: Tensor | None, of_scales: Tensor | None) -> Tensor | None:
        terms = [] if of_features is None else [self._keep(of_features) * self._scales]
        if of_scales is not None:
            terms.append(self._features * by_channel(of_scales, self._features))
        return sum(terms[1:], terms[0]) if terms else None
