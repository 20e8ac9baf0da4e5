"""The sum over a cloud, differentiable in the data and in both sides' positions."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from torchops._harness import Differentiable
from torchops._numerics import widest_dtype
from torchops._sums.derivatives import Derivatives, Side
from torchops._sums.gaussian_rule import GaussianRule
from torchops._sums.shapes import empty_channels, mapped_as_batch
from torchops.direct import _reference
from torchops.direct._cloud_kernels import Cloud, target_gradient


def _apply(cloud: Cloud, data: Tensor) -> Tensor:
    return cloud_sum(data.to(cloud.source.pos.dtype), cloud, False, False)


class _CloudRule(GaussianRule):
    def __init__(self, cloud: Cloud) -> None:
        sides = [Side(points.pos, points.present[:, None]) for points in cloud[:2]]
        super().__init__(partial(_apply, cloud), partial(_apply, cloud.adjoint()), *sides)
        self.cloud, self.dtype = cloud, cloud.source.pos.dtype


class _FusedRule(_CloudRule):
    def source_gradient(self, cotangent: Tensor, data: Tensor) -> Any:
        return target_gradient(data, cotangent, self.cloud.adjoint())

    def target_gradient(self, cotangent: Tensor, data: Tensor) -> Any:
        return target_gradient(cotangent, data, self.cloud)


class CloudSum(Differentiable):
    name = "cloud_sum"
    differentiable = ("data", "cloud.source.pos", "cloud.target.pos")

    class Inputs(NamedTuple):
        data: Tensor  # (B, C, N); a cloud of one item serves any B
        cloud: Cloud
        normalize: bool
        channels_last: bool

    def reference(self, inputs: Inputs) -> Tensor:
        sums = _reference.cloud_sum(inputs.data, *inputs.cloud, inputs.normalize)
        return self.shapes(inputs).copy_(sums)

    def shapes(self, inputs: Inputs) -> Tensor:
        shape = (*inputs.data.shape[:2], inputs.cloud.target.pos.shape[2])
        return empty_channels(inputs.data, shape, inputs.channels_last)

    def vmap(self, inputs: Inputs, dims: Any, size: int) -> tuple[Tensor, int]:
        if any(dim is not None for dim in self.layout.flatten(dims)[1:]):
            return mapped_as_batch(self, inputs, dims, size)
        data = inputs.data.movedim(dims.data, 1)  # As channels, they share the weights.
        output = self.dispatch(inputs._replace(data=data.flatten(1, 2)))
        return output.unflatten(1, data.shape[1:3]), 1

    def save(self, inputs: Inputs, output: Tensor, wanted: Sequence[bool]) -> Inputs:
        # The sum is linear in the data, so only a derivative in the positions reads it.
        return inputs if wanted[1] or wanted[2] else inputs._replace(data=None)  # type: ignore[arg-type]

    def backward(self, saved: Inputs, cotangent: Tensor, wanted: Sequence[bool]) -> list[Any]:
        gradients = self._derivatives(saved).gradients(cotangent, *wanted)
        return [
            None if gradient is None else gradient.to(cotangent.dtype) for gradient in gradients
        ]

    def fused_backward(
        self, saved: Inputs, cotangent: Tensor, wanted: Sequence[bool], may_overwrite: bool
    ) -> Any:
        if not target_gradient.runs_on(cotangent.device):
            return None
        derivatives = Derivatives(_FusedRule(saved.cloud), saved.data, saved.normalize)
        return derivatives.gradients(cotangent, *wanted)

    def tangent(self, saved: Inputs, *tangents: Tensor | None) -> Tensor:
        return self._derivatives(saved).tangent(*tangents)

    @staticmethod
    def _derivatives(saved: Inputs) -> Derivatives:
        cloud = saved.cloud.to(widest_dtype(saved.cloud.source.pos))
        # Far from the sources, float32's shifts are too coarse for float64's distances.
        is_rounded = cloud.source.pos.dtype != saved.cloud.source.pos.dtype
        if saved.normalize and is_rounded and cloud.target.shifts is not None:
            cloud = cloud.from_nearest()
        return Derivatives(_CloudRule(cloud), saved.data, saved.normalize)


cloud_sum = CloudSum()
