"""The mean-field iteration: fused where nothing is differentiated, else composed."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchops import _library, _native
from torchops.crf import _operators
from torchops.lattice._geometry import gaussian_scale
from torchops.lattice._lattice import Lattice
from torchops.logits._softmax import log_softmax, softmax


class Term(NamedTuple):
    """Sends the messages compatibility @ (receiving * K(sending * Q))."""

    lattice: Lattice
    sending: Tensor  # (B or 1, 1, *S)
    receiving: Tensor
    compatibility: Tensor  # (C, C), or its diagonal

    def messages(self, probabilities: Tensor) -> Tensor:
        filtered = self.lattice.filter(probabilities * self.sending) * self.receiving
        if self.compatibility.dim() == 1:
            return filtered * self.compatibility.view(-1, *[1] * (filtered.dim() - 2))
        with torch.autocast(filtered.device.type, enabled=False):
            return (self.compatibility @ filtered.flatten(2)).view(filtered.shape)

    def operator_arguments(self, dtype: torch.dtype) -> list[Tensor]:
        structure = self.lattice._structure
        floats = [t.to(dtype).contiguous() for t in (structure.weights, *self[1:])]
        return [floats[0], structure.corners, structure.neighbors, structure.schedule, *floats[1:]]

    def scale(self) -> float:
        dims = int(self.lattice._structure.ranks.shape[1])
        return gaussian_scale(dims) if self.lattice._scale is None else self.lattice._scale


def _can_fuse(logits: Tensor, terms: Sequence[Term]) -> bool:
    if not _native.serves(logits.device) or torch.compiler.is_exporting():
        return False
    factors = [tensor for term in terms for tensor in (term.lattice._pos, *term[1:])]
    return not _library.needs_function(logits, *factors)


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
        tensors = [tensor for term in terms for tensor in term.operator_arguments(logits.dtype)]
        scales = [term.scale() for term in terms]
        initial = None if initial is None else initial.contiguous()
        return _operators.mean_field(logits.contiguous(), initial, tensors, scales, iterations, log)  # type: ignore[no-any-return]

    logits = scores = logits - _operators.checked_peak(logits.detach())
    for iteration in range(iterations if terms else 0):
        probabilities = initial if iteration == 0 and initial is not None else softmax(scores, 1)
        scores = sum((term.messages(probabilities) for term in terms), logits)
    return log_softmax(scores, 1) if log else softmax(scores, 1)
