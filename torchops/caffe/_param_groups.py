"""An optimizer's groups, from the `lr_mult` and `decay_mult` in a net's text."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from torchops.caffe._op import CaffeOp
from torchops.caffe._spec import Param
from torchops.caffe._weights import holder

# What pruning, `spectral_norm` and `weight_norm` of `torch.nn.utils` add to a parameter's name.
_SUFFIXES = ("_orig", "_g", "_v")


def _parameters_behind(module: nn.Module, name: str) -> list[Tensor]:
    """The blob itself, or the parameters that it has come to be computed from."""
    own = dict(module.named_parameters(remove_duplicate=False))
    if name in own:
        return [own[name]]
    renamed = [name + suffix for suffix in _SUFFIXES]
    return [own[at] for at in own if at in renamed or at.startswith(f"parametrizations.{name}.")]


def param_groups(
    ops: Iterable[CaffeOp], parameters: Iterable[Tensor], lr: float, weight_decay: float
) -> list[dict[str, Any]]:
    uses: dict[Tensor, list[Param]] = defaultdict(list)
    for op in ops:
        count = len(op.blobs if op._layer is None else op._layer.blob_names)  # built or not
        for index, param in enumerate(op._spec.params[:count]):
            for parameter in _parameters_behind(*holder(op, index)):
                uses[parameter].append(param)
    groups: dict[tuple[float, float], list[Tensor]] = defaultdict(list)
    for parameter in parameters:
        if parameter.requires_grad:
            rate = next((p.lr_mult for p in uses[parameter] if p.lr_mult is not None), 1.0)
            decay = next((p.decay_mult for p in uses[parameter] if p.decay_mult is not None), 1.0)
            groups[lr * rate, weight_decay * decay].append(parameter)
    return [{"params": held, "lr": key[0], "weight_decay": key[1]} for key, held in groups.items()]
