"""Cross-entropy as operators."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchops._harness import Differentiable, Operator
from torchops._numerics import compute_dtype, divide_or_zero
from torchops.logits._conventions import (
    check_labels,
    class_axis,
    label_weights,
    looked_up,
    result_dtype,
)
from torchops.logits._options import MEAN, NONE, LossOptions
from torchops.logits._reference import CrossEntropyTerms
from torchops.logits._softmax_operator import softmax


class Problem(NamedTuple):
    input: Tensor
    target: Tensor
    weight: Tensor | None
    options: LossOptions


class BackwardInputs(NamedTuple):
    problem: Problem
    statistics: Tensor
    divisor: Tensor
    upstream: Tensor
    for_target: bool
    all_classes: Tensor | None = None  # if the problem is one rank's shard


class Gradients(NamedTuple):
    of_input: Tensor
    of_target: Tensor  # empty unless it was asked for


def _differentiable_terms(problem: Problem) -> CrossEntropyTerms:
    return CrossEntropyTerms(*problem, lambda logits, dim: softmax(logits, dim, True, False))


class CrossEntropy(Differentiable):
    name = "cross_entropy"
    differentiable = ("problem.input", "problem.target", "problem.weight")

    class Inputs(NamedTuple):
        problem: Problem
        widen: bool  # a half input's loss, to float32

    class Outputs(NamedTuple):
        loss: Tensor
        statistics: Tensor  # of each row; csrc/logits/loss.h lists them
        divisor: Tensor  # of a mean

    class Saved(NamedTuple):
        problem: Problem
        statistics: Tensor
        divisor: Tensor
        widen: bool

    def composite(self, inputs: Inputs) -> Tensor:
        input, target, weight, options = inputs.problem
        if not target.is_floating_point():
            target = looked_up(target, input.shape[class_axis(input)], options.ignore_index)
        loss = CrossEntropyTerms(input, target, weight, options).loss()
        return loss.to(result_dtype(input, inputs.widen))

    def reference(self, inputs: Inputs) -> Outputs:
        input, target, _, options = inputs.problem
        if not target.is_floating_point():
            check_labels(target, input.shape[class_axis(input)], options.ignore_index)
        outputs, terms = self.shapes(inputs), CrossEntropyTerms(*inputs.problem)
        outputs.loss.copy_(terms.loss())
        outputs.statistics.copy_(terms.statistics()[: len(outputs.statistics)])
        outputs.divisor.copy_(terms.divisor)
        return outputs

    def shapes(self, inputs: Inputs) -> Outputs:
        input, target, _, options = inputs.problem
        rows = input.select(class_axis(input), 0)
        shape = rows.shape if options.reduction == NONE else ()
        is_dense = target.is_floating_point() or options.label_smoothing != 0
        return self.Outputs(
            input.new_empty(shape, dtype=result_dtype(input, inputs.widen)),
            input.new_empty((3 if is_dense else 2, rows.numel()), dtype=compute_dtype(input)),
            input.new_empty((), dtype=compute_dtype(input)),
        )

    def vmap(self, inputs: Inputs, dims: Any, size: int) -> tuple[Any, tuple[int, ...]]:
        (input, target, weight, options), mapped = inputs.problem, dims.problem
        input, target = (
            tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
            for tensor, dim in ((input, mapped.input), (target, mapped.target))
        )
        if weight is not None and mapped.weight is not None:
            items = zip(input, target, weight.unbind(mapped.weight), strict=True)
            results = [self.dispatch(inputs._replace(problem=Problem(*i, options))) for i in items]
            return [torch.stack(parts) for parts in zip(*results, strict=True)], (0, 0, 0)

        # The batch joins the rows, and each item is reduced afterwards.
        row_shape = input.select(min(2, input.dim() - 1), 0).shape
        if input.dim() > 2:
            input, target = input.flatten(0, 1), target.flatten(0, 1)
        per_row = Problem(input, target, weight, options._replace(reduction=NONE))
        loss, statistics, divisor = self.dispatch(self.Inputs(per_row, widen=True))
        per_item = (size, row_shape[1:].numel())
        loss = loss.view(row_shape) if options.reduction == NONE else loss.view(per_item).sum(1)
        divisor = divisor.expand(size)
        if options.reduction == MEAN:
            divisor = _divisors(per_row, per_item).to(loss)
            loss = divide_or_zero(loss, divisor)
        loss = loss.to(result_dtype(input, inputs.widen))
        return (loss, statistics.unflatten(1, per_item), divisor), (0, 1, 0)

    def save(self, inputs: Inputs, outputs: Outputs, wanted: Sequence[bool]) -> Saved:
        return self.Saved(inputs.problem, outputs.statistics, outputs.divisor, inputs.widen)

    def backward(self, saved: Saved, upstream: Tensor, wanted: Sequence[bool]) -> list[Any]:
        for_input, for_target, for_weight = wanted
        terms = _differentiable_terms(saved.problem)
        return [
            terms.pull_back(upstream, terms.input_slope()) if for_input else None,
            terms.pull_back(upstream, terms.target_slope()) if for_target else None,
            terms.weight_gradient(upstream) if for_weight else None,
        ]

    def fused_backward(
        self, saved: Saved, upstream: Tensor, wanted: Sequence[bool], may_overwrite: bool
    ) -> list[Any] | None:
        _, for_target, for_weight = wanted
        if for_weight:
            return None
        inputs = BackwardInputs(
            saved.problem, saved.statistics, saved.divisor, upstream, for_target
        )
        return [*loss_gradients(inputs, may_overwrite), None]

    def tangent(
        self, saved: Saved, of_input: Tensor | None, of_target: Tensor | None, of_weight: Any
    ) -> Tensor:
        terms, parts = _differentiable_terms(saved.problem), []
        if of_input is not None:
            parts.append(terms.input_slope() * torch.where(terms.counted, of_input, 0))
        if of_target is not None and not terms.has_labels:
            parts.append(terms.target_slope() * of_target)
        if of_weight is not None:
            parts.append(terms.weight_slope() * of_weight.view(terms.weight.shape))
        tangent = terms.reduce(sum(parts[1:], parts[0]))
        return tangent.to(result_dtype(saved.problem.input, saved.widen))


def _divisors(problem: Problem, per_item: tuple[int, int]) -> Tensor:
    _, target, weight, options = problem
    if target.is_floating_point():
        return torch.full(per_item[:1], per_item[1], device=target.device)
    return label_weights(target, weight, options.ignore_index).reshape(per_item).sum(1)


class OverwritingCrossEntropy(CrossEntropy):
    """Its last backward writes the gradient over the input."""

    name = "overwriting_cross_entropy"
    overwrites = True

    def forward(self, inputs: CrossEntropy.Inputs) -> Any:
        return cross_entropy.outputs(inputs)


class CrossEntropyBackward(Operator):
    name = "cross_entropy_backward"
    Inputs = BackwardInputs
    Outputs = Gradients

    def reference(self, inputs: BackwardInputs) -> Gradients:
        gradients = self.shapes(inputs)
        terms = CrossEntropyTerms(*inputs.problem, all_classes=inputs.all_classes)
        terms.divisor = inputs.divisor
        pull = terms.use_statistics(inputs.statistics)
        if inputs.for_target:
            gradients.of_target.copy_(terms.pull_back(inputs.upstream, terms.target_slope()))
        of_input = inputs.problem.input if self.mutates else gradients.of_input
        of_input.copy_(terms.pull_back(inputs.upstream, terms.input_slope(pull)))
        return gradients

    def shapes(self, inputs: BackwardInputs) -> Gradients:
        input, target, *_ = inputs.problem
        return Gradients(
            input.new_empty(0) if self.mutates else torch.empty_like(input),
            torch.empty_like(input, dtype=target.dtype)
            if inputs.for_target
            else input.new_empty(0),
        )


class CrossEntropyBackwardInPlace(CrossEntropyBackward):
    """The input's gradient replaces the input, and the first output is empty."""

    name = "cross_entropy_backward_"
    mutates = "input"


def loss_gradients(inputs: BackwardInputs, overwrite: bool) -> Any:
    """Either operator's `Gradients`. Autograd raises if anything needs an overwritten input."""
    if not overwrite:
        return _backward.dispatch(inputs)
    input = inputs.problem.input.detach()
    torch.autograd.graph.increment_version(input)
    inputs = inputs._replace(problem=inputs.problem._replace(input=input))
    return Gradients(input, _backward_in_place.dispatch(inputs).of_target)


cross_entropy = CrossEntropy()
overwriting_cross_entropy = OverwritingCrossEntropy()
_backward = CrossEntropyBackward()
_backward_in_place = CrossEntropyBackwardInPlace()
