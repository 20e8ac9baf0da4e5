"""The two rows that stand in for a model's logits, and what they must have become in its loss."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchops._harness import private

CHANGED = (
    "torchops.compat.transformers: since it was patched, this model has changed what it does with "
    "its logits, their gradient or its labels, so the fused loss is no longer its own. Undo that, "
    "or call patch(model) again"
)


class Formula(NamedTuple):
    """What a model does between its output layer and its loss."""

    logit_scale: float
    softcap: float | None
    passes_options: bool  # such as `shift_labels`, from its forward to its `loss_function`

    def logits(self, output: Tensor) -> Tensor:
        scaled = output * self.logit_scale
        return torch.tanh(scaled / self.softcap) * self.softcap if self.softcap else scaled

    def is_slope(self, slope: Tensor, output: Tensor, dtype: torch.dtype) -> Tensor:
        """Whether that is the derivative of `logits`, as far as `dtype` can tell."""
        of_cap = 1 - (self.logits(output) / self.softcap) ** 2 if self.softcap else 1
        error = (slope - self.logit_scale * of_cap).abs()
        return (error <= rounding(dtype) * abs(self.logit_scale)).all()


def rounding(dtype: torch.dtype) -> float:
    """The relative error that a model's few steps on its logits may add."""
    return max(4 * torch.finfo(dtype).eps, 1e-5)


def known_row(classes: int, device: torch.device) -> Tensor:
    """Numbers of both signs from 1/16 to 4096, which show a cap, a bias or a mask."""
    index = torch.arange(classes, device=device)
    return torch.exp2((index % 17 - 4).float()) * (1 - index % 2 * 2)


def stand_in(known: Tensor) -> Tensor:
    """(1, 2, V). The second row is NaN, which shows any other use of the logits."""
    return torch.stack([known, torch.full_like(known, torch.nan)]).unsqueeze(0)


# Hooks on an output layer need a backward pass through its result: FSDP's gather the weights then.
# Yours could change the gradient, so a known one goes from the second Function to the first.


class LeavingTheLayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, total: Tensor, known: Tensor, scale: float, cap: float | None) -> Tensor:
        ctx.formula, ctx.dtype = (scale, cap), total.dtype
        ctx.save_for_backward(known)
        return stand_in(known)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (known,) = ctx.saved_tensors
        formula = Formula(ctx.formula[0], ctx.formula[1], False)
        # A hook may have cast it to any type on the way.
        is_unchanged = formula.is_slope(upstream[0, 0] / known, known, torch.bfloat16)
        private.assert_on_device(is_unchanged, CHANGED)
        return known.new_zeros((), dtype=ctx.dtype), None, None, None


class EnteringTheLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, total: Tensor, logits: Tensor, known: Tensor) -> Tensor:
        ctx.save_for_backward(known.to(logits.dtype))
        return total.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return upstream, ctx.saved_tensors[0].expand(1, 2, -1), None
