"""What all the losses agree on: the result's dtype, the class axis, and what a mean divides by."""

import torch
from torch import Tensor

from torchops._numerics import compute_dtype

HALF_DTYPES = (torch.float16, torch.bfloat16)


def result_dtype(input: Tensor, widen: bool) -> torch.dtype:
    return compute_dtype(input) if widen else input.dtype


def cast_for_result(input: Tensor, dtype: torch.dtype) -> tuple[Tensor, bool]:
    """The input and the `widen` that give a result in `dtype`. Kernels widen without a copy."""
    if dtype == torch.float32 and input.dtype in HALF_DTYPES:
        return input, True
    return input.to(dtype), False


def class_axis(input: Tensor) -> int:
    return min(1, input.dim() - 1)


def bad_label(label: int, classes: int, ignore_index: int) -> IndexError:
    return IndexError(
        f"target {label} is out of range: expected 0 to {classes - 1}, "
        f"or ignore_index ({ignore_index})"
    )


def check_labels(target: Tensor, classes: int, ignore_index: int) -> None:
    """It waits for the device."""
    labels = target.long()
    bad = labels[(labels != ignore_index) & ((labels < 0) | (labels >= classes))]
    if bad.numel():
        raise bad_label(int(bad[0]), classes, ignore_index)


def looked_up(target: Tensor, classes: int, ignore_index: int) -> Tensor:
    """The labels, through a lookup, so that any runtime refuses one that is out of range."""
    labels = target.long()
    counted = labels != ignore_index
    places = labels.where(labels >= 0, torch.iinfo(torch.int32).max).where(counted, 0)
    return torch.arange(classes, device=target.device)[places].where(counted, labels)


def mean_divisor(target: Tensor, weight: Tensor | None, ignore_index: int, rows: int) -> Tensor:
    if target.is_floating_point():
        return target.new_full((), rows, dtype=torch.int64)
    return label_weights(target, weight, ignore_index).sum()


def label_weights(labels: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    """What each label adds to the divisor of a mean."""
    labels = labels.long()
    counted = labels != ignore_index
    return counted if weight is None else weight[labels * counted].where(counted, 0)
