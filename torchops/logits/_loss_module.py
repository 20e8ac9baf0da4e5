"""What the cross-entropy Modules share: the class weights and the options."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from torchops._checks import check_tensor
from torchops.logits._loss_checks import checked_options


class LossModule(nn.Module):
    weight: Tensor | None

    def __init__(
        self,
        weight: Tensor | None,
        ignore_index: int,
        reduction: str,
        label_smoothing: float,
        z_loss: float,
        softcap: float | None,
        logit_scale: float,
    ) -> None:
        super().__init__()
        checked_options(ignore_index, reduction, label_smoothing, z_loss, softcap, logit_scale)
        if weight is not None:
            check_tensor("weight", weight)
        self.register_buffer("weight", weight)
        self.ignore_index = ignore_index
        self.reduction = reduction
        self.label_smoothing = label_smoothing
        self.z_loss = z_loss
        self.softcap = softcap
        self.logit_scale = logit_scale

    def _options(self) -> dict[str, Any]:
        return {
            "ignore_index": self.ignore_index,
            "reduction": self.reduction,
            "label_smoothing": self.label_smoothing,
            "z_loss": self.z_loss,
            "softcap": self.softcap,
            "logit_scale": self.logit_scale,
        }

    def _describe_options(self, function: Callable[..., Tensor]) -> str:
        """Those that differ from the function's defaults."""
        defaults = function.__kwdefaults__ or {}
        changed = [(k, value) for k, value in self._options().items() if value != defaults[k]]
        return ", ".join(f"{name}={value!r}" for name, value in changed)
