"""The filter's derivatives, composed from the multilinear operators so that they have their own."""

from typing import Any

import torch
from torch import Tensor

from torchops._numerics import compute_dtype, reciprocal_or_zero
from torchops.lattice._built import BuiltLattice
from torchops.lattice._multilinear import apply_kernel
from torchops.lattice._position_rules import ExactRule, FirstOrderOnly, Side, SmoothRule


def _append_channel(values: Tensor, fill: float) -> Tensor:
    column = values.new_full((values.shape[0], 1, *values.shape[2:]), fill)
    return torch.cat([values, column], dim=1)


class Composed:
    """The derivatives of one self. Normalising is a quotient: y = K(data) / K(ones)."""

    def __init__(self, data: Any, lattice: BuiltLattice, normalize: bool, like: Tensor) -> None:
        """`data` is None if only its own gradient can be asked for. `like` has its dtype."""
        self.data, self.normalize, self.has_query = data, normalize, lattice.target is not None
        self.positions = lattice.positions()
        self.is_smooth = lattice.smooth and lattice.source.pos is not None
        # The smooth rule subtracts filtered positions, so it needs all of their precision.
        self.dtype = compute_dtype(like, *(self.positions if self.is_smooth else ()))
        self.source = Side.of(lattice.source)
        self.target = self.source if lattice.target is None else Side.of(lattice.target)
        rule = SmoothRule if self.is_smooth else ExactRule
        self.rule = rule(lattice.route(self.dtype), self.source, self.target)

    def _data(self) -> Tensor:
        data = self.source.keep(self.data).to(self.dtype)
        return _append_channel(data, 1) if self.normalize else data

    def _quotient(self, data: Tensor) -> tuple[Tensor, Tensor]:
        sums = apply_kernel(data, self.rule.route)
        gain = reciprocal_or_zero(sums[:, -1:])
        return sums[:, :-1] * gain, gain

    def _finish(self, derivative: Tensor, dtype: torch.dtype) -> Any:
        derivative = derivative.to(dtype)
        if not self.is_smooth:
            return derivative
        return FirstOrderOnly.apply(derivative, self.data, *self.positions)  # type: ignore[no-untyped-call]

    def data_gradient(self, cotangent: Tensor) -> Any:
        route = self.rule.route
        values = self.target.keep(cotangent).to(self.dtype)
        if self.normalize:
            normalizer = apply_kernel(self.source.present.to(self.dtype), route)
            values = values * reciprocal_or_zero(normalizer)
        return self._finish(apply_kernel(values, route.adjoint()), cotangent.dtype)

    def position_gradients(self, cotangent: Tensor, for_source: bool, for_target: bool) -> Any:
        data = self._data()
        cotangent = self.target.keep(cotangent).to(self.dtype)
        if self.normalize:
            output, gain = self._quotient(data)
            cotangent = torch.where(gain > 0, cotangent, 0)
            of_normalizer = -(cotangent * output).sum(1, keepdim=True)
            cotangent = torch.cat([cotangent, of_normalizer], dim=1) * gain
        source = target = None
        if for_source:
            source = self.rule.source_gradient(cotangent, data)
            if not self.has_query:
                source = source + self.rule.target_gradient(cotangent, data)
            source = self._finish(source, self.dtype)
        if for_target:
            target = self._finish(self.rule.target_gradient(cotangent, data), self.dtype)
        return source, target

    def tangent(self, of_data: Tensor | None, of_source: Any, of_target: Any) -> Any:
        data = self._data()
        if of_data is not None:
            of_data = of_data.to(self.dtype)
            of_data = _append_channel(of_data, 0) if self.normalize else of_data
        change = self.rule.tangent(
            data, of_data, of_source, of_target if self.has_query else of_source
        )
        if self.normalize:
            output, gain = self._quotient(data)
            change = (change[:, :-1] - output * change[:, -1:]) * gain
        return self._finish(change, self.data.dtype)
