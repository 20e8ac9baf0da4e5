"""The labelled examples that a CRF is tuned on, and the scales that they suggest."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchops._checks import FLOAT_DTYPES, INTEGER_DTYPES, check_device, check_tensor
from torchops._harness.subclasses import plain
from torchops._scales import Scales, per_axis
from torchops.bilateral import check_guide
from torchops.crf._logits import check_logits, class_logits
from torchops.crf._peak import checked_peak

# Such a lead stands for infinity, as where classes are masked with the dtype's least value.
_FORBIDDING_MARGIN = 1e30


class Example(NamedTuple):
    logits: Tensor
    image: Tensor
    labels: Tensor  # int64

    def kind(self) -> str:
        return (
            f"{self.logits.shape[1]} channel(s) of logits, {self.image.shape[1]} of image, and "
            f"{self.labels.dim() - 1} spatial axes"
        )


def _checked_labels(labels: Tensor, logits: Tensor, ignore_index: int) -> Tensor:
    check_tensor("labels", labels, (torch.bool, *INTEGER_DTYPES, *FLOAT_DTYPES))
    check_device("labels", labels, "logits", logits.device)
    shape, classes = (logits.shape[0], *logits.shape[2:]), max(logits.shape[1], 2)
    if labels.shape != shape:
        raise ValueError(f"labels must have shape (B, *S), {shape}, got {tuple(labels.shape)}")
    whole = labels.detach().long()
    is_wrong = (whole != ignore_index) & ((whole < 0) | (whole >= classes))
    if labels.is_floating_point():
        is_wrong |= whole != labels
    if is_wrong.any():
        wrong = (labels if labels.is_floating_point() else whole)[is_wrong][0].item()
        raise ValueError(
            f"labels must be whole numbers from 0 to {classes - 1}, or ignore_index, "
            f"{ignore_index}, got {wrong}"
        )
    return whole


def _checked_example(given: Any, ignore_index: int) -> Example:
    if not isinstance(given, (tuple, list)) or len(given) != 3:
        hint = "; put a single example in a list" if isinstance(given, Tensor) else ""
        raise TypeError(f"it must be a tuple (logits, image, labels){hint}")
    logits, image, labels = map(plain, given)
    check_logits(logits, None)
    check_guide("logits", logits, "image", image, None)
    labels = _checked_labels(labels, logits, ignore_index)
    if labels.numel() == 0:
        raise ValueError(f"it has no points: its logits have shape {tuple(logits.shape)}")
    if not image.isfinite().all():
        raise ValueError("image must be finite, but holds NaN or infinity")
    checked_peak(class_logits(logits.detach(), None))
    return Example(logits.detach(), image.detach(), labels)


def checked_examples(examples: Iterable[Any], ignore_index: int) -> list[Example]:
    if isinstance(examples, Tensor) or not (
        isinstance(examples, Iterable) or hasattr(examples, "__getitem__")
    ):
        raise TypeError(
            f"examples must be a sequence of (logits, image, labels), got {type(examples).__name__}"
        )
    checked: list[Example] = []
    for index, given in enumerate(examples):
        try:
            checked.append(_checked_example(given, ignore_index))
            check_device("logits", checked[-1].logits, "examples[0]", checked[0].logits.device)
        except (TypeError, ValueError) as error:
            raise type(error)(f"examples[{index}]: {error}") from None
        if checked[-1].kind() != checked[0].kind():
            raise ValueError(
                f"examples[{index}] has {checked[-1].kind()}, "
                f"but examples[0] has {checked[0].kind()}"
            )
    if not checked:
        raise ValueError("examples is empty; it needs at least one (logits, image, labels)")
    if all((example.labels == ignore_index).all() for example in checked):
        raise ValueError(
            f"examples have no labelled point: every label is ignore_index, {ignore_index}"
        )
    return checked


class Units(NamedTuple):
    """What the search measures its numbers in."""

    pixel: float  # the finest spacing
    size: float  # the longest side of any example, in those pixels
    colors: tuple[float, ...]  # each channel's standard deviation within an image
    margin: float  # the usual lead of a point's best class over its second
    rarity: Tensor  # (classes,): the binary logarithm of how much rarer than usual each is


def _margins(logits: Tensor) -> Tensor:
    best, second = class_logits(logits, None).topk(2, dim=1).values.unbind(1)
    margins = (best - second).flatten().cpu()
    return margins[(margins > 0) & (margins < _FORBIDDING_MARGIN)]


def _rarity(examples: Sequence[Example], ignore_index: int) -> Tensor:
    classes = max(examples[0].logits.shape[1], 2)
    labels = [example.labels[example.labels != ignore_index].cpu() for example in examples]
    counts = torch.bincount(torch.cat(labels), minlength=classes).double()
    logarithms = counts.where(counts > 0, math.nan).log2()
    return (logarithms.nanmean() - logarithms).nan_to_num(0).clamp(-3, 3)


def units_of(examples: Sequence[Example], spacing: Scales | None, ignore_index: int) -> Units:
    axes = examples[0].labels.dim() - 1
    like = torch.empty(0, dtype=torch.float64, device="cpu")
    given = 1.0 if spacing is None else spacing
    steps = per_axis("spacing", given, axes, "spatial axis", like, batch=None)[0].tolist()
    if not all(0 < step < math.inf for step in steps):
        raise ValueError(f"spacing must be positive and finite, got {spacing}")
    size = max(
        n * step
        for example in examples
        for n, step in zip(example.labels.shape[1:], steps, strict=True)
    )
    variances = [
        example.image.cpu().double().flatten(2).var(2, correction=0) for example in examples
    ]
    colors = tuple(deviation or 1.0 for deviation in torch.cat(variances).mean(0).sqrt().tolist())
    margins = torch.cat([_margins(example.logits) for example in examples])
    margin = float(margins.median()) if len(margins) else 1.0
    return Units(min(steps), size / min(steps), colors, margin, _rarity(examples, ignore_index))
