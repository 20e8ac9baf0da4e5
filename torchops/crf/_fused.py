"""Mean field by the fused kernels, which have no derivative."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchops._harness import Operator
from torchops.crf._term import Term
from torchops.direct import Window
from torchops.lattice import BuiltLattice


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


class Inferred(NamedTuple):
    output: Tensor
    history: Tensor  # (iterations or 0, B, C, *S): the Q that each iteration starts from


class MeanField(Operator):
    name = "crf_mean_field"
    waits = True
    Outputs = Inferred

    class Inputs(NamedTuple):
        logits: Tensor
        initial: Tensor | None
        lattices: LatticeTerms
        grids: GridTerms
        iterations: int
        result: str
        keep_history: bool

    def shapes(self, inputs: Inputs) -> Inferred:
        logits, kept = inputs.logits, inputs.iterations if inputs.keep_history else 0
        return Inferred(logits.new_empty(logits.shape), logits.new_empty((kept, *logits.shape)))


_mean_field = MeanField()


def can_fuse(logits: Tensor, terms: Sequence[Term]) -> bool:
    """The kernels take one dtype, and would round a wider guide."""
    guides = [term.kernel.guide for term in terms if isinstance(term.kernel, Window)]
    fits = all(guide.shape[1] == 0 or guide.dtype == logits.dtype for guide in guides)
    return fits and _mean_field.runs_on(logits.device)


def _couplings(terms: Sequence[Term], kind: type, dtype: torch.dtype) -> Couplings:
    own = [term for term in terms if isinstance(term.kernel, kind)]
    return Couplings(
        sending=[term.sending.to(dtype).contiguous() for term in own],
        receiving=[term.receiving.to(dtype).contiguous() for term in own],
        compatibility=[term.compatibility.to(dtype).contiguous() for term in own],
    )


def _lattice_terms(terms: Sequence[Term], dtype: torch.dtype) -> LatticeTerms:
    lattices = [term.kernel for term in terms if isinstance(term.kernel, BuiltLattice)]
    return LatticeTerms(
        weights=[lattice.source.weights.to(dtype).contiguous() for lattice in lattices],
        corners=[lattice.graph.corners for lattice in lattices],
        neighbors=[lattice.graph.neighbors for lattice in lattices],
        schedule=[lattice.graph.schedule for lattice in lattices],
        scale=[lattice.graph.scale for lattice in lattices],
        couplings=_couplings(terms, BuiltLattice, dtype),
    )


def _grid_terms(terms: Sequence[Term], dtype: torch.dtype) -> GridTerms:
    windows = [term.kernel for term in terms if isinstance(term.kernel, Window)]
    return GridTerms(
        guide=[window.guide.to(dtype) for window in windows],
        scales=[window.scales.to(dtype) for window in windows],
        mask=[w.guide.new_empty(0) if w.mask is None else w.mask for w in windows],
        couplings=_couplings(terms, Window, dtype),
    )


def infer_fused(
    logits: Tensor,
    terms: Sequence[Term],
    iterations: int,
    result: str,
    initial: Tensor | None,
    keep_history: bool = False,
) -> Inferred:
    """As `iterate` does it, for at least one term and one iteration."""
    initial = None if initial is None else initial.contiguous()
    kinds = _lattice_terms(terms, logits.dtype), _grid_terms(terms, logits.dtype)
    inferred: Inferred = _mean_field(
        logits.contiguous(), initial, *kinds, iterations, result, keep_history
    )
    return inferred
