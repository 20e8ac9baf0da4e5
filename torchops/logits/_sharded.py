"""Cross-entropy of rows whose classes are spread over ranks, on the ordinary fused kernels.

In the terms of csrc/logits/loss.h, a row's maximum and its four sums can be merged over shards, and
backward needs only the merged maximum, log-sum and pull. The kernels are given what is spread over
the shard: smoothing and probabilities. A label may lie on another rank, so it is treated apart, as
a column of one logit a row.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from torchops._harness import memory, modes
from torchops._numerics import compute_dtype
from torchops.logits._loss_operator import (
    BackwardInputs,
    CrossEntropy,
    Problem,
    cross_entropy,
    loss_gradients,
)
from torchops.logits._options import NONE, LossOptions
from torchops.logits._reference import weigh

_IGNORED = -1


class Shard(NamedTuple):
    first_class: int
    all_classes: int
    group: "dist.ProcessGroup | None"


class _Part:
    """One rank's part, as arguments for the kernels. `input` is (N, V_shard), with V_shard > 0."""

    def __init__(
        self, input: Tensor, target: Tensor, weight: Tensor, options: LossOptions, shard: Shard
    ) -> None:
        classes = input.shape[1]
        self.has_labels = not target.is_floating_point()
        self.plain = options._replace(
            ignore_index=_IGNORED, reduction=NONE, label_smoothing=0.0, z_loss=0.0
        )
        kept = 0.0 if self.has_labels else 1 - options.label_smoothing
        uniform = options.label_smoothing / shard.all_classes

        # The kernels spread smoothing over this shard's classes alone. Scaling the weights by the
        # target's mass here, and the options by its inverse, gives each class its true share.
        self.mass = kept + uniform * classes
        smoothing = 1.0 if self.has_labels else uniform * classes / self.mass
        z_loss = 0.0 if self.has_labels else options.z_loss / self.mass
        self.options = self.plain._replace(label_smoothing=smoothing, z_loss=z_loss)
        self.weight = weight * self.mass
        self.target = target
        if self.has_labels:
            self.counted = target != options.ignore_index
            place = target - shard.first_class
            is_here = self.counted & (place >= 0) & (place < classes)
            self.column = place.where(is_here, 0).unsqueeze(1)
            self.target = self.column[:, 0].where(self.counted, _IGNORED)
            self.column_input = input.gather(1, self.column)
            column_weight = weight[self.column[:, 0]]
            self.label_weight = column_weight.where(is_here, 0)
            self.label_share = self.label_weight * (1 - options.label_smoothing)
            self.column_share = self.label_share + column_weight * uniform


def _widened(problem: Problem) -> Any:
    return cross_entropy.compute(CrossEntropy.Inputs(problem, widen=True))


def _merged_sums(
    input: Tensor, target: Tensor, weight: Tensor, options: LossOptions, shard: Shard
) -> tuple[Tensor, Tensor]:
    """Each row's maximum, (N,), and its exponentials, shortfall, shares and target weight."""
    sums = weight.new_zeros(4, len(input))
    exponentials, shortfall, shares, target_weight = sums
    if input.shape[1] == 0:
        maximum = torch.full_like(shares, torch.finfo(shares.dtype).min)
        dist.all_reduce(maximum, dist.ReduceOp.MAX, shard.group)
        dist.all_reduce(sums, dist.ReduceOp.SUM, shard.group)
        return maximum, sums

    part = _Part(input, target, weight, options, shard)
    spread = part.options._replace(z_loss=0.0) if part.mass else part.plain
    loss, statistics, _ = _widened(Problem(input, part.target, part.weight, spread))
    own_maximum, own_log_sum = statistics[:2]
    maximum = own_maximum.clone()
    dist.all_reduce(maximum, dist.ReduceOp.MAX, shard.group)

    rise = maximum - own_maximum
    exponentials += (own_log_sum - rise).exp()
    if part.mass:
        shares += statistics[2]
        own_shortfall = loss - shares * own_log_sum + weigh(shares, rise)
        shortfall += own_shortfall.where(~own_log_sum.isneginf(), weigh(shares, -own_log_sum))
    if part.has_labels:
        # The maximum and log-sum of one class add up to its logit, rounded as the kernels do.
        only_class = torch.zeros_like(part.target)
        column = _widened(Problem(part.column_input, only_class, None, part.plain))
        gap = (maximum - column.statistics.sum(0)).where(part.label_share != 0, 0)
        shortfall += part.label_share * gap
        shares += part.label_share
        target_weight += part.label_weight
    elif options.z_loss:
        target_weight += target.to(weight.dtype) @ weight
    dist.all_reduce(sums, dist.ReduceOp.SUM, shard.group)
    return maximum, sums


class ShardedCrossEntropy(torch.autograd.Function):
    """Returns each row's loss and target weight. Labels are int64; `weight` is the shard's."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        target: Tensor,
        weight: Tensor,
        options: LossOptions,
        shard: Shard,
        may_overwrite: bool,
    ) -> tuple[Tensor, Tensor]:
        with torch.autocast(input.device.type, enabled=False):
            maximum, sums = _merged_sums(input, target, weight, options, shard)
        exponentials, shortfall, shares, target_weight = sums
        log_sum = exponentials.log()
        losses, pull = shares * log_sum + shortfall, shares
        if options.z_loss:
            log_sum_exp = maximum + log_sum
            losses += options.z_loss * target_weight * log_sum_exp**2
            pull = shares + 2 * options.z_loss * target_weight * log_sum_exp
        ctx.options, ctx.shard, ctx.may_overwrite = options, shard, may_overwrite
        ctx.save_for_backward(input, target, weight, torch.stack([maximum, log_sum, pull]))
        ctx.mark_non_differentiable(target_weight)
        return losses, target_weight

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        if modes.may_differentiate():
            raise NotImplementedError(
                "vocab_parallel_cross_entropy has first derivatives only, so it cannot be used "
                "with create_graph=True"
            )
        input, target, weight, statistics = ctx.saved_tensors
        for_target = ctx.needs_input_grad[1]
        if input.shape[1] == 0:
            grad_input, grad_target = torch.zeros_like(input), torch.zeros_like(target)
            return grad_input, grad_target if for_target else None, None, None, None, None

        part = _Part(input, target, weight, ctx.options, ctx.shard)
        saved = (statistics, input.new_ones((), dtype=compute_dtype(input)), upstream)
        overwrite = ctx.may_overwrite and memory.is_last_backward(upstream)
        spread = Problem(input, part.target, part.weight, part.options)
        grad_input, grad_target = loss_gradients(
            BackwardInputs(spread, *saved, for_target), overwrite
        )
        if part.has_labels:
            shares = part.column_share.unsqueeze(1)
            labelled = Problem(part.column_input, shares, None, part.plain)
            column = loss_gradients(BackwardInputs(labelled, *saved, False), False).of_input
            grad_input.scatter_(1, part.column, column.where(part.counted.unsqueeze(1), 0))
        return grad_input, grad_target if for_target else None, None, None, None, None
