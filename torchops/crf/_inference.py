"""The mean-field iteration: fused where nothing is differentiated, else composed."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchops._harness import modes
from torchops.bilateral import Kernel, apply_kernel
from torchops.crf import _operators
from torchops.direct import Window
from torchops.lattice import BuiltLattice
from torchops.logits import log_softmax, softmax


class Term(NamedTuple):
    """Sends the messages compatibility @ (receiving * K(sending * Q))."""

    kernel: Kernel
    sending: Tensor  # (B or 1, 1, *S)
    receiving: Tensor
    compatibility: Tensor  # (C, C), or its diagonal

    def messages(self, probabilities: Tensor) -> Tensor:
        filtered = apply_kernel(self.kernel, probabilities * self.sending) * self.receiving
        if self.compatibility.dim() == 1:
            return filtered * self.compatibility.view(-1, *[1] * (filtered.dim() - 2))
        with torch.autocast(filtered.device.type, enabled=False):
            return (self.compatibility @ filtered.flatten(2)).view(filtered.shape)


def _can_fuse(logits: Tensor, terms: Sequence[Term]) -> bool:
    tensors: list[Any] = [logits]
    for kernel, *factors in terms:
        if isinstance(kernel, Window):
            if kernel.guide.shape[1] > 0 and kernel.guide.dtype != logits.dtype:
                return False  # The fused kernels would round it.
            tensors += [kernel.guide, kernel.scales, *factors]
        else:
            assert isinstance(kernel, BuiltLattice)
            tensors += [kernel.source.pos, kernel.stretch, *factors]
    return _operators.mean_field.runs_on(logits.device) and not modes.is_differentiated(*tensors)


def _couplings(terms: Sequence[Term], dtype: torch.dtype) -> _operators.Couplings:
    return _operators.Couplings(
        sending=[term.sending.to(dtype).contiguous() for term in terms],
        receiving=[term.receiving.to(dtype).contiguous() for term in terms],
        compatibility=[term.compatibility.to(dtype).contiguous() for term in terms],
    )


def _lattice_terms(terms: Sequence[Term], dtype: torch.dtype) -> _operators.LatticeTerms:
    lattices = [term.kernel for term in terms if isinstance(term.kernel, BuiltLattice)]
    return _operators.LatticeTerms(
        weights=[lattice.source.weights.to(dtype).contiguous() for lattice in lattices],
        corners=[lattice.graph.corners for lattice in lattices],
        neighbors=[lattice.graph.neighbors for lattice in lattices],
        schedule=[lattice.graph.schedule for lattice in lattices],
        scale=[lattice.graph.scale for lattice in lattices],
        couplings=_couplings([t for t in terms if isinstance(t.kernel, BuiltLattice)], dtype),
    )


def _grid_terms(terms: Sequence[Term], dtype: torch.dtype) -> _operators.GridTerms:
    windows = [term.kernel for term in terms if isinstance(term.kernel, Window)]
    return _operators.GridTerms(
        guide=[window.guide.to(dtype) for window in windows],
        scales=[window.scales.to(dtype) for window in windows],
        mask=[w.guide.new_empty(0) if w.mask is None else w.mask for w in windows],
        couplings=_couplings([t for t in terms if isinstance(t.kernel, Window)], dtype),
    )


def infer(
    logits: Tensor,
    terms: Sequence[Term],
    iterations: int,
    *,
    log: bool = True,
    initial: Tensor | None = None,
) -> Tensor:
    """Q or log Q. All tensors are float32, or all float64. `initial` replaces the first Q."""
    if terms and iterations > 0 and _can_fuse(logits, terms):
        initial = None if initial is None else initial.contiguous()
        kinds = _lattice_terms(terms, logits.dtype), _grid_terms(terms, logits.dtype)
        output: Tensor = _operators.mean_field(
            logits.contiguous(), initial, *kinds, iterations, log
        )
        return output

    logits = scores = logits - _operators.checked_peak(logits.detach())
    for iteration in range(iterations if terms else 0):
        probabilities = initial if iteration == 0 and initial is not None else softmax(scores, 1)
        scores = sum((term.messages(probabilities) for term in terms), logits)
    return log_softmax(scores, 1) if log else softmax(scores, 1)
