"""Mean field from differentiable steps."""

from collections.abc import Sequence

from torch import Tensor

from torchops.crf._peak import checked_peak
from torchops.crf._term import Term
from torchops.logits import softmax


def iterate(
    logits: Tensor,
    terms: Sequence[Term],
    iterations: int,
    initial: Tensor | None,
    history: list[Tensor] | None = None,
) -> Tensor:
    """The last scores, less each point's largest logit, which might round the messages away.

    `initial` replaces the first Q, and `history` gets the Q that each iteration starts from.
    """
    peak: Tensor = checked_peak(logits.detach())
    logits = scores = logits - peak
    for iteration in range(iterations if terms else 0):
        probabilities = initial if iteration == 0 and initial is not None else softmax(scores, 1)
        if history is not None:
            history.append(probabilities)
        scores = sum((term.messages(probabilities) for term in terms), logits)
    return scores
