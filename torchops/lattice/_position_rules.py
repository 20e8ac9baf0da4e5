"""The two meanings of the unnormalised filter's derivative in its positions."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchops.lattice import _geometry
from torchops.lattice._built import Points, Route
from torchops.lattice._multilinear import apply_kernel, target_weight_gradient


class Side(NamedTuple):
    pos: Tensor | None  # None where no derivative in it can be asked for
    ranks: Tensor
    present: Tensor

    @staticmethod
    def of(points: Points) -> "Side":
        return Side(points.pos, points.ranks, points.present())

    def keep(self, values: Tensor) -> Tensor:
        """Zeroes the masked points, whatever they hold."""
        return torch.where(self.present, values, 0)


class ExactRule:
    """The derivative of what is computed: within a simplex, weights are linear in the position."""

    def __init__(self, route: Route, source: Side, target: Side) -> None:
        self.source, self.target = source, target
        source_weights = self._attach(route.source_weights, source)
        target_weights = (
            self._attach(route.target_weights, target) if route.has_query else source_weights
        )
        self.route = route.reweighted(source_weights, target_weights)

    @staticmethod
    def _change(displacement: Tensor | None, side: Side, dtype: torch.dtype) -> Tensor | None:
        if displacement is None:
            return None
        return _geometry.weight_change(side.keep(displacement).to(dtype), side.ranks)

    def _attach(self, weights: Tensor, side: Side) -> Tensor:
        """The same weights, as a function of the positions."""
        no_move = None if side.pos is None else side.pos - side.pos.detach()
        change = self._change(no_move, side, weights.dtype)
        return weights if change is None else weights + change

    def source_gradient(self, cotangent: Tensor, data: Tensor) -> Tensor:
        gradient = target_weight_gradient(data, cotangent, self.route.adjoint())
        return _geometry.position_gradient(gradient, self.source.ranks)

    def target_gradient(self, cotangent: Tensor, data: Tensor) -> Tensor:
        gradient = target_weight_gradient(cotangent, data, self.route)
        return _geometry.position_gradient(gradient, self.target.ranks)

    def tangent(
        self,
        data: Tensor,
        of_data: Tensor | None,
        of_source: Tensor | None,
        of_target: Tensor | None,
    ) -> Tensor:
        """Along tangents of the data, the source's positions and the target's."""
        source_change = self._change(of_source, self.source, data.dtype)
        target_change = self._change(of_target, self.target, data.dtype)
        inputs = apply_kernel.Inputs(data, self.route)
        return apply_kernel.tangent(inputs, of_data, source_change, target_change)


class SmoothRule:
    """The true Gaussian's derivative, with the lattice filter K in place of the Gaussian.

    Moving target q and source p changes their kernel by (p - q) . (dq - dp) times itself. Axes go
    one at a time, to bound memory.
    """

    def __init__(self, route: Route, source: Side, target: Side) -> None:
        assert source.pos is not None
        assert target.pos is not None
        self.route, self.source, self.target = route, source, target
        center = self._center(source, source.pos.detach().to(route.source_weights.dtype))
        self.source_axes = self._centered_axes(source, source.pos, center)
        self.target_axes = self._centered_axes(target, target.pos, center)

    @staticmethod
    def _center(side: Side, pos: Tensor) -> Tensor:
        """Differences of filtered positions cancel, so their box is moved until it touches 0.

        Unlike the mean, which one outlier drags away, this makes no position larger.
        """
        if pos.numel() == 0:
            return pos.new_zeros(pos.shape[:2])
        low = torch.where(side.present, pos, math.inf).flatten(2).amin(2)
        high = torch.where(side.present, pos, -math.inf).flatten(2).amax(2)
        return torch.where(low <= high, low.clamp(min=0) + high.clamp(max=0), 0)

    @staticmethod
    def _centered_axes(side: Side, pos: Tensor, center: Tensor) -> tuple[Tensor, ...]:
        centered = pos.detach() - center.view(*center.shape, *[1] * (pos.dim() - 2))
        return tuple(side.keep(centered).split(1, dim=1))

    @staticmethod
    def _gradient(
        cotangent: Tensor, data: Tensor, route: Route, sources: Any, targets: Any
    ) -> Tensor:
        filtered = apply_kernel(data, route)
        gradient = torch.stack(
            [
                (cotangent * (apply_kernel(p * data, route) - q * filtered)).sum(1)
                for p, q in zip(sources, targets, strict=True)
            ],
            dim=1,
        )
        return gradient.sum(0, keepdim=True) if route.items() == 1 else gradient

    def source_gradient(self, cotangent: Tensor, data: Tensor) -> Tensor:
        adjoint = self.route.adjoint()
        return self._gradient(data, cotangent, adjoint, self.target_axes, self.source_axes)

    def target_gradient(self, cotangent: Tensor, data: Tensor) -> Tensor:
        return self._gradient(cotangent, data, self.route, self.source_axes, self.target_axes)

    def tangent(
        self,
        data: Tensor,
        of_data: Tensor | None,
        of_source: Tensor | None,
        of_target: Tensor | None,
    ) -> Tensor:
        route = self.route
        filtered = apply_kernel(data, route)
        total = torch.zeros_like(filtered)
        if of_data is not None:
            total = apply_kernel(of_data, route)
        for axis, (p, q) in enumerate(zip(self.source_axes, self.target_axes, strict=True)):
            if of_source is not None:
                moved = self.source.keep(of_source[:, axis, None]).to(data.dtype) * data
                total = total + q * apply_kernel(moved, route) - apply_kernel(p * moved, route)
            if of_target is not None:
                step = self.target.keep(of_target[:, axis, None]).to(data.dtype)
                total = total + step * (apply_kernel(p * data, route) - q * filtered)
        return total


class FirstOrderOnly(torch.autograd.Function):
    """Passes a smooth derivative on, tied to all it depends on, and refuses to differentiate it."""

    generate_vmap_rule = True

    @staticmethod
    def forward(derivative: Tensor, *dependencies: Tensor | None) -> Tensor:
        return derivative.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        raise NotImplementedError(
            'pos_grad="smooth" has first derivatives only; use pos_grad="exact" for higher ones'
        )

    jvp = backward
