"""The checks of cross-entropy's tensors, all made before any kernel runs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchops._checks import (
    FLOAT_DTYPES,
    check_device,
    check_tensor,
)
from torchops.logits._conventions import class_axis

_LABEL_DTYPES = (torch.int64, torch.int32, torch.int16, torch.uint8)
_TARGET_DTYPES = (*_LABEL_DTYPES, *FLOAT_DTYPES)


def are_rows_and_labels(input: object, target: object) -> bool:
    """Whether they are the usual (N, C) and (N,), and pass every check. This is far quicker."""
    return (
        type(input) is Tensor
        and type(target) is Tensor
        and input.layout is target.layout is torch.strided
        and not (input.is_nested or target.is_nested)
        and input.dtype in FLOAT_DTYPES
        and target.dtype is torch.int64
        and ((input.is_cpu and target.is_cpu) or input.device == target.device)
        and len(shape := input.shape) == 2
        and target.shape == (shape[0],)
        and shape[1] > 0
    )


def check_input_and_target(input: Tensor, target: Tensor) -> None:
    check_tensor("input", input)
    shape, axis = input.shape, class_axis(input)
    if axis < 0 or shape[axis] == 0:
        raise ValueError(
            f"input must have shape (C,), (N, C) or (N, C, *S) with C > 0, got {tuple(shape)}"
        )
    check_target(target, input, shape[:axis] + shape[axis + 1 :], shape)


def check_target(target: Tensor, input: Tensor, rows: Sequence[int], logits: Sequence[int]) -> None:
    """`rows` is the shape of class indices, and `logits` that of probabilities."""
    check_tensor("target", target, _TARGET_DTYPES)
    check_device("target", target, "input", input.device)
    if target.shape != (logits if target.is_floating_point() else rows):
        raise ValueError(
            f"for an input of shape {tuple(input.shape)}, target must be integer class indices of "
            f"shape {tuple(rows)} or float probabilities of shape {tuple(logits)}, got "
            f"{target.dtype} of shape {tuple(target.shape)}"
        )


def check_class_indices(target: Tensor, input: Tensor) -> None:
    """One for each row of an input (..., H)."""
    check_tensor("target", target, _LABEL_DTYPES)
    check_device("target", target, "input", input.device)
    if target.shape != input.shape[:-1]:
        raise ValueError(
            f"for an input of shape {tuple(input.shape)}, target must be integer class indices of "
            f"shape {tuple(input.shape[:-1])}, got shape {tuple(target.shape)}"
        )


def check_ignore_index(ignore_index: int, target: Tensor) -> None:
    if target.is_floating_point() and ignore_index >= 0:
        raise ValueError(
            f"ignore_index={ignore_index} needs class indices, but target holds probabilities; "
            "give an ignored row zeros instead"
        )


def check_weight(weight: Tensor, input: Tensor, classes: int) -> None:
    check_tensor("weight", weight)
    check_device("weight", weight, "input", input.device)
    if weight.shape != (classes,):
        raise ValueError(
            f"weight must have shape ({classes},), one value per class, got {tuple(weight.shape)}"
        )
