"""The two meanings of the unnormalised filter's derivative in its positions."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from torchops._sums.derivatives import Side
from torchops._sums.gaussian_rule import GaussianRule
from torchops.lattice import _geometry
from torchops.lattice._built import BuiltLattice, Points
from torchops.lattice._multilinear import apply_kernel, target_weight_gradient


def side_of(points: Points) -> Side:
    return Side(points.pos, points.present())


def smooth_rule(
    filter_on: Callable[[BuiltLattice, Tensor], Tensor], lattice: BuiltLattice, source: Side
) -> GaussianRule:
    """The true Gaussian's derivative, with the lattice's filter in place of the Gaussian."""
    target = source if lattice.target is None else side_of(lattice.target)
    sums = partial(filter_on, lattice), partial(filter_on, lattice.adjoint())
    return GaussianRule(*sums, source, target)


class ExactRule:
    """The derivative of what is computed: within a simplex, weights are linear in the position."""

    def __init__(self, lattice: BuiltLattice, dtype: torch.dtype) -> None:
        self.dtype, route = dtype, lattice.route(dtype)
        self.source = side_of(lattice.source)
        self.target = self.source if lattice.target is None else side_of(lattice.target)
        self.source_ranks, self.target_ranks = lattice.source.ranks, lattice.read_at().ranks
        weights = target_weights = self._attach(
            route.source_weights, self.source, self.source_ranks
        )
        if route.has_query:
            target_weights = self._attach(route.target_weights, self.target, self.target_ranks)
        self.route = route.reweighted(weights, target_weights)

    def _change(self, displacement: Tensor | None, side: Side, ranks: Tensor) -> Tensor | None:
        if displacement is None:
            return None
        return _geometry.weight_change(side.keep(displacement).to(self.dtype), ranks)

    def _attach(self, weights: Tensor, side: Side, ranks: Tensor) -> Tensor:
        """The same weights, as a function of the positions."""
        no_move = None if side.pos is None else side.pos - side.pos.detach()
        change = self._change(no_move, side, ranks)
        return weights if change is None else weights + change

    def apply(self, data: Tensor) -> Tensor:
        return apply_kernel(data, self.route)

    def apply_adjoint(self, cotangent: Tensor) -> Tensor:
        return apply_kernel(cotangent, self.route.adjoint())

    def source_gradient(self, cotangent: Tensor, data: Tensor) -> Tensor:
        gradient = target_weight_gradient(data, cotangent, self.route.adjoint())
        return _geometry.position_gradient(gradient, self.source_ranks)

    def target_gradient(self, cotangent: Tensor, data: Tensor) -> Tensor:
        gradient = target_weight_gradient(cotangent, data, self.route)
        return _geometry.position_gradient(gradient, self.target_ranks)

    def moved(self, data: Tensor, of_source: Tensor | None, of_target: Tensor | None) -> Tensor:
        source_change = self._change(of_source, self.source, self.source_ranks)
        target_change = self._change(of_target, self.target, self.target_ranks)
        inputs = apply_kernel.Inputs(data, self.route)
        return apply_kernel.tangent(inputs, None, source_change, target_change)
