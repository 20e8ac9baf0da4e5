"""How predicted labels are scored, and whether a gain is more than chance."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchops._checks import check_choice

Metric = str | Callable[[Tensor, Tensor], Any]

METRIC_CHOICES = ("miou", "dice", "accuracy")
# The points are dealt into this many groups, in blocks, as the errors of neighbours are alike.
_GROUPS = 16
_BLOCKS = 512


class Scorer:
    """Scores each example as it comes, so that no prediction need be kept."""

    def __init__(self, metric: Metric, classes: int, ignore_index: int) -> None:
        if not callable(metric):
            check_choice("metric", metric, METRIC_CHOICES)
        self.metric, self.classes, self.ignore_index = metric, classes, ignore_index
        self.name = metric if isinstance(metric, str) else "score"

    def tally(self, predicted: Tensor, labels: Tensor) -> Tensor:
        """What adds up over the examples: a table of counts by class, or a value and a 1."""
        if callable(self.metric):
            return torch.tensor(
                [float(self.metric(predicted, labels.clone())), 1], dtype=torch.float64
            )
        labels, predicted = labels.flatten(), predicted.flatten()
        is_ignored = labels == self.ignore_index
        counted = [labels, predicted, labels.masked_fill(predicted != labels, self.classes)]
        counts = [
            torch.bincount(x.masked_fill(is_ignored, self.classes), minlength=self.classes + 1)
            for x in counted
        ]
        return torch.stack(counts)[:, :-1].cpu().double()

    def score(self, total: Tensor) -> float:
        if callable(self.metric):
            return float(total[0] / total[1])
        true, predicted, right = total
        if self.metric == "accuracy":
            return float(right.sum() / true.sum())
        if self.metric == "miou":
            return float((right / (true + predicted - right)).nanmean())
        dice = 2 * right / (true + predicted)
        return float(dice[1:].nanmean().nan_to_num(1))  # Nothing to find, and nothing found.

    def score_all(self, predictions: Sequence[Tensor], labels: Sequence[Tensor]) -> float:
        return self.score(torch.stack(list(map(self.tally, predictions, labels))).sum(0))

    def standard_error(
        self, refined: Sequence[Tensor], plain: Sequence[Tensor], labels: Sequence[Tensor]
    ) -> float:
        """That of the gain from `plain` to `refined`, by undoing it in one group at a time."""
        groups = _groups_of_blocks(labels)
        scores = [
            self.score_all(
                [
                    torch.where(g == group, old, new)
                    for g, old, new in zip(groups, plain, refined, strict=True)
                ],
                labels,
            )
            for group in range(_GROUPS)
        ]
        return float(torch.tensor(scores, dtype=torch.float64).std()) * math.sqrt(_GROUPS)


def _groups_of_blocks(examples: Sequence[Tensor]) -> list[Tensor]:
    """A group for each point of each (B, *S) tensor; the same every time."""
    generator, groups = torch.Generator().manual_seed(0), []
    points = sum(labels.numel() for labels in examples)
    for labels in examples:
        batch, *shape = labels.shape
        side = max(round((points / _BLOCKS) ** (1 / len(shape))), 1)
        blocks = [batch, *(math.ceil(size / side) for size in shape)]
        dealt = torch.randint(
            _GROUPS, blocks, generator=generator, device="cpu", dtype=torch.uint8
        ).to(labels.device)
        for axis, size in enumerate(shape, start=1):
            dealt = dealt.index_select(axis, torch.arange(size, device=labels.device) // side)
        groups.append(dealt)
    return groups
