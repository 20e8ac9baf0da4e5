"""The CRF's operators."""

from typing import Any

from torch import Tensor

from torchops import _library


def _checked_peak(logits: Tensor) -> Tensor:
    peak = logits.amax(1, keepdim=True).contiguous()
    if not peak.isfinite().all():
        raise ValueError("logits must not hold NaN or +inf, nor -inf in every class of a point")
    return peak


def _mapped_peak(info: Any, dims: Any, logits: Tensor) -> tuple[Tensor, int]:
    logits = logits.movedim(dims[0], 0)
    return checked_peak(logits.flatten(0, 1)).unflatten(0, logits.shape[:2]), 0


# Each point's largest logit. As an operator, its check also runs in compiled and mapped code.
checked_peak: Any = _library.define(
    "crf_checked_peak(Tensor logits) -> Tensor",
    reference=_checked_peak,
    fake=lambda logits: logits.new_empty(logits.shape[0], 1, *logits.shape[2:]),
    vmap=_mapped_peak,
    native=False,
    waits=True,
)

# `terms` holds seven tensors for each: see `Term.operator_arguments`.
mean_field: Any = _library.define(
    "crf_mean_field(Tensor logits, Tensor? initial, Tensor[] terms, float[] scales, "
    "int iterations, bool log) -> Tensor",
    reference=None,
    fake=lambda logits, *others: logits.new_empty(logits.shape),
    waits=True,
)
