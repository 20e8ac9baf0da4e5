"""The output layer and its cross-entropy, as an operator."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchops._numerics import compute_dtype
from torchops.logits._linear_chunks import ChunkedLayer, Chunks, Layer, Wanted, all_logits, largest
from torchops.logits._linear_operator import LinearOperator, LossAndGradients
from torchops.logits._loss_operator import (
    BackwardInputs,
    CrossEntropy,
    Problem,
    cross_entropy,
    loss_gradients,
)
from torchops.logits._options import NONE, LossOptions
from torchops.logits._ranks import Shard
from torchops.logits._reference import CrossEntropyTerms


class LinearProblem(NamedTuple):
    layer: Layer
    target: Tensor  # (N,) or (N, V)
    weight: Tensor | None  # (V,)
    options: LossOptions  # which reduce to a sum, or not at all
    chunk_size: int | None
    wanted: Wanted


class LinearCrossEntropy(LinearOperator):
    name = "linear_cross_entropy"
    differentiable = (*LinearOperator.differentiable, "target", "weight")
    Inputs = LinearProblem

    def composite(self, problem: LinearProblem) -> Tensor:
        logits = all_logits(problem.layer, _counted(problem))
        return cross_entropy(Problem(logits, *problem[1:4]), widen=True)

    def shapes(self, problem: LinearProblem) -> LossAndGradients:
        input = problem.layer.input
        shape = input.shape[:1] if problem.options.reduction == NONE else ()
        loss = input.new_empty(shape, dtype=compute_dtype(input))
        return LossAndGradients(loss, self.allocate_gradients(problem))

    def run(
        self, problem: LinearProblem, upstream: Tensor, shard: Shard | None = None
    ) -> LossAndGradients:
        """With a `shard`, the input's gradient is only this rank's part."""
        layer, target, weight, options, chunk_size, wanted = problem
        chunks = Chunks(layer, chunk_size, _counted(problem))
        head = ChunkedLayer(layer, chunks, wanted, (target, weight))
        losses = layer.input.new_zeros(len(layer.input), dtype=compute_dtype(layer.input))
        upstream = upstream.expand_as(losses)
        if head.has_narrow_range:
            upstream = head.fit_range(upstream, _steepest(problem, upstream, shard))
        all_classes = None if shard is None else shard.all_classes

        for rows in chunks:
            logits = head.logits(rows)
            chunk = Problem(logits, target[rows], weight, options._replace(reduction=NONE))
            losses[rows], statistics, divisor = (
                cross_entropy.compute(CrossEntropy.Inputs(chunk, widen=True))
                if shard is None
                else shard.loss(chunk)
            )
            if not any(wanted) or logits.shape[1] == 0:
                continue
            if wanted.for_weight:
                of_weight = CrossEntropyTerms(*chunk).weight_gradient(upstream[rows])
                head.gradients.of_weight.add_(of_weight)
            saved = (statistics, divisor, upstream[rows], wanted.for_target, all_classes)
            of_target = loss_gradients(BackwardInputs(chunk, *saved), overwrite=True).of_target
            if wanted.for_target:
                head.gradients.of_target[rows] = of_target
            head.pull_back(rows)
        loss = losses if options.reduction == NONE else losses.sum()
        return LossAndGradients(loss, head.finish())


def _counted(problem: LinearProblem) -> Tensor | None:
    target = problem.target
    return None if target.is_floating_point() else target.long() != problem.options.ignore_index


def _steepest(problem: LinearProblem, upstream: Tensor, shard: Shard | None) -> Tensor:
    """About the largest that the gradient of a logit can be."""
    over_classes = torch.clone if shard is None else shard.total
    counted = _counted(problem)
    if counted is None:
        upstream = upstream * over_classes(problem.target.sum(1, dtype=upstream.dtype))
    else:
        upstream = upstream.where(counted, 0)
    steepest = largest(upstream) * abs(problem.options.logit_scale)
    return steepest if problem.weight is None else steepest * over_classes(largest(problem.weight))


linear_loss = LinearCrossEntropy()
