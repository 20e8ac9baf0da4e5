"""The parameters of a layer that is not yet built, for an optimizer that is made before it is."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn


def uninitialized(learns: bool) -> Any:
    # Whatever the default device: a tensor cannot leave the meta device in place.
    with torch.inference_mode(False):
        return nn.UninitializedParameter(requires_grad=learns, device="cpu")  # type: ignore[call-arg]


def materialize(placeholder: Any, values: Tensor) -> None:
    """The same object becomes an ordinary Parameter, which holds `values`."""
    if values.is_cpu or values.is_cuda:
        placeholder.materialize(0)
        placeholder.data = values
    else:  # `data` cannot be assigned a tensor of every device
        torch.utils.swap_tensors(placeholder, nn.Parameter(values, placeholder.requires_grad))


class StandIn(nn.Parameter):
    """Empty, in place of a registered layer's parameters, whose number only its factory knows.

    It cannot become them, so an optimizer that still holds it afterwards is told at its next step.
    """

    complaint = ""

    @property
    def grad(self) -> None:  # type: ignore[override]
        if self.complaint:
            raise RuntimeError(self.complaint)


def stand_in(unpickled: nn.Parameter | None) -> Any:
    """A pickle holds one as a plain Parameter, which its optimizer may hold too."""
    if unpickled is not None:
        unpickled.__class__ = StandIn
        return unpickled
    with torch.inference_mode(False):
        return StandIn(torch.empty(0, device="cpu"))


@contextlib.contextmanager
def hidden(module: nn.Module) -> Iterator[None]:
    """Takes the placeholders out meanwhile, as they have nothing to move, save or load."""
    own = module.named_parameters(recurse=False, remove_duplicate=False)
    placeholders = {
        name: p for name, p in own if isinstance(p, (nn.UninitializedParameter, StandIn))
    }
    for name in placeholders:
        setattr(module, name, None)
    try:
        yield
    finally:
        for name, placeholder in placeholders.items():
            setattr(module, name, placeholder)
