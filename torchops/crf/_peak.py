"""The check that logits have a softmax."""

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


checked_peak = CheckedPeak()
