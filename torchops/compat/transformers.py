"""Gives a causal language model of Hugging Face's transformers the fused linear loss."""

import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

from torchops._checks import check_flag
from torchops._harness import modes
from torchops._harness.subclasses import is_plain_tensor
from torchops.compat._transformers_call import FusedCall, refusal
from torchops.compat._transformers_proof import proven_formula
from torchops.compat._transformers_rows import Formula

__all__ = ["patch"]

_STATE = "_torchops_patch"
_Model = TypeVar("_Model", bound=nn.Module)


def patch(model: _Model, *, keep_logits_in_eval: bool = False) -> _Model:
    """Makes ``model`` compute its loss without holding its logits.

    With ``labels``, the loss and the gradients are the model's own, and the output's ``logits`` is
    None. Without them, as in ``generate``, nothing changes. Only this model is changed, in place.
    A deep copy is patched too; one that is saved or pickled loads as the ordinary model.

    It runs the model on a few tokens, to find how it scales or caps its logits and to check the
    fused loss against its own. For a model that is sharded or on the meta device, that is left to
    the first call with labels. Each later call checks that the formula still holds.

    Args:
        model: a ``PreTrainedModel``, or a wrapper of one, such as peft's or DDP's.
        keep_logits_in_eval: leaves the model unfused after ``eval()``, for metrics that read the
            logits, as ``Trainer``'s ``compute_metrics`` does.

    Returns:
        ``model``.

    Raises:
        TypeError: ``model`` holds no model of transformers.
        ValueError: the fused loss would not be the model's own. The model is left as it was.

    Examples:
        >>> import transformers
        >>> config = transformers.GPT2Config(n_layer=1, n_embd=24)
        >>> model = patch(transformers.GPT2LMHeadModel(config))
        >>> tokens = torch.randint(50257, (2, 16))
        >>> output = model(tokens, labels=tokens)
        >>> output.loss.shape, output.logits
        (torch.Size([]), None)
    """
    check_flag("keep_logits_in_eval", keep_logits_in_eval)
    inner = _language_model(model)
    signature = inspect.signature(type(inner).forward)
    if "labels" not in signature.parameters:
        raise refusal(inner, "its forward takes no labels")
    # Another library may have wrapped an earlier patch since, as accelerate does.
    is_patched = hasattr(inspect.unwrap(inner.forward, stop=lambda f: hasattr(f, _STATE)), _STATE)
    own_forward = vars(inner)[_STATE]["own_forward"] if is_patched else vars(inner).get("forward")
    # Of built-in types, so that a pickle names nothing of ours.
    state = {"own_forward": own_forward, "formula": None, "in_eval": not keep_logits_in_eval}
    if all(is_plain_tensor(tensor) and not tensor.is_meta for tensor in inner.parameters()):
        _prove(inner, state)

    vars(inner)[_STATE] = state
    if not is_patched:
        forward = _fused_forward(signature)
        if wrapped := getattr(own_forward, "__wrapped__", None):  # accelerate unwraps by these.
            vars(forward)["__wrapped__"] = wrapped
        _bind(inner, forward)
    return model


def _language_model(model: object) -> nn.Module:
    library = sys.modules.get("transformers")  # Nobody has such a model without it.
    if library is not None and isinstance(model, nn.Module):
        for module in model.modules():
            if isinstance(module, library.PreTrainedModel):
                found: nn.Module = module
                return found
    raise TypeError(
        f"model must be a PreTrainedModel of transformers, or wrap one, got {type(model).__name__}"
    )


def _unfused(model: nn.Module, state: dict[str, Any]) -> Callable[..., Any]:
    return state["own_forward"] or functools.partial(type(model).forward, model)


def _prove(model: nn.Module, state: dict[str, Any]) -> None:
    state["formula"] = tuple(proven_formula(model, _unfused(model, state)))


def _fused_forward(signature: inspect.Signature) -> Callable[..., Any]:
    place = list(signature.parameters).index("labels") - 1

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        state = getattr(self, _STATE)
        labels = args[place] if len(args) > place else kwargs.get("labels")
        if labels is None or not (self.training or state["in_eval"]):
            return _unfused(self, state)(*args, **kwargs)
        if state["formula"] is None:
            modes.uncompiled(_prove)(self, state)
        call = FusedCall(self, Formula(*state["formula"]), labels, kwargs)
        return call.checked(_unfused(self, state), args, kwargs)

    # Trainer and generate read the signature.
    vars(forward).update({"__signature__": signature, _STATE: True})
    return forward


def _bind(model: nn.Module, forward: Callable[..., Any]) -> None:
    """A hook would not do, as peft calls `forward` itself. A deep copy binds methods anew."""

    def _replicate_for_data_parallel(self: nn.Module) -> nn.Module:
        replica: nn.Module = type(self)._replicate_for_data_parallel(self)
        _bind(replica, forward)
        return replica

    for method in (forward, _replicate_for_data_parallel):
        vars(model)[method.__name__] = types.MethodType(method, model)
