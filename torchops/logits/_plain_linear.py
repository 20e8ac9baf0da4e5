"""Tells an output layer that is one matrix product from one that does more."""

from torch import Tensor, nn

from torchops._harness.subclasses import is_plain_tensor
from torchops.logits._mesh import has_dtensor

_LINEAR_FORWARD = nn.Linear.forward  # kept, since some libraries patch the class


def plain_parameters(layer: nn.Module) -> tuple[Tensor, Tensor | None] | None:
    """Its weight and bias, if its class does `F.linear` of them and nothing else."""
    kind = type(layer)
    if not (isinstance(layer, nn.Linear) and kind.forward is _LINEAR_FORWARD):
        return None
    if kind.__call__ is not nn.Module.__call__:
        return None
    # Read once: a parametrization is computed at each read, and may have a state.
    weight, bias = layer.weight, layer.bias
    for tensor in (weight, bias):
        if tensor is not None and not (is_plain_tensor(tensor) or has_dtensor(tensor)):
            return None
    return weight, bias
