"""An optimizer's groups, from the `lr_mult` and `decay_mult` in a net's text."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from torchops.caffe._op import CaffeOp
from torchops.caffe._weights import holder

# What pruning, `spectral_norm` and `weight_norm` of `torch.nn.utils` add to a parameter's name.
_SUFFIXES = ("_orig", "_g", "_v")


def _parameters_behind(module: nn.Module, name: str) -> list[Tensor]:
    """The blob itself, or the parameters that it has come to be computed from."""
    own = dict(module.named_parameters(remove_duplicate=False))
    if name in own:
        return [own[name]]
    renamed = [name + suffix for suffix in _SUFFIXES]
    prefix = f"parametrizations.{name}."
    return [own[path] for path in own if path in renamed or path.startswith(prefix)]


def param_groups(
    ops: Iterable[CaffeOp], parameters: Iterable[Tensor], lr: float, weight_decay: float
) -> list[dict[str, Any]]:
    lr_mults: dict[Tensor, float] = {}
    decay_mults: dict[Tensor, float] = {}
    for op in ops:
        count = len(op.blobs if op._layer is None else op._layer.blob_names)  # built or not
        for index, param in enumerate(op._spec.params[:count]):
            for parameter in _parameters_behind(*holder(op, index)):
                if param.lr_mult is not None:
                    lr_mults[parameter] = param.lr_mult
                if param.decay_mult is not None:
                    decay_mults[parameter] = param.decay_mult
    groups: dict[tuple[float, float], list[Tensor]] = {}
    for parameter in parameters:
        if parameter.requires_grad:
            rate = lr * lr_mults.get(parameter, 1.0)
            decay = weight_decay * decay_mults.get(parameter, 1.0)
            groups.setdefault((rate, decay), []).append(parameter)
    return [
        {"params": members, "lr": rate, "weight_decay": decay}
        for (rate, decay), members in groups.items()
    ]
