"""One pairwise term of a CRF."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchops.bilateral import Kernel, apply_kernel
from torchops.direct import Window


def as_rows(values: Tensor) -> Tensor:
    """flatten(2), which batched gradients cannot pass through."""
    return values.reshape(*values.shape[:2], math.prod(values.shape[2:]))


class Term(NamedTuple):
    """Sends the messages compatibility @ (receiving * K(sending * Q))."""

    kernel: Kernel
    sending: Tensor  # (B or 1, 1, *S)
    receiving: Tensor
    compatibility: Tensor  # (C, C), or its diagonal

    def messages(self, probabilities: Tensor) -> Tensor:
        return self.mixed(apply_kernel(self.kernel, probabilities * self.sending) * self.receiving)

    def mixed(self, values: Tensor) -> Tensor:
        """compatibility @ values"""
        if self.compatibility.dim() == 1:
            return values * self.compatibility.view(-1, *[1] * (values.dim() - 2))
        # matmul would transpose the values, to take the batch as one matrix.
        with torch.autocast(values.device.type, enabled=False):
            return torch.bmm(
                self.compatibility.expand(values.shape[0], -1, -1), as_rows(values)
            ).view(values.shape)

    def of_kernel(self) -> tuple[Any, ...]:
        """The kernel's tensors that may need a gradient, or None."""
        kernel = self.kernel
        return kernel[:2] if isinstance(kernel, Window) else (kernel.source.pos, kernel.stretch)

    def differentiable(self) -> list[Any]:
        return [*self.of_kernel(), self.sending, self.receiving, self.compatibility]

    def weighted(self, compatibility: float | Tensor, logits: Tensor) -> "Term":
        return self._replace(compatibility=_per_class(compatibility, logits))


def _per_class(compatibility: float | Tensor, logits: Tensor) -> Tensor:
    if not isinstance(compatibility, Tensor):
        return logits.new_full((logits.shape[1],), compatibility)
    values = compatibility.to(logits)
    return values if values.dim() == 2 else values.expand(logits.shape[1])


def symmetric_term(kernel: Kernel, compatibility: float | Tensor, logits: Tensor) -> Term:
    """n^-1/2 K n^-1/2, with n = K 1 over the points that are present."""
    normalizer = apply_kernel(kernel, logits.new_ones((kernel.items(), 1, *logits.shape[2:])))
    factor = torch.threshold(normalizer, 0, math.inf).rsqrt()  # Both are 0 at the other points.
    return Term(kernel, factor, factor, _per_class(compatibility, logits))
