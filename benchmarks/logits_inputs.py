"""The inputs of the softmax and cross-entropy benchmarks, and the checks that precede timing."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Input:
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    channels_last: bool = False

    def __str__(self) -> str:
        layout = " channels_last" if self.channels_last else ""
        return f"{self.shape} {str(self.dtype).removeprefix('torch.')}{layout}"

    def logits(self, device: str) -> Tensor:
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        values = torch.empty(self.shape, dtype=self.dtype, device=device, memory_format=layout)
        memory = values.as_strided((values.numel(),), (1,))
        # A prime period: drawing every number afresh would take longer than the benchmark.
        drawn = 3 * torch.randn(1_000_003, device=device)
        for part in memory.split(len(drawn)):
            part.copy_(drawn[: len(part)])
        return values.requires_grad_()

    def labels(self, device: str) -> Tensor:
        return torch.randint(self.shape[1], self.shape[:1] + self.shape[2:], device=device)


def _assert_near(actual: Tensor, expected: Tensor) -> None:
    error = (actual.double() - expected).norm() / expected.norm()
    allowed = torch.finfo(actual.dtype).eps + 1e-5
    assert error < allowed, f"relative error {error:.2g}, against float64"


def _last_part(tensor: Tensor) -> Tensor:
    return tensor[-max(len(tensor) // 32, 1) :].detach()


def verify_cross_entropy(loss: Callable[..., Tensor], logits: Tensor, labels: Tensor) -> None:
    """Checks the whole mean, and the gradient of the last rows."""
    value = loss(logits, labels)
    (gradient,) = torch.autograd.grad(value, logits)
    parts = zip(logits.detach().chunk(8), labels.chunk(8), strict=True)
    total = sum(F.cross_entropy(x.double(), t, reduction="sum") for x, t in parts)
    _assert_near(value, total / labels.numel())
    exact = _last_part(logits).double().requires_grad_()
    last = F.cross_entropy(exact, _last_part(labels), reduction="sum") / labels.numel()
    _assert_near(_last_part(gradient), torch.autograd.grad(last, exact)[0])


def verify_softmax(softmax: Callable[..., Tensor], logits: Tensor, upstream: Tensor) -> None:
    """Checks the last rows of both directions."""
    output = softmax(logits, 1)
    (gradient,) = torch.autograd.grad(output, logits, upstream)
    _assert_near(_last_part(output), _last_part(logits).double().softmax(1))
    y, g = _last_part(output).double(), _last_part(upstream).double()
    _assert_near(_last_part(gradient), y * (g - (g * y).sum(1, keepdim=True)))
