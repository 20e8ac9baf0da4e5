"""The sum in a window, differentiable in the data, the guide and the scales."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchops._harness import Differentiable, Operator
from torchops._sums.derivatives import Derivatives, Side
from torchops._sums.gaussian_rule import GaussianRule, Scaled
from torchops._sums.shapes import (
    common_items,
    empty_channels,
    mapped_as_batch,
    pixel_lines,
    with_channels,
)
from torchops.direct import _reference


class Window(NamedTuple):
    """A point's features are its indices and then the guide. Each batch size may be 1."""

    guide: Tensor  # (B, G, *S), float32 or float64
    scales: Tensor  # (B, len(S) + G), likewise: each feature's unit over its sigma
    mask: Tensor | None  # (B, *S)

    def items(self) -> int:
        return common_items(*self)

    def present(self) -> Tensor:
        """(B, 1, *S)"""
        known = self.guide.new_ones((), dtype=torch.bool) if self.mask is None else self.mask
        return known.expand(self.items(), *self.guide.shape[2:]).unsqueeze(1)


def _apply(window: Window, data: Tensor) -> Tensor:
    guide, scales = window.guide.to(data.dtype), window.scales.to(data.dtype)
    return window_sum(data, Window(guide, scales, window.mask), False, False)


class WindowSum(Differentiable):
    name = "window_sum"
    differentiable = ("data", "window.guide", "window.scales")

    class Inputs(NamedTuple):
        data: Tensor
        window: Window
        normalize: bool
        channels_last: bool

    def reference(self, inputs: Inputs) -> Tensor:
        sums = _reference.window_sum(inputs.data, *inputs.window, inputs.normalize)
        return self.shapes(inputs).copy_(sums)

    def shapes(self, inputs: Inputs) -> Tensor:
        return empty_channels(inputs.data, inputs.data.shape, inputs.channels_last)

    def vmap(self, inputs: Inputs, dims: Any, size: int) -> tuple[Tensor, int]:
        return mapped_as_batch(self, inputs, dims, size)

    def save(self, inputs: Inputs, output: Tensor, wanted: Sequence[bool]) -> Inputs:
        # The sum is linear in the data, so only a derivative in the features reads it.
        return inputs if wanted[1] or wanted[2] else inputs._replace(data=None)  # type: ignore[arg-type]

    def backward(self, saved: Inputs, cotangent: Tensor, wanted: Sequence[bool]) -> list[Any]:
        derivatives, positions = self._derivatives(saved)
        for_data, for_guide, for_scales = wanted
        of_data, moved, _ = derivatives.gradients(
            cotangent, for_data, for_guide or for_scales, False
        )
        if moved is None:
            return [of_data, None, None]
        of_features, of_scales = positions.gradients(moved)
        return self._fitted(
            saved, wanted, of_data, of_features[:, cotangent.dim() - 2 :], of_scales
        )

    def fused_backward(
        self, saved: Inputs, cotangent: Tensor, wanted: Sequence[bool], may_overwrite: bool
    ) -> Any:
        if not window_backward.runs_on(cotangent.device):
            return None
        # Where the data was not kept, the kernels read only its shape.
        forward = saved if saved.data is not None else saved._replace(data=cotangent)
        return self._fitted(saved, wanted, *window_backward(cotangent, forward, *wanted))

    def tangent(self, saved: Inputs, of_data: Any, of_guide: Any, of_scales: Any) -> Tensor:
        derivatives, positions = self._derivatives(saved)
        if of_guide is not None:
            axes = of_guide.dim() - 2
            of_guide = F.pad(of_guide, (*[0, 0] * axes, axes, 0))
        return derivatives.tangent(of_data, positions.tangent(of_guide, of_scales), None)

    @staticmethod
    def _derivatives(saved: Inputs) -> tuple[Derivatives, Scaled]:
        window = saved.window
        grid = torch.stack(torch.meshgrid(*pixel_lines(window.guide), indexing="ij"))
        indices = grid.expand(window.guide.shape[0], *grid.shape)
        features = Side(torch.cat([indices, window.guide], dim=1), window.present())
        positions, apply = Scaled(features, window.scales), partial(_apply, window)
        rule = GaussianRule(apply, apply, positions.side, positions.side)
        return Derivatives(rule, saved.data, saved.normalize), positions

    @staticmethod
    def _fitted(saved: Inputs, wanted: Sequence[bool], of_data: Any, *others: Tensor) -> list[Any]:
        """What the batch shares gets the sum of its items' gradients."""
        triples = zip(wanted[1:], others, saved.window[:2], strict=True)
        shared = [g.sum_to_size(x.shape).to(x.dtype) if wants else None for wants, g, x in triples]
        return [of_data if wanted[0] else None, *shared]


class WindowBackward(Operator):
    """The whole first-order backward. Other devices compose it instead."""

    name = "window_backward"

    class Inputs(NamedTuple):
        cotangent: Tensor
        forward: WindowSum.Inputs
        for_data: bool
        for_guide: bool
        for_scales: bool

    class Outputs(NamedTuple):
        """For each batch item. Those that are not asked for have no channels."""

        of_data: Tensor
        of_guide: Tensor
        of_scales: Tensor

    def shapes(self, inputs: Inputs) -> Outputs:
        cotangent, window = inputs.cotangent, inputs.forward.window
        batch, channels, *shape = cotangent.shape
        data_shape = (batch, channels if inputs.for_data else 0, *shape)
        return self.Outputs(
            empty_channels(cotangent, data_shape, inputs.forward.channels_last),
            with_channels(cotangent, window.guide.shape[1] if inputs.for_guide else 0),
            cotangent.new_empty((batch, window.scales.shape[1] if inputs.for_scales else 0)),
        )


window_sum = WindowSum()
window_backward = WindowBackward()
