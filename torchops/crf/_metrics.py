"""How predicted labels are scored."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchops._checks import check_choice

Metric = str | Callable[[Tensor, Tensor], Any]

METRIC_CHOICES = ("miou", "dice", "accuracy")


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
            value = self.metric(predicted, labels.clone())
            try:
                return torch.tensor([float(value), 1], dtype=torch.float64)
            except (TypeError, ValueError, RuntimeError):
                raise TypeError(f"metric must return one number, got {value!r}") from None
        labels, predicted = labels.flatten(), predicted.flatten()
        is_ignored = labels == self.ignore_index
        counted = [labels, predicted, labels.masked_fill(predicted != labels, self.classes)]
        counts = [
            torch.bincount(x.masked_fill(is_ignored, self.classes), minlength=self.classes + 1)
            for x in counted
        ]
        table = torch.stack(counts)[:, :-1].cpu().double()
        return table * (torch.arange(self.classes, device="cpu") != self.ignore_index)

    def score(self, total: Tensor, counts_absent: bool = True) -> float:
        """`counts_absent`: whether a class that is predicted but in no label scores 0."""
        if callable(self.metric):
            return float(total[0] / total[1])
        true, predicted, right = total if counts_absent else total * (total[0] > 0)
        if self.metric == "accuracy":
            return float(right.sum() / true.sum())
        if self.metric == "miou":
            return float((right / (true + predicted - right)).nanmean())
        dice = 2 * right / (true + predicted)
        return float(dice[1:].nanmean().nan_to_num(1))  # Nothing to find, and nothing found.

    def score_all(
        self, predictions: Sequence[Tensor], labels: Sequence[Tensor], counts_absent: bool = True
    ) -> float:
        total = torch.stack(list(map(self.tally, predictions, labels))).sum(0)
        return self.score(total, counts_absent)
