"""The filter's Function.

An ordinary backward is one fused operator. Where the derivative must itself be differentiable or
mapped, or is the smooth one, it is composed from the multilinear Functions instead.
"""

from typing import Any

import torch
from torch import Tensor

from torchops import _library, _native
from torchops._dtypes import compute_dtype
from torchops.lattice import _geometry, _operators
from torchops.lattice._multilinear import apply_kernel
from torchops.lattice._position_rules import ExactRule, FirstOrderOnly, Side, SmoothRule
from torchops.lattice._route import FOR_BACKWARD, FilterCall

_TENSOR_ARGUMENTS = FilterCall._fields.index("has_query")


def _append_channel(values: Tensor, fill: float) -> Tensor:
    column = values.new_full((values.shape[0], 1, *values.shape[2:]), fill)
    return torch.cat([values, column], dim=1)


class _Composed:
    """The derivatives of one call. Normalising is a quotient: y = K(data) / K(ones)."""

    def __init__(self, call: FilterCall) -> None:
        assert call.source_ranks is not None
        assert call.target_ranks is not None
        self.call = call
        self.is_smooth = call.smooth and call.source_pos is not None
        # The smooth rule subtracts filtered positions, so it needs all of their precision.
        filtered = (call.source_pos, call.target_pos) if self.is_smooth else ()
        self.dtype = compute_dtype(call.source_weights, *filtered)
        self.source = Side(
            call.source_pos, call.source_ranks, _geometry.presence(call.source_weights)
        )
        self.target = self.source
        if call.has_query:
            self.target = Side(
                call.target_pos, call.target_ranks, _geometry.presence(call.target_weights)
            )
        weights = call.source_weights.to(self.dtype), call.target_weights.to(self.dtype)
        route = call.route().reweighted(*weights)
        self.rule = (SmoothRule if self.is_smooth else ExactRule)(route, self.source, self.target)

    def _data(self) -> Tensor:
        data = self.source.keep(self.call.data).to(self.dtype)
        return _append_channel(data, 1) if self.call.normalize else data

    def _quotient(self, data: Tensor) -> tuple[Tensor, Tensor]:
        sums = apply_kernel(data, self.rule.route)
        gain = _geometry.reciprocal_or_zero(sums[:, -1:])
        return sums[:, :-1] * gain, gain

    def _finish(self, derivative: Tensor, dtype: torch.dtype) -> Any:
        derivative = derivative.to(dtype)
        if not self.is_smooth:
            return derivative
        return FirstOrderOnly.apply(derivative, *self.call[:3])  # type: ignore[no-untyped-call]

    def data_gradient(self, cotangent: Tensor) -> Any:
        route = self.rule.route
        values = self.target.keep(cotangent).to(self.dtype)
        if self.call.normalize:
            normalizer = apply_kernel(self.source.present.to(self.dtype), route)
            values = values * _geometry.reciprocal_or_zero(normalizer)
        return self._finish(apply_kernel(values, route.adjoint()), cotangent.dtype)

    def position_gradients(self, cotangent: Tensor, for_source: bool, for_target: bool) -> Any:
        call, data = self.call, self._data()
        cotangent = self.target.keep(cotangent).to(self.dtype)
        if call.normalize:
            output, gain = self._quotient(data)
            cotangent = torch.where(gain > 0, cotangent, 0)
            of_normalizer = -(cotangent * output).sum(1, keepdim=True)
            cotangent = torch.cat([cotangent, of_normalizer], dim=1) * gain
        source = target = None
        if for_source:
            source = self.rule.source_gradient(cotangent, data)
            if not call.has_query:
                source = source + self.rule.target_gradient(cotangent, data)
            source = self._finish(source, self.dtype)
        if for_target:
            target = self._finish(self.rule.target_gradient(cotangent, data), self.dtype)
        return source, target

    def tangent(self, of_data: Tensor | None, of_source: Any, of_target: Any) -> Any:
        call, data = self.call, self._data()
        if of_data is not None:
            of_data = of_data.to(self.dtype)
            of_data = _append_channel(of_data, 0) if call.normalize else of_data
        change = self.rule.tangent(
            data, of_data, of_source, of_target if call.has_query else of_source
        )
        if call.normalize:
            output, gain = self._quotient(data)
            change = (change[:, :-1] - output * change[:, -1:]) * gain
        return self._finish(change, call.data.dtype)


def _restore(ctx: Any) -> tuple[FilterCall, Tensor, Tensor]:
    *tensors, gain, tables = ctx.saved_tensors
    return FilterCall(*tensors, *ctx.options), gain, tables


def _gradients(ctx: Any, cotangent: Tensor) -> tuple[Any, ...]:
    call, gain, tables = _restore(ctx)
    wanted = for_data, for_source, for_target = ctx.needs_input_grad[:3]
    moves_points = for_source or for_target
    if (
        _native.serves(cotangent.device)
        and not _library.backward_is_differentiated()
        and (call.keep_tables or not moves_points)
    ):
        gradients = _operators.filter_backward(
            cotangent, call.data, gain, tables, *call.part(FOR_BACKWARD), *wanted
        )
        return tuple(g if want else None for g, want in zip(gradients, wanted, strict=True))
    composed = _Composed(call)
    of_data = composed.data_gradient(cotangent) if for_data else None
    if not moves_points:
        return of_data, None, None
    return of_data, *composed.position_gradients(cotangent, for_source, for_target)


@_library.traceable
class Filter(torch.autograd.Function):
    """Takes a `FilterCall`, spread out."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*call: Any) -> Any:
        return _library.run_below_autograd(_operators.filter, *call)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.mark_non_differentiable(*output[1:])
        ctx.set_materialize_grads(False)
        ctx.options = inputs[_TENSOR_ARGUMENTS:]
        saved = [*inputs[:_TENSOR_ARGUMENTS], *output[1:3]]
        # The filter is linear in the data, so only a derivative in the positions reads it.
        if not (_library.is_transformed() or any(ctx.needs_input_grad[1:3])):
            saved[:3] = None, None, None
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None, *unused: Any) -> Any:
        gradients = () if cotangent is None else _gradients(ctx, cotangent)
        return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        _library.refuse_nested_forward_mode()
        return _Composed(_restore(ctx)[0]).tangent(*tangents[:3]), None, None


_library.register_autograd(_operators.filter, Filter)


def run(call: FilterCall) -> Tensor:
    if _library.needs_function(*call[:3]):
        output: Tensor = _library.apply(Filter, *call)[0]
    else:
        output = _library.run_below_autograd(_operators.filter, *call)[0]
    return output
