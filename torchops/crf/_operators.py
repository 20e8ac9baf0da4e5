"""The CRF's operators."""

from typing import Any, NamedTuple

from torch import Tensor

from torchops._harness import Operator


class CheckedPeak(Operator):
    """Each point's largest logit. As an operator, its check also runs in compiled code."""

    name = "crf_checked_peak"
    has_kernels = False
    waits = True

    class Inputs(NamedTuple):
        logits: Tensor

    def reference(self, inputs: Inputs) -> Tensor:
        peak = inputs.logits.amax(1, keepdim=True).contiguous()
        if not peak.isfinite().all():
            raise ValueError("logits must not hold NaN or +inf, nor -inf in every class of a point")
        return peak

    def shapes(self, inputs: Inputs) -> Tensor:
        return inputs.logits.new_empty((inputs.logits.shape[0], 1, *inputs.logits.shape[2:]))

    def vmap(self, inputs: Inputs, dims: Any, size: int) -> tuple[Tensor, int]:
        logits = inputs.logits.movedim(dims.logits, 0)
        return self.dispatch(self.Inputs(logits.flatten(0, 1))).unflatten(0, logits.shape[:2]), 0


class Couplings(NamedTuple):
    """In this and the next two, each list has an entry for each term."""

    sending: list[Tensor]
    receiving: list[Tensor]
    compatibility: list[Tensor]


class LatticeTerms(NamedTuple):
    weights: list[Tensor]
    corners: list[Tensor]
    neighbors: list[Tensor]
    schedule: list[Tensor]
    scale: list[float]
    couplings: Couplings


class GridTerms(NamedTuple):
    guide: list[Tensor]
    scales: list[Tensor]
    mask: list[Tensor]  # empty for none
    couplings: Couplings


class MeanField(Operator):
    """All the iterations. Other devices compose them instead."""

    name = "crf_mean_field"
    waits = True

    class Inputs(NamedTuple):
        logits: Tensor
        initial: Tensor | None
        lattices: LatticeTerms
        grids: GridTerms
        iterations: int
        log: bool

    def shapes(self, inputs: Inputs) -> Tensor:
        return inputs.logits.new_empty(inputs.logits.shape)


checked_peak = CheckedPeak()
mean_field = MeanField()
