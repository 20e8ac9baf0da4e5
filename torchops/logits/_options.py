"""The options that all the losses share, and their checks."""

from typing import NamedTuple

from torchops._checks import (
    LARGEST_FACTOR,
    check_choice,
    check_factor,
    check_integer,
    check_number,
)

REDUCTIONS = ("none", "mean", "sum")
NONE, MEAN, SUM = range(3)


class LossOptions(NamedTuple):
    """csrc/bindings/logits_cross_entropy.cpp reads them in this order."""

    ignore_index: int = -100
    reduction: int = NONE
    label_smoothing: float = 0.0
    z_loss: float = 0.0
    softcap: float = 0.0  # none
    logit_scale: float = 1.0


_DEFAULTS = {name: LossOptions(reduction=code) for code, name in enumerate(REDUCTIONS)}


def summed(options: LossOptions) -> LossOptions:
    """With a sum in place of a mean, for a caller that divides afterwards."""
    # Not `_replace`, whose result torch 2.11 cannot carry over a graph break.
    return LossOptions(options[0], SUM, *options[2:]) if options.reduction == MEAN else options


def checked_options(
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    z_loss: float,
    softcap: float | None,
    logit_scale: float,
) -> LossOptions:
    # The defaults, the usual case, need no more than their types checked.
    if (
        type(ignore_index) is int
        and type(reduction) is str
        and type(label_smoothing) is type(z_loss) is type(logit_scale) is float
        and softcap is None
        and (ignore_index, label_smoothing, z_loss, logit_scale) == (-100, 0.0, 0.0, 1.0)
        and reduction in _DEFAULTS
    ):
        return _DEFAULTS[reduction]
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
