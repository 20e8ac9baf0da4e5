"""Cross-entropy of rows whose classes are spread over ranks, from logits or from an output layer.

Each rank sums over its own classes, the ranks gather those sums, and each merges them. Backward is
the ordinary kernel on the merged statistics. These read tensors of other ranks, which no graph can
hold, so compiled code calls them through `modes.uncompiled`.
"""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from torchops._checks import check_device, check_tensor
from torchops._harness import memory, modes
from torchops._numerics import as_dtype, compute_dtype, divide_or_zero
from torchops.logits._conventions import mean_divisor
from torchops.logits._linear_checks import in_rows, in_shape
from torchops.logits._linear_chunks import Gradients, Layer, default_chunk_size
from torchops.logits._linear_loss_operator import LinearProblem, linear_loss
from torchops.logits._linear_operator import run_plainly, scaled_or_remade, wanted_in_forward
from torchops.logits._loss_operator import BackwardInputs, Problem, loss_gradients
from torchops.logits._options import MEAN, NONE, LossOptions, summed
from torchops.logits._ranks import Ranks, Shard
from torchops.logits._shard_operators import ELSEWHERE, IGNORED


def refuse_export(name: str) -> None:
    if modes.is_exported():
        raise NotImplementedError(f"{name} talks to other ranks, which no export or trace can hold")


def sharded_loss(
    problem: Problem, group: "dist.ProcessGroup", inplace_backward: bool = False
) -> Tensor:
    """Its input is (..., V_shard), and all but its weight has been checked."""
    input, target, weight, options = problem
    ranks = Ranks(group, input)
    weight = _checked_weight(weight, input, ranks)
    row_shape, classes = input.shape[:-1], input.shape[-1]
    # Asked first, since a view of our own would count as one more holder of the memory.
    may_overwrite = inplace_backward and memory.may_overwrite_in_backward(input, target, weight)
    logits = input if input.dim() == 2 else input.reshape(row_shape.numel(), classes)
    if inplace_backward and logits.data_ptr() != input.data_ptr():
        may_overwrite = memory.may_overwrite_in_backward(logits, target, weight)
    facts = f"{input.dtype} input with rows of shape {tuple(row_shape)}"
    shard = ranks.agree(facts, classes, _in_rows(target, row_shape), weight, options)
    loss: Tensor = _ShardedLoss.apply(logits, shard.target, shard, may_overwrite)  # type: ignore[no-untyped-call]
    return in_shape(loss, row_shape) if options.reduction == NONE else loss


def sharded_linear_loss(
    layer: Layer,
    target: Tensor,
    weight: Tensor | None,
    options: LossOptions,
    chunk_size: int | None,
    group: "dist.ProcessGroup",
) -> Tensor:
    """Its input is (..., H), and all but the class `weight` has been checked."""
    ranks = Ranks(group, layer.input)
    weight = _checked_weight(weight, layer.input, ranks)
    row_shape, (classes, features) = layer.input.shape[:-1], layer.linear_weight.shape
    # The ranks gather once for each chunk, so its size cannot depend on their classes.
    chunk_size = chunk_size or default_chunk_size(features, layer.dtype, None)
    learns = modes.needs_gradient(*layer[:3], target)
    facts = (
        f"{layer.dtype} products of an input of shape {tuple(layer.input.shape)}, in chunks of "
        f"{chunk_size}, {'with' if learns else 'without'} backward, "
        f"{'with' if modes.needs_gradient(layer.input) else 'without'} the input's gradient,"
    )
    shard = ranks.agree(facts, classes, _in_rows(target, row_shape), weight, options)

    layer, sums = in_rows(layer), options.reduction != NONE
    tensors = (*layer[:3], shard.target)
    wanted = wanted_in_forward(sums, *tensors)
    problem = LinearProblem(
        layer, shard.target, shard.weight, summed(shard.options), chunk_size, wanted
    )
    loss: Tensor = _ShardedLinearLoss.apply(*tensors, problem, shard)  # type: ignore[no-untyped-call]
    if options.reduction == MEAN:
        return divide_or_zero(loss, _divisor(shard).to(loss.dtype))
    return loss if sums else in_shape(loss, row_shape)


def _in_rows(target: Tensor, row_shape: torch.Size) -> Tensor:
    if len(row_shape) == 1:
        return target
    return target.reshape(row_shape.numel(), *target.shape[len(row_shape) :])


def _checked_weight(weight: Tensor | None, input: Tensor, ranks: Ranks) -> Tensor | None:
    with ranks.sharing_mistakes():
        if modes.is_transformed():
            raise NotImplementedError(
                "a loss with sharded classes supports neither torch.func nor forward mode"
            )
        ranks.check_device(input)
        if weight is None:
            return None
        check_tensor("weight", weight)
        check_device("weight", weight, "input", input.device)
        if weight.dim() != 1:
            raise ValueError(
                f"weight must have shape (V,) or (V_shard,), got {tuple(weight.shape)}"
            )
        if modes.needs_gradient(weight):
            raise ValueError("weight gets no gradient from the sharded loss; pass weight.detach()")
    return as_dtype(weight, compute_dtype(input))


def _divisor(shard: Shard) -> Tensor:
    if shard.weight is None or shard.target.is_floating_point():
        return mean_divisor(shard.target, None, IGNORED, len(shard.target))
    # Labels that are no class of this rank's pick one of the zeros in front.
    return shard.total(F.pad(shard.weight, (-ELSEWHERE, 0))[shard.target - ELSEWHERE].sum())


def _refuse_second_derivatives() -> None:
    if modes.may_differentiate():
        raise NotImplementedError(
            "a loss with sharded classes has first derivatives only, so it cannot be used with "
            "create_graph=True"
        )


class _ShardedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, target: Tensor, shard: Shard, may_overwrite: bool
    ) -> Tensor:
        loss, statistics, divisor = shard.loss(Problem(input, *shard[:3]))
        ctx.options, ctx.may_overwrite = shard.options, may_overwrite
        ctx.save_for_backward(input, target, shard.weight, statistics, divisor, shard.all_classes)
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivatives()
        input, target, weight, statistics, divisor, all_classes = ctx.saved_tensors
        for_target = ctx.needs_input_grad[1]
        if input.shape[1] == 0:
            of_input, of_target = torch.zeros_like(input), torch.zeros_like(target)
        else:
            problem = Problem(input, target, weight, ctx.options)
            inputs = BackwardInputs(problem, statistics, divisor, upstream, for_target, all_classes)
            overwrite = ctx.may_overwrite and memory.is_last_backward(upstream)
            of_input, of_target = loss_gradients(inputs, overwrite)
        return of_input, of_target if for_target else None, None, None


class _ShardedLinearLoss(torch.autograd.Function):
    """It takes the problem's four differentiable tensors, and then the problem and the shard."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        problem, shard = arguments[-2:]
        loss, gradients = run_plainly(partial(linear_loss.run, shard=shard), problem)
        tensors, ctx.others = linear_loss.saved_layout.split(linear_loss.Saved(problem, gradients))
        ctx.shard = shard._replace(target=None, weight=None)
        ctx.save_for_backward(*tensors)
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivatives()

        def remake(problem: LinearProblem) -> Gradients:
            run = partial(linear_loss.run, shard=ctx.shard)
            gradients: Gradients = run_plainly(run, problem, upstream).gradients
            return gradients

        problem, ready = linear_loss.saved_layout.join(ctx.saved_tensors, ctx.others)
        wanted, may_overwrite = ctx.needs_input_grad[:4], memory.is_last_backward(upstream)
        of_input, *others = scaled_or_remade(
            problem, ready, remake, upstream, wanted, may_overwrite
        )
        return None if of_input is None else ctx.shard.total(of_input), *others, None, None
