"""The mean-field iteration: fused where nothing is differentiated, else composed."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchops._harness import modes
from torchops.crf import _operators
from torchops.lattice import BuiltLattice, filter_on
from torchops.logits import log_softmax, softmax


class Term(NamedTuple):
    """Sends the messages compatibility @ (receiving * K(sending * Q))."""

    lattice: BuiltLattice
    sending: Tensor  # (B or 1, 1, *S)
    receiving: Tensor
    compatibility: Tensor  # (C, C), or its diagonal

    def messages(self, probabilities: Tensor) -> Tensor:
        filtered = filter_on(self.lattice, probabilities * self.sending) * self.receiving
        if self.compatibility.dim() == 1:
            return filtered * self.compatibility.view(-1, *[1] * (filtered.dim() - 2))
        with torch.autocast(filtered.device.type, enabled=False):
            return (self.compatibility @ filtered.flatten(2)).view(filtered.shape)


def _can_fuse(logits: Tensor, terms: Sequence[Term]) -> bool:
    tensors = [tensor for lattice, *factors in terms for tensor in (lattice.source.pos, *factors)]
    is_served = _operators.mean_field.runs_on(logits.device)
    return is_served and not modes.is_differentiated(logits, *tensors)


def _for_the_kernels(terms: Sequence[Term], dtype: torch.dtype) -> _operators.Terms:
    graphs = [term.lattice.graph for term in terms]
    return _operators.Terms(
        weights=[term.lattice.source.weights.to(dtype).contiguous() for term in terms],
        corners=[graph.corners for graph in graphs],
        neighbors=[graph.neighbors for graph in graphs],
        schedule=[graph.schedule for graph in graphs],
        scale=[graph.scale for graph in graphs],
        sending=[term.sending.to(dtype).contiguous() for term in terms],
        receiving=[term.receiving.to(dtype).contiguous() for term in terms],
        compatibility=[term.compatibility.to(dtype).contiguous() for term in terms],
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
        output: Tensor = _operators.mean_field(
            logits.contiguous(), initial, _for_the_kernels(terms, logits.dtype), iterations, log
        )
        return output

    logits = scores = logits - _operators.checked_peak(logits.detach())
    for iteration in range(iterations if terms else 0):
        probabilities = initial if iteration == 0 and initial is not None else softmax(scores, 1)
        scores = sum((term.messages(probabilities) for term in terms), logits)
    return log_softmax(scores, 1) if log else softmax(scores, 1)
