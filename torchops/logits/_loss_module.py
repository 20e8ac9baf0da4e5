"""What the cross-entropy Modules share: the class weights and the options."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from torchops._checks import check_tensor
from torchops.logits._options import LossOptions, checked_options


class LossModule(nn.Module):
    """Each of `LossOptions`' fields is an attribute, as the user gave it."""

    weight: Tensor | None

    def __init__(self, weight: Tensor | None, *options: Any) -> None:
        super().__init__()
        checked_options(*options)
        if weight is not None:
            check_tensor("weight", weight)
        self.register_buffer("weight", weight)
        for name, value in zip(LossOptions._fields, options, strict=True):
            setattr(self, name, value)

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in LossOptions._fields}

    def _describe_options(self, function: Callable[..., Tensor]) -> str:
        """Those that differ from the function's defaults."""
        defaults = function.__kwdefaults__ or {}
        changed = [(k, value) for k, value in self._options().items() if value != defaults[k]]
        return ", ".join(f"{name}={value!r}" for name, value in changed)
