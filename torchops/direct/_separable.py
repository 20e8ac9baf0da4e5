"""The sum over a grid without a guide: a convolution along each axis in turn."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchops._harness import Differentiable
from torchops._sums.shapes import by_channel, mapped_as_batch
from torchops.direct import _reference


def _letter(axis: int) -> str:
    return chr(ord("A") + axis)


class SeparableSum(Differentiable):
    """An offset d weighs exp(-(scale * d)^2 / 2) on each axis, and d^2 more on the squared ones.

    The derivative in a scale is then the same sum with its axis squared once more, to any order.
    """

    name = "separable_sum"
    differentiable = ("data", "scales")

    class Inputs(NamedTuple):
        data: Tensor  # (B, C, *S)
        scales: Tensor  # (B or 1, len(S))
        # A letter each time, from "A" for the first: torch.func cannot pass a list to a Function.
        squared_axes: str = ""

    def reference(self, inputs: Inputs) -> Tensor:
        data, scales, squared = inputs
        powers = [2 * squared.count(_letter(axis)) for axis in range(data.dim() - 2)]
        return self.shapes(inputs).copy_(_reference.separable_sum(data, scales, powers))

    def shapes(self, inputs: Inputs) -> Tensor:
        return inputs.data.new_empty(inputs.data.shape)

    def vmap(self, inputs: Inputs, dims: Any, size: int) -> tuple[Tensor, int]:
        return mapped_as_batch(self, inputs, dims, size)

    def save(self, inputs: Inputs, output: Tensor, wanted: Sequence[bool]) -> Inputs:
        return inputs if wanted[1] else inputs._replace(data=None)  # type: ignore[arg-type]

    def backward(self, saved: Inputs, cotangent: Tensor, wanted: Sequence[bool]) -> list[Any]:
        _, scales, squared = saved
        of_data = self(cotangent, scales, squared) if wanted[0] else None
        if not wanted[1]:
            return [of_data, None]
        within_item = tuple(range(1, cotangent.dim()))
        moments = [(cotangent * sums).sum(within_item) for sums in self._each_axis_squared(saved)]
        return [of_data, (-scales * torch.stack(moments, dim=1)).sum_to_size(scales.shape)]

    def tangent(self, saved: Inputs, of_data: Tensor | None, of_scales: Tensor | None) -> Tensor:
        data, scales, squared = saved
        terms = [] if of_data is None else [self(of_data, scales, squared)]
        if of_scales is not None:
            rates = by_channel(-scales * of_scales, data).split(1, dim=1)
            terms += [
                r * sums for r, sums in zip(rates, self._each_axis_squared(saved), strict=True)
            ]
        return sum(terms[1:], terms[0])

    def _each_axis_squared(self, saved: Inputs) -> Iterator[Tensor]:
        for axis in range(saved.data.dim() - 2):
            yield self(saved.data, saved.scales, saved.squared_axes + _letter(axis))


separable_sum = SeparableSum()
