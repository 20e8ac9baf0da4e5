"""The steps of a loss whose classes are spread over ranks. Between them, the ranks gather.

csrc/logits/shards.h explains the first two, and csrc/logits/loss.h has the sums of the others.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torchops._harness import Operator
from torchops._numerics import compute_dtype, divide_or_zero
from torchops.logits._loss_operator import CrossEntropy, Problem
from torchops.logits._options import MEAN, NONE, LossOptions
from torchops.logits._reference import CrossEntropyTerms, weigh

IGNORED, ELSEWHERE = -1, -2  # a shard's labels that are none of its classes
NO_MISTAKE = NO_WEIGHT = -1
_TEXT_BYTES = 1024
_SUMS = 5


class Report(NamedTuple):
    """A rank's account of its call, as the host reads it."""

    mistake: int
    digest: int
    classes: int
    weights: int
    lowest_label: int
    highest_label: int
    checksum: int
    text: str


_NUMBERS = len(Report._fields) - 1


def read_reports(reports: Tensor) -> list[Report]:
    """It waits for the device."""
    reports = reports.cpu()
    texts = [bytes(text).rstrip(b"\0") for text in reports[:, _NUMBERS:].view(torch.uint8).tolist()]
    pairs = zip(reports[:, :_NUMBERS].tolist(), texts, strict=True)
    return [Report._make([*numbers, text.decode(errors="replace")]) for numbers, text in pairs]


class WriteReport(Operator):
    name = "shard_report"

    class Inputs(NamedTuple):
        labels: Tensor
        ignore_index: int
        mistake: int
        digest: int
        classes: int
        weights: int
        text: str

    def reference(self, inputs: Inputs) -> Tensor:
        labels, report = inputs.labels.long(), self.shapes(inputs)
        counted = torch.cat([labels.where(labels != inputs.ignore_index, 0), labels.new_zeros(1)])
        golden = -0x61C8864680B583EB  # int64 wraps around, and its shift needs a mask.
        mixed = (labels + torch.arange(len(labels), device=labels.device) * golden) * golden
        checksum = ((mixed ^ (mixed >> 29 & (1 << 35) - 1)) * golden).sum()
        text = inputs.text.encode()[:_TEXT_BYTES].ljust(_TEXT_BYTES, b"\0")
        report[0, :4] = torch.tensor(inputs[2:6])
        report[0, 4:_NUMBERS] = torch.stack([*counted.aminmax(), checksum])
        report[0, _NUMBERS:] = torch.tensor(list(text), dtype=torch.uint8).view(torch.int64)
        return report

    def shapes(self, inputs: Inputs) -> Tensor:
        return inputs.labels.new_empty(1, _NUMBERS + _TEXT_BYTES // 8, dtype=torch.int64)


class PlaceShard(Operator):
    """The kernels also check that the reports agree. The reference leaves that to the host."""

    name = "shard_place"

    class Inputs(NamedTuple):
        reports: Tensor
        rank: int
        labels: Tensor | None
        ignore_index: int
        weight: Tensor | None  # of all the classes, or of the shard's
        classes: int

    class Outputs(NamedTuple):
        labels: Tensor  # a class of the shard, IGNORED or ELSEWHERE
        weight: Tensor
        all_classes: Tensor

    def reference(self, inputs: Inputs) -> Outputs:
        reports, rank, labels, ignore_index, weight, classes = inputs
        outputs, sizes = self.shapes(inputs), [report.classes for report in read_reports(reports)]
        first = sum(sizes[:rank])
        outputs.all_classes.fill_(sum(sizes))
        if labels is not None:
            own = labels.long() - first
            own = own.where((own >= 0) & (own < classes), ELSEWHERE)
            outputs.labels.copy_(own.where(labels.long() != ignore_index, IGNORED))
        if weight is not None:
            outputs.weight.copy_(weight.narrow(0, 0 if len(weight) == classes else first, classes))
        return outputs

    def shapes(self, inputs: Inputs) -> Outputs:
        reports, _, labels, _, weight, classes = inputs
        return self.Outputs(
            reports.new_empty(0 if labels is None else len(labels)),
            reports.new_empty(0, dtype=torch.float32)
            if weight is None
            else weight.new_empty(classes),
            reports.new_empty(()),
        )


class SumShard(Operator):
    """Each row's maximum, exponentials, shortfall, shares and target weight: (1, 5, N)."""

    name = "cross_entropy_shard"

    class Inputs(NamedTuple):
        problem: Problem
        all_classes: Tensor

    def reference(self, inputs: Inputs) -> Tensor:
        terms = CrossEntropyTerms(*inputs.problem, all_classes=inputs.all_classes)
        maximum = terms.maximum()
        below = maximum - terms.logits
        lines = [(-below).exp(), weigh(terms.share, below), terms.share]
        sums = torch.cat([maximum, *(t.sum(1, True) for t in lines), terms.target_weight], 1)
        # A row that does not count gets sums that merge to a loss of 0.
        sums = sums.where(terms.counted, sums.new_tensor([0, 1, 0, 0, 0]))
        return self.shapes(inputs).copy_(sums.T)

    def shapes(self, inputs: Inputs) -> Tensor:
        input = inputs.problem.input
        return input.new_empty(1, _SUMS, len(input), dtype=compute_dtype(input))


def sums_of_no_classes(input: Tensor) -> Tensor:
    sums = input.new_zeros(1, _SUMS, len(input), dtype=compute_dtype(input))
    sums[:, 0] = torch.finfo(sums.dtype).min
    return sums


class MergeShards(Operator):
    name = "cross_entropy_merge"
    Outputs = CrossEntropy.Outputs

    class Inputs(NamedTuple):
        sums: Tensor  # (ranks, 5, N)
        options: LossOptions
        has_labels: bool

    def reference(self, inputs: Inputs) -> CrossEntropy.Outputs:
        maxima, exponentials, shortfall, shares, target_weight = inputs.sums.unbind(1)
        options, maximum = inputs.options, maxima.amax(0)
        log_sum = (exponentials * (maxima - maximum).exp()).sum(0).log()
        shortfall = (shortfall + weigh(shares, maximum - maxima)).sum(0)
        pull, target_weight = shares.sum(0), target_weight.sum(0)
        losses = pull * log_sum + shortfall
        if options.z_loss:
            losses = losses + options.z_loss * target_weight * (maximum + log_sum) ** 2
            pull = pull + 2 * options.z_loss * target_weight * (maximum + log_sum)
        divisor = losses.new_ones(())
        if options.reduction == MEAN:
            divisor = target_weight.sum() if inputs.has_labels else divisor * len(losses)
        loss = losses if options.reduction == NONE else divide_or_zero(losses.sum(), divisor)
        return CrossEntropy.Outputs(loss, torch.stack([maximum, log_sum, pull]), divisor)

    def shapes(self, inputs: Inputs) -> CrossEntropy.Outputs:
        sums, rows = inputs.sums, inputs.sums.shape[2]
        loss = sums.new_empty((rows,) if inputs.options.reduction == NONE else ())
        return CrossEntropy.Outputs(loss, sums.new_empty(3, rows), sums.new_empty(()))


write_report = WriteReport()
place_shard = PlaceShard()
sum_shard = SumShard()
merge_shards = MergeShards()
