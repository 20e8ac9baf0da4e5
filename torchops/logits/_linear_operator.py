"""What the operators of the three linear functions share.

The upstream gradient of a sum is one number, so forward computes the gradients while it has the
logits, and backward only scales them. With a result for each row, backward makes the logits again.
To a compiler each direction is one operator, so it cannot keep the chunks.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from torchops._harness import Differentiable, Operator, modes
from torchops._numerics import compute_dtype
from torchops.logits._linear_chunks import Gradients, Wanted, allocate_gradients


class LossAndGradients(NamedTuple):
    loss: Tensor
    gradients: Gradients


def wanted_in_forward(sums: bool, *tensors: Tensor | None) -> Wanted:
    return Wanted(*[sums and modes.prepares_backward(tensor) for tensor in tensors])


def run_plainly(run: Callable[..., Any], problem: Any, upstream: Tensor | None = None) -> Any:
    """Without autograd and autocast. The default `upstream` is 1."""
    input = problem.layer.input
    if upstream is None:
        upstream = input.new_ones((), dtype=compute_dtype(input))
    with torch.no_grad(), torch.autocast(input.device.type, enabled=False):
        return run(problem, upstream)


def scaled_or_remade(
    problem: Any,
    ready: Gradients,
    remake: Callable[[Any], Gradients],
    upstream: Tensor,
    wanted: Sequence[bool],
    may_overwrite: bool,
) -> list[Tensor | None]:
    """Backward's gradients: from those that forward has made `ready`, if it has."""
    if any(want and not has for want, has in zip(wanted, problem.wanted, strict=False)):
        gradients = remake(problem._replace(wanted=Wanted(*wanted)))
        return [g if want else None for g, want in zip(gradients, wanted, strict=False)]
    scale = Tensor.mul_ if may_overwrite else Tensor.mul
    return [scale(g, upstream) if want else None for g, want in zip(ready, wanted, strict=False)]


class LinearOperator(Differentiable):
    """Its `Inputs` have a `layer` and a `wanted`, and its `Outputs` end in `gradients`.

    A subclass gives `shapes`; `composite`, which has every derivative and holds all the logits; and
    `run(problem, upstream)`: the outputs, with the wanted gradients of the first times `upstream`.
    """

    differentiable: ClassVar[tuple[str, ...]] = (
        "layer.input",
        "layer.linear_weight",
        "layer.linear_bias",
    )
    has_kernels = False
    overwrites = True
    Outputs: ClassVar[Any] = LossAndGradients
    run: Any

    def __init_subclass__(cls) -> None:
        fields = [("problem", cls.Inputs), ("gradients", Gradients)]
        cls.Saved = NamedTuple("Saved", fields)  # type: ignore[misc]

    def __init__(self) -> None:
        super().__init__()
        self._backward = _backward_operator(self)

    def allocate_gradients(self, problem: Any) -> Gradients:
        others = self.differentiable_of(problem)[3:] or (None, None)
        return allocate_gradients(problem.layer, problem.wanted, others)

    def reference(self, problem: Any) -> Any:
        return run_plainly(self.run, problem)

    def save(self, problem: Any, outputs: Any, wanted: Sequence[bool]) -> Any:
        return self.Saved(problem, outputs.gradients)

    def backward(self, saved: Any, upstream: Tensor, wanted: Sequence[bool]) -> list[Any]:
        create_graph, flat = modes.records_gradients(), list(self.layout.flatten(saved.problem))
        places = [place for place, want in zip(self.places, wanted, strict=True) if want]
        with torch.enable_grad(), torch.autocast(upstream.device.type, enabled=False):
            # Through views, or a tied weight would also get the gradient that passes the input.
            for place in places:
                flat[place] = flat[place].view_as(flat[place])
            result = self.composite(self.layout.unflatten(flat))
        result = result if isinstance(result, Tensor) else result[0]
        inputs = [flat[place] for place in places]
        gradients = iter(torch.autograd.grad(result, inputs, upstream, create_graph=create_graph))
        return [next(gradients) if want else None for want in wanted]

    def fused_backward(
        self, saved: Any, upstream: Tensor, wanted: Sequence[bool], may_overwrite: bool
    ) -> Sequence[Any]:
        def remake(problem: Any) -> Any:
            return self._backward(upstream, problem)

        return scaled_or_remade(
            saved.problem, saved.gradients, remake, upstream, wanted, may_overwrite
        )


def _backward_operator(forward: LinearOperator) -> Operator:
    fields = [("upstream", Tensor), ("problem", forward.Inputs)]

    class Backward(Operator):
        name = f"{forward.name}_backward"
        has_kernels = False
        Inputs = NamedTuple("Inputs", fields)  # type: ignore[misc]
        Outputs = Gradients

        def reference(self, inputs: Any) -> Any:
            return run_plainly(forward.run, inputs.problem, inputs.upstream).gradients

        def shapes(self, inputs: Any) -> Gradients:
            return forward.allocate_gradients(inputs.problem)

    return Backward()
