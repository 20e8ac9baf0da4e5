"""The choice of a path for mean-field inference."""

from collections.abc import Sequence

from torch import Tensor

from torchops._harness import modes
from torchops.crf._fused import can_fuse, infer_fused
from torchops.crf._peak import checked_peak
from torchops.crf._recomputed import iterate_recomputing
from torchops.crf._reference import iterate
from torchops.crf._term import Term
from torchops.logits import log_softmax, softmax


def infer(
    logits: Tensor,
    terms: Sequence[Term],
    iterations: int,
    *,
    result: str = "log",
    initial: Tensor | None = None,
) -> Tensor:
    """`result` is "probabilities" for Q, "log" for log Q, or "scores" for logits plus messages.

    All tensors are float32, or all float64. `initial` replaces the first Q.
    """
    tensors = [logits, initial, *(tensor for term in terms for tensor in term.differentiable())]
    has_work = len(terms) > 0 and iterations > 0
    if has_work and can_fuse(logits, terms) and not modes.is_differentiated(*tensors):
        scores = infer_fused(logits, terms, iterations, result, initial).output
        if result != "scores":
            return scores
    elif has_work and modes.is_concrete(logits) and modes.needs_gradient(*tensors):
        scores = iterate_recomputing(logits, terms, iterations, initial)
    else:
        scores = iterate(logits, terms, iterations, initial)
    if result == "scores":
        peak: Tensor = checked_peak(logits.detach())
        return scores + peak
    return log_softmax(scores, 1) if result == "log" else softmax(scores, 1)
