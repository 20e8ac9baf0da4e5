"""A cloud as one value, and its operators that have no derivative. csrc/direct/cloud.h explains."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchops._harness import Operator
from torchops._sums.shapes import mapped_as_batch
from torchops.direct import _reference


class Points(NamedTuple):
    pos: Tensor  # (B, D, N), float32 or float64
    present: Tensor  # (B, N)
    order: Tensor | None = None  # (B, N), int32: one that keeps near points together
    shifts: Tensor | None = None  # (B, N): taken off their squared distances

    def detached(self) -> "Points":
        return Points(self.pos.detach(), self.present, self.order, self.shifts)

    def to(self, dtype: torch.dtype) -> "Points":
        shifts = None if self.shifts is None else self.shifts.to(dtype)
        return Points(self.pos.to(dtype), self.present, self.order, shifts)

    def only(self, kept: Tensor) -> "Points":
        return Points(self.pos, self.present & kept, self.order, self.shifts)


class Cloud(NamedTuple):
    source: Points
    target: Points
    reach: float  # pairs whose shifted squared distance is larger weigh nothing

    def adjoint(self) -> "Cloud":
        return Cloud(self.target, self.source, self.reach)

    def to(self, dtype: torch.dtype) -> "Cloud":
        return Cloud(self.source.to(dtype), self.target.to(dtype), self.reach)

    def towards(self, target: Points) -> "Cloud":
        return Cloud(self.source, target, self.reach)

    def from_nearest(self, limit: float = math.inf) -> "Cloud":
        """With each target shifted so that its nearest source weighs 1, or at most by `limit`."""
        target = Points(*self.target[:3])
        shifts = find_nearest(self.source.detached(), target.detached(), limit)
        return self.towards(Points(*target[:3], shifts))


class Order(Operator):
    name = "cloud_order"
    Inputs = Points

    def reference(self, inputs: Points) -> Tensor:
        order = self.shapes(inputs)
        return order.copy_(torch.arange(order.shape[1], device=order.device))

    def shapes(self, inputs: Points) -> Tensor:
        return inputs.pos.new_empty(inputs.present.shape, dtype=torch.int32)

    def vmap(self, inputs: Points, dims: Any, size: int) -> tuple[Tensor, int]:
        return mapped_as_batch(self, inputs, dims, size)


class Nearest(Operator):
    name = "cloud_nearest"
    Inputs = Cloud

    def reference(self, inputs: Cloud) -> Tensor:
        return _reference.nearest(inputs.source, inputs.target).clamp(max=inputs.reach)

    def shapes(self, inputs: Cloud) -> Tensor:
        return inputs.target.pos.new_empty(inputs.target.present.shape)

    def vmap(self, inputs: Cloud, dims: Any, size: int) -> tuple[Tensor, int]:
        return mapped_as_batch(self, inputs, dims, size)


class TargetGradient(Operator):
    """Of <cotangent, unnormalised sum of data>. Other devices compose it instead."""

    name = "cloud_target_gradient"

    class Inputs(NamedTuple):
        cotangent: Tensor
        data: Tensor
        cloud: Cloud

    def shapes(self, inputs: Inputs) -> Tensor:
        return inputs.data.new_empty(inputs.cloud.target.pos.shape)


find_order = Order()
find_nearest = Nearest()
target_gradient = TargetGradient()
