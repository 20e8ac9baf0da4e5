"""The search for a dense CRF's settings: a coarse grid, and then steps from its best."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import product
from typing import Any, NamedTuple

from torch import Tensor

from torchops._scales import Scales
from torchops.bilateral import Sigmas, float_guide, guided_kernels
from torchops.crf._examples import Example, Units
from torchops.crf._inference import infer
from torchops.crf._logits import class_logits
from torchops.crf._metrics import Scorer
from torchops.crf._term import Term, symmetric_term

MOST_SETTINGS = 90
_OFF = -5.0  # a weight this low is 0


class Setting(NamedTuple):
    """Binary logarithms, in the examples' `Units`."""

    sigma_spatial: float
    sigma_color: float
    weight: float
    smooth_sigma: float
    smooth_weight: float
    # With equal weights a CRF wears away small objects, so rare classes may attract more.
    balance: float = 0

    def class_factors(self, units: Units) -> Tensor:
        return (units.rarity * self.balance / 2).exp2()

    def options(self, units: Units) -> dict[str, Any]:
        """Those of `DenseCRF`."""
        colors = tuple(2**self.sigma_color * color for color in units.colors)
        return {
            "sigma_spatial": 2**self.sigma_spatial * units.pixel,
            "sigma_color": colors if len(colors) > 1 else max(colors, default=1.0),
            "weight": 2**self.weight * units.margin if self.weight > _OFF else 0.0,
            "smooth_sigma": 2**self.smooth_sigma * units.pixel,
            "smooth_weight": 2**self.smooth_weight * units.margin
            if self.smooth_weight > _OFF
            else 0.0,
        }

    @property
    def kernel(self) -> tuple[float, float]:
        """What decides the appearance kernel, which is the costly one to build."""
        return self.sigma_spatial, self.sigma_color

    def moved(self, **steps: float) -> "Setting":
        return self._replace(**{name: getattr(self, name) + step for name, step in steps.items()})


NO_CRF = Setting(3, -2, _OFF, 0, _OFF)


def predicted_labels(scores: Tensor) -> Tensor:
    """From logits or a CRF's result."""
    return (scores[:, 0] > 0).long() if scores.shape[1] == 1 else scores.max(1).indices


class Search:
    def __init__(
        self,
        examples: Sequence[Example],
        units: Units,
        scorer: Scorer,
        iterations: int,
        spacing: Scales | None,
        report: Callable[[int, float], None],
    ) -> None:
        """`report` gets the number of settings so far, and their best score."""
        self.examples, self.units, self.scorer = examples, units, scorer
        self.iterations, self.spacing, self.report = iterations, spacing, report
        self.scores: dict[Setting, float] = {}
        self.left_behind: set[tuple[float, ...]] = set()  # kernels
        widest = max(math.log2(units.size), 1)
        self.lowest = Setting(0, -8, _OFF, -1, _OFF, -2)
        self.highest = Setting(widest, 2, 6, max(widest - 3, 0), 6, 4)

    def best(self, among: Iterable[Setting] | None = None) -> Setting:
        """Of equals, the first that was tried."""
        return max(self.scores if among is None else among, key=self.scores.__getitem__)

    def run(self) -> Setting:
        self._try([NO_CRF])
        reaches = dict.fromkeys(
            round(max(2.0, share * math.log2(self.units.size))) for share in (0.33, 0.55, 0.8)
        )
        coarse = [
            NO_CRF._replace(sigma_spatial=s, sigma_color=c, weight=w)
            for s, c, w in product(reaches, (-4, -2, 0), (-1, 1.5))
        ]
        smooth = [
            NO_CRF._replace(smooth_sigma=s, smooth_weight=w, balance=b)
            for b, s, w in product((0, 2), (0, 1.5), (-1, 1.5))
        ]
        appearance, smoothness = self.best(self._try(coarse)), self.best(self._try(smooth))
        # Both terms start switched on, as a step from a weight of 0 changes nothing.
        both = smoothness._replace(
            sigma_spatial=appearance.sigma_spatial,
            sigma_color=appearance.sigma_color,
            weight=appearance.weight,
        )
        starts = [both.moved(weight=a, smooth_weight=b) for a, b in ((0, 0), (0, -2), (-2, 0))]
        current, step = self.best(self._try([*starts, starts[1]._replace(balance=0)])), 1.0
        while step >= 0.5:
            start = current
            for name in ("sigma_color", "sigma_spatial"):
                current = self._with_better_kernel(current, name, step)
            current = self._with_better_weights(current, step)
            step = step / 2 if current == start else step
        return self.best()

    def _with_better_kernel(self, current: Setting, name: str, step: float) -> Setting:
        """Goes on along one sigma while the score rises. Each kernel gets one chance."""
        for change in (step, -step):
            while (moved := current.moved(**{name: change})).kernel not in self.left_behind:
                tried = self._try([moved, moved.moved(weight=step)])
                self.left_behind |= {current.kernel, moved.kernel}
                if (best := self.best([current, *tried])) == current:
                    break
                current = best
        return current

    def _with_better_weights(self, current: Setting, step: float) -> Setting:
        """Tries a step each way in what needs no new build, and then all the good ones together."""
        names = ("weight", "smooth_weight", "smooth_sigma", "balance")
        tried = self._try(
            current.moved(**{name: change}) for name in names for change in (step, -step)
        )
        changes = {}
        for name in names:
            along = [one for one in tried if getattr(one, name) != getattr(current, name)]
            changes[name] = getattr(self.best([current, *along]), name) - getattr(current, name)
        if any(changes.values()):
            tried += self._try(
                [current.moved(**changes), current.moved(**changes).moved(**changes)]
            )
        return self.best([current, *tried])

    def _try(self, settings: Iterable[Setting]) -> list[Setting]:
        """Returns those that fit the budget, within the bounds. Each kernel is built once."""
        bounded = [Setting(*map(min, map(max, one, self.lowest), self.highest)) for one in settings]
        by_kernel: dict[tuple[float, ...], list[Setting]] = {}
        room = MOST_SETTINGS - len(self.scores)
        for setting in dict.fromkeys(bounded):
            if setting not in self.scores and room > 0:
                room -= 1
                by_kernel.setdefault(setting.kernel, []).append(setting)
        for group in by_kernel.values():
            tallies = [self._tallies(example, group) for example in self.examples]
            for setting, own in zip(group, zip(*tallies, strict=True), strict=True):
                score = self.scorer.score(sum(own[1:], own[0]))
                self.scores[setting] = -math.inf if math.isnan(score) else score
            self.report(len(self.scores), self.scores[self.best()])
        return [setting for setting in bounded if setting in self.scores]

    def _tallies(self, example: Example, settings: Sequence[Setting]) -> list[Tensor]:
        logits = class_logits(example.logits, None)
        guide = float_guide(example.image, logits)
        made: dict[Sigmas, list[Term]] = {}

        def terms(own_guide: Tensor, sigmas: Sigmas, weights: Tensor) -> list[Term]:
            if not weights.any():
                return []
            if sigmas not in made:
                given = sigmas._replace(spacing=self.spacing)
                kernels = guided_kernels(
                    "image", own_guide, given, None, len(logits), "auto", "smooth"
                )
                made[sigmas] = [symmetric_term(kernel, 1.0, logits) for kernel in kernels]
            return [term.weighted(weights, logits) for term in made[sigmas]]

        tallies = []
        for setting in settings:
            options, factors = setting.options(self.units), setting.class_factors(self.units)
            smoothness = Sigmas(options["smooth_sigma"], 1.0, None, "smooth_sigma")
            appearance = Sigmas(options["sigma_spatial"], options["sigma_color"])
            both = terms(guide[:1, :0], smoothness, options["smooth_weight"] * factors)
            both += terms(guide, appearance, options["weight"] * factors)
            predicted = predicted_labels(infer(logits, both, self.iterations))
            tallies.append(self.scorer.tally(predicted, example.labels))
        return tallies
