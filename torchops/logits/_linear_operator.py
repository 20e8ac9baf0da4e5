"""The linear loss as operators.

The upstream gradient of a sum is one number, so forward computes the gradients while it has the
logits, and backward only scales them. With a loss a row, backward makes the logits again. To a
compiler each direction is one operator, so it cannot keep the chunks.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchops._harness import Differentiable, Operator, modes
from torchops._numerics import compute_dtype
from torchops.logits._linear_chunks import (
    Gradients,
    LinearProblem,
    Operands,
    Wanted,
    allocate_gradients,
    losses_and_gradients,
)
from torchops.logits._loss_operator import Problem, cross_entropy
from torchops.logits._options import NONE


def _run(problem: LinearProblem, upstream: Tensor) -> tuple[Tensor, Gradients]:
    with torch.no_grad(), torch.autocast(upstream.device.type, enabled=False):
        return losses_and_gradients(problem, upstream.expand(len(problem.operands.input)))


class LinearCrossEntropy(Differentiable):
    """Gives the rows' losses or their sum, then the wanted gradients of that sum."""

    name = "linear_cross_entropy"
    differentiable = tuple(f"operands.{name}" for name in Operands._fields)
    has_kernels = False
    overwrites = True
    Inputs = LinearProblem

    class Outputs(NamedTuple):
        loss: Tensor
        gradients: Gradients

    class Saved(NamedTuple):
        problem: LinearProblem
        gradients: Gradients

    def composite(self, problem: LinearProblem) -> Tensor:
        """It has every derivative, and holds all the logits."""
        input, linear_weight, linear_bias, target, weight = problem.operands
        options, dtype = problem.options, problem.dtype
        if not target.is_floating_point():
            input = input.where(target.long().unsqueeze(1) != options.ignore_index, 0)
        linear_bias = None if linear_bias is None else linear_bias.to(dtype)
        logits = F.linear(input.to(dtype), linear_weight.to(dtype), linear_bias)
        return cross_entropy(Problem(logits, target, weight, options), widen=True)

    def reference(self, problem: LinearProblem) -> Outputs:
        input = problem.operands.input
        losses, gradients = _run(problem, input.new_ones((), dtype=compute_dtype(input)))
        return self.Outputs(
            losses if problem.options.reduction == NONE else losses.sum(), gradients
        )

    def shapes(self, problem: LinearProblem) -> Outputs:
        input = problem.operands.input
        shape = input.shape[:1] if problem.options.reduction == NONE else ()
        loss = input.new_empty(shape, dtype=compute_dtype(input))
        return self.Outputs(loss, allocate_gradients(problem))

    def save(self, problem: LinearProblem, outputs: Outputs, wanted: Sequence[bool]) -> Saved:
        return self.Saved(problem, outputs.gradients)

    def backward(self, saved: Saved, upstream: Tensor, wanted: Sequence[bool]) -> list[Any]:
        create_graph = modes.records_gradients()
        with torch.enable_grad(), torch.autocast(upstream.device.type, enabled=False):
            # Through views, or a tied weight would also get the gradient that passes the input.
            views: list[Any] = [None if t is None else t.view_as(t) for t in saved.problem.operands]
            loss = self.composite(saved.problem._replace(operands=Operands(*views)))
        inputs = [view for view, is_wanted in zip(views, wanted, strict=True) if is_wanted]
        gradients = iter(torch.autograd.grad(loss, inputs, upstream, create_graph=create_graph))
        return [next(gradients) if is_wanted else None for is_wanted in wanted]

    def fused_backward(
        self, saved: Saved, upstream: Tensor, wanted: Sequence[bool], may_overwrite: bool
    ) -> Sequence[Any]:
        if any(want and not has for want, has in zip(wanted, saved.problem.wanted, strict=True)):
            gradients = _backward(upstream, saved.problem._replace(wanted=Wanted(*wanted)))
            return [g if want else None for g, want in zip(gradients, wanted, strict=True)]
        scale = Tensor.mul_ if may_overwrite else Tensor.mul
        pairs = zip(saved.gradients, wanted, strict=True)
        return [scale(gradient, upstream) if is_wanted else None for gradient, is_wanted in pairs]


class LinearCrossEntropyBackward(Operator):
    name = "linear_cross_entropy_backward"
    has_kernels = False
    Outputs = Gradients

    class Inputs(NamedTuple):
        upstream: Tensor
        problem: LinearProblem

    def reference(self, inputs: Inputs) -> Gradients:
        return _run(inputs.problem, inputs.upstream)[1]

    def shapes(self, inputs: Inputs) -> Gradients:
        return allocate_gradients(inputs.problem)


linear_loss = LinearCrossEntropy()
_backward = LinearCrossEntropyBackward()
