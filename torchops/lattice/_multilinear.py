"""The two Functions from which every derivative of the filter is composed.

<cotangent, filter(data)> is linear in each of the cotangent, the data, the source's weights and
the target's weights. Its four partial derivatives are these two Functions, along a route and along
its adjoint, so they are closed under differentiation. All tensors have the weights' dtype.
"""

from typing import Any

import torch
from torch import Tensor

from torchops import _library
from torchops.lattice import _operators
from torchops.lattice._route import FilterCall, Route


def apply_kernel(data: Tensor, route: Route) -> Tensor:
    """The unnormalised filter, differentiable in the data and in both sides' weights."""
    return _Kernel.apply(data, *route)  # type: ignore[no-any-return, no-untyped-call]


def target_weight_gradient(cotangent: Tensor, data: Tensor, route: Route) -> Tensor:
    route = route.reweighted(route.source_weights, route.target_weights.detach())
    return _WeightGradient.apply(cotangent, data, *route)  # type: ignore[no-any-return, no-untyped-call]


def _save(ctx: Any, inputs: tuple[Any, ...]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:-3])
    ctx.save_for_forward(*inputs[:-3])
    ctx.options = inputs[-3:]


def _restore(ctx: Any) -> tuple[Any, ...]:
    saved = ctx.saved_tensors
    return *saved[:-5], Route(*saved[-5:], *ctx.options)


def _pad(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
    return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))


class _Kernel(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(data: Tensor, *route: Any) -> Any:
        return _operators.filter(*FilterCall(data, None, None, None, None, *route))[0]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _save(ctx, inputs)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> Any:
        if cotangent is None:
            return _pad(ctx)
        data, route = _restore(ctx)
        for_data, for_source, for_target = ctx.needs_input_grad[:3]
        return _pad(
            ctx,
            apply_kernel(cotangent, route.adjoint()) if for_data else None,
            target_weight_gradient(data, cotangent, route.adjoint()) if for_source else None,
            target_weight_gradient(cotangent, data, route) if for_target else None,
        )

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        _library.refuse_nested_forward_mode()
        data, route = _restore(ctx)
        return kernel_tangent(data, route, *tangents[:3])


def kernel_tangent(
    data: Tensor,
    route: Route,
    data_tangent: Tensor | None,
    source_tangent: Tensor | None,
    target_tangent: Tensor | None,
) -> Tensor:
    """The derivative of `apply_kernel` along tangents of the data and of both sides' weights."""
    terms = []
    if data_tangent is not None:
        terms.append(apply_kernel(data_tangent, route))
    if source_tangent is not None:
        terms.append(apply_kernel(data, route.reweighted(source_tangent, route.target_weights)))
    if target_tangent is not None:
        terms.append(apply_kernel(data, route.reweighted(route.source_weights, target_tangent)))
    return sum(terms[1:], terms[0])


class _WeightGradient(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(cotangent: Tensor, data: Tensor, *route: Any) -> Any:
        return _operators.weight_gradient(cotangent, data, *route)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _save(ctx, inputs)

    @staticmethod
    def backward(ctx: Any, target_weights: Tensor | None) -> Any:
        if target_weights is None:
            return _pad(ctx)
        cotangent, data, route = _restore(ctx)
        route = route.reweighted(route.source_weights, target_weights)
        for_cotangent, for_data, for_source = ctx.needs_input_grad[:3]
        return _pad(
            ctx,
            apply_kernel(data, route) if for_cotangent else None,
            apply_kernel(cotangent, route.adjoint()) if for_data else None,
            target_weight_gradient(data, cotangent, route.adjoint()) if for_source else None,
        )

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        _library.refuse_nested_forward_mode()
        cotangent, data, route = _restore(ctx)
        terms = []
        if tangents[0] is not None:
            terms.append(target_weight_gradient(tangents[0], data, route))
        if tangents[1] is not None:
            terms.append(target_weight_gradient(cotangent, tangents[1], route))
        if tangents[2] is not None:
            moved = route.reweighted(tangents[2], route.target_weights)
            terms.append(target_weight_gradient(cotangent, data, moved))
        return sum(terms[1:], terms[0])
