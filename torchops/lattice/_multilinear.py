"""The two operators from which every derivative of the filter is composed.

<cotangent, filter(data)> is linear in each of the cotangent, the data, the source's weights and
the target's weights. Its four partial derivatives are these two operators, along a route and along
its adjoint, so they are closed under differentiation. All tensors have the weights' dtype.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from torchops._harness import Differentiable
from torchops._sums.shapes import leading
from torchops.lattice import _batching, _reference
from torchops.lattice._built import Route
from torchops.lattice._kernels import filter_forward


class Kernel(Differentiable):
    """The unnormalised filter."""

    name = "lattice_kernel"
    differentiable = ("data", "route.source_weights", "route.target_weights")

    class Inputs(NamedTuple):
        data: Tensor
        route: Route

    def forward(self, inputs: Inputs) -> Any:
        return filter_forward(*inputs).output

    def vmap(self, inputs: Inputs, dims: Any, size: int) -> tuple[Tensor, int]:
        return _batching.mapped_filter(self.dispatch, inputs, dims, size, "route"), 0

    def backward(self, saved: Inputs, cotangent: Tensor, wanted: Sequence[bool]) -> list[Any]:
        (data, route), (for_data, for_source, for_target) = saved, wanted
        return [
            apply_kernel(cotangent, route.adjoint()) if for_data else None,
            target_weight_gradient(data, cotangent, route.adjoint()) if for_source else None,
            target_weight_gradient(cotangent, data, route) if for_target else None,
        ]

    def tangent(self, saved: Inputs, of_data: Any, of_source: Any, of_target: Any) -> Tensor:
        (data, route), terms = saved, []
        if of_data is not None:
            terms.append(apply_kernel(of_data, route))
        if of_source is not None:
            terms.append(apply_kernel(data, route.reweighted(of_source, route.target_weights)))
        if of_target is not None:
            terms.append(apply_kernel(data, route.reweighted(route.source_weights, of_target)))
        return sum(terms[1:], terms[0])


class WeightGradient(Differentiable):
    """The gradient of <cotangent, kernel(data)> in the target's weights, which give the shape."""

    name = "lattice_weight_gradient"
    differentiable = ("cotangent", "data", "route.source_weights")

    class Inputs(NamedTuple):
        cotangent: Tensor
        data: Tensor
        route: Route

    def reference(self, inputs: Inputs) -> Tensor:
        return _reference.weight_gradient(*inputs)

    def shapes(self, inputs: Inputs) -> Tensor:
        return inputs.data.new_empty(inputs.route.target_weights.shape)

    def vmap(self, inputs: Inputs, dims: Any, size: int) -> tuple[Tensor, int]:
        if dims.route.graph.corners is None:
            return _batching.in_a_loop(self.dispatch, inputs, dims, size), 0
        route = _batching.into_batch(inputs.route, dims.route, size)
        cotangent, data = (
            _batching.onto_items(leading(values, dim, size), route.items())
            for values, dim in ((inputs.cotangent, dims.cotangent), (inputs.data, dims.data))
        )
        gradient = self.dispatch(self.Inputs(cotangent, data, route))
        return gradient.unflatten(0, (size, route.items() // size)), 0

    def backward(self, saved: Inputs, target_weights: Tensor, wanted: Sequence[bool]) -> list[Any]:
        (cotangent, data, route), (for_cotangent, for_data, for_source) = saved, wanted
        route = route.reweighted(route.source_weights, target_weights)
        return [
            apply_kernel(data, route) if for_cotangent else None,
            apply_kernel(cotangent, route.adjoint()) if for_data else None,
            target_weight_gradient(data, cotangent, route.adjoint()) if for_source else None,
        ]

    def tangent(self, saved: Inputs, of_cotangent: Any, of_data: Any, of_source: Any) -> Tensor:
        (cotangent, data, route), terms = saved, []
        if of_cotangent is not None:
            terms.append(target_weight_gradient(of_cotangent, data, route))
        if of_data is not None:
            terms.append(target_weight_gradient(cotangent, of_data, route))
        if of_source is not None:
            moved = route.reweighted(of_source, route.target_weights)
            terms.append(target_weight_gradient(cotangent, data, moved))
        return sum(terms[1:], terms[0])


apply_kernel = Kernel()
_weight_gradient = WeightGradient()


def target_weight_gradient(cotangent: Tensor, data: Tensor, route: Route) -> Tensor:
    route = route.reweighted(route.source_weights, route.target_weights.detach())
    return _weight_gradient(cotangent, data, route)
