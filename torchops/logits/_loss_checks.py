"""The checks of cross-entropy's arguments, all made before any kernel runs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchops._checks import (
    FLOAT_DTYPES,
    LARGEST_FACTOR,
    check_choice,
    check_device,
    check_factor,
    check_integer,
    check_number,
    check_tensor,
)
from torchops.logits._conventions import REDUCTIONS, LossOptions, class_axis

_TARGET_DTYPES = (torch.int64, torch.int32, torch.int16, torch.uint8, *FLOAT_DTYPES)


def checked_options(
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    z_loss: float,
    softcap: float | None,
    logit_scale: float,
) -> LossOptions:
    ignore_index = check_integer("ignore_index", ignore_index)
    check_choice("reduction", reduction, REDUCTIONS)
    label_smoothing = check_number("label_smoothing", label_smoothing)
    z_loss = check_number("z_loss", z_loss)
    cap = 0.0 if softcap is None else check_number("softcap", softcap)
    logit_scale = check_factor("logit_scale", logit_scale)
    if not -(2**63) <= ignore_index < 2**63:
        raise ValueError(f"ignore_index must fit in int64, got {ignore_index}")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, got {label_smoothing}")
    if not 0 <= z_loss <= LARGEST_FACTOR:
        raise ValueError(f"z_loss must be finite, from 0 to 1e30, got {z_loss}")
    # The cap and its reciprocal must both be normal numbers in float32.
    if softcap is not None and not 1e-30 <= cap <= LARGEST_FACTOR:
        raise ValueError(f"softcap must be None or positive, from 1e-30 to 1e30, got {softcap}")
    code = REDUCTIONS.index(reduction)
    return LossOptions(ignore_index, code, label_smoothing, z_loss, cap, logit_scale)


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
            f"weight must have shape ({classes},), one value a class, got {tuple(weight.shape)}"
        )
