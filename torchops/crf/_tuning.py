"""`tune_dense_crf`."""

import math
import sys
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchops._checks import check_count, check_flag, check_integer
from torchops._scales import Scales
from torchops.crf._chance import gains_more_than_chance
from torchops.crf._dense_crf import DenseCRF
from torchops.crf._examples import checked_examples, units_of
from torchops.crf._iterations import checked_iterations
from torchops.crf._metrics import Metric, Scorer
from torchops.crf._search import MOST_SETTINGS, NO_CRF, Search, Setting, predicted_labels


class TunedCRF(NamedTuple):
    crf: DenseCRF
    score: float
    baseline: float


def tune_dense_crf(
    examples: Sequence[tuple[Tensor, Tensor, Tensor]],
    *,
    metric: Metric = "miou",
    ignore_index: int = -100,
    iterations: int = 5,
    spacing: Scales | None = None,
    progress: bool = True,
) -> TunedCRF:
    """Finds the sigmas and weights of a `DenseCRF` that score best on labelled examples.

    It also lets rare classes attract more than common ones, by the diagonal of ``compatibility``.
    It takes its ranges from the examples, so images may be in any units. Give it logits of images
    that the network was not trained on. It draws no random numbers, so its result repeats.

    If no setting gains more than chance would, it warns, and returns a CRF whose weights are 0,
    which leaves the probabilities as they are.

    Args:
        examples: Tuples of logits, ``(B, C, *S)``, an image, ``(B or 1, G, *S)``, and labels,
            ``(B, *S)``. Their sizes may differ. With one channel of logits, labels are 0 or 1.
        metric: ``"miou"``, over the classes that occur or are predicted; ``"dice"``, over those
            but class 0; or ``"accuracy"``. These count all examples' points together, and lie in
            0..1. Or a function of one example's predicted and true labels, which is averaged over
            the examples, and for which more is better.
        ignore_index: Points with this label are not scored, nor is a class of this number. A
            function gets the points as they are.
        iterations: How many mean-field updates the CRF makes.
        spacing: The voxel size per axis. The CRF keeps it, and has its sigmas in those units.
        progress: Shows the best score so far, on ``stderr``.

    Returns:
        A named tuple: ``crf``, its ``score`` on the examples, and ``baseline``, their score with
        no CRF, which is never higher.

    Raises:
        TypeError, ValueError: Before any work, if there are no examples or no labelled points, if
            examples differ in their channels or axes, or if one has a label out of range or is
            not what `dense_crf` takes.

    Examples:
        >>> labels = (torch.arange(32) > 12).expand(1, 32, 32).long()
        >>> image = 40.0 * labels[:, None] + torch.randn(1, 1, 32, 32)
        >>> logits = 2.0 * labels[:, None] - 1 + torch.randn(1, 1, 32, 32)
        >>> examples = [(logits, image, labels)]
        >>> crf, score, baseline = torchops.tune_dense_crf(examples, progress=False)
        >>> score, baseline < 0.8, crf(logits, image).shape
        (1.0, True, torch.Size([1, 1, 32, 32]))
    """
    ignore_index = check_integer("ignore_index", ignore_index)
    iterations = checked_iterations("iterations", check_count("iterations", iterations, 1))
    check_flag("progress", progress)
    checked = checked_examples(examples, ignore_index)
    channels, device = checked[0].logits.shape[1], checked[0].logits.device
    scorer = Scorer(metric, max(channels, 2), ignore_index)
    units = units_of(checked, spacing, ignore_index)
    labels = [example.labels for example in checked]
    plain = [predicted_labels(example.logits) for example in checked]
    baseline = scorer.score_all(plain, labels)
    if math.isnan(baseline):
        raise ValueError("metric gave NaN for the examples' own logits")

    def report(settings: int, best: float, end: str = "") -> None:
        if progress:
            counted = f"{settings} of at most {MOST_SETTINGS} settings"
            scores = f"{scorer.name} {best:.4f}, and {baseline:.4f} with no CRF"
            print(f"\rtune_dense_crf: {counted}; {scores}", end=end, file=sys.stderr, flush=True)

    @torch.inference_mode(False)  # so that it can be trained
    def crf_of(setting: Setting) -> DenseCRF:
        crf = DenseCRF(channels, iterations=iterations, spacing=spacing, **setting.options(units))
        assert crf.compatibility is not None
        crf.compatibility.detach().copy_(setting.class_factors(units).diag())
        return crf.to(device)

    with torch.no_grad():
        search = Search(checked, units, scorer, iterations, spacing, report)
        crf = crf_of(search.run())
        refined = [predicted_labels(crf(logits, image)) for logits, image, _ in checked]
        score = scorer.score_all(refined, labels)
        helps = score > baseline and gains_more_than_chance(scorer, refined, plain, labels)
    report(len(search.scores), score if helps else baseline, "\n")
    if helps:
        return TunedCRF(crf, score, baseline)
    warnings.warn(
        f"A dense CRF does not help on these examples: their {scorer.name} is {baseline:.4f} "
        f"without one, and the best setting's {max(score, baseline):.4f} is no better than chance. "
        "The CRF that is returned has weights of 0, and leaves the probabilities as they are.",
        stacklevel=2,
    )
    return TunedCRF(crf_of(NO_CRF), baseline, baseline)
