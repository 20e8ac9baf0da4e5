"""One call of a transformers model in which the fused loss takes the place of the logits.

The model's own forward runs, with two of its parts replaced. Its output layer computes the loss,
there because sharded weights exist only within that layer's call, and returns two rows of known
numbers for logits. Its `loss_function` hands that loss on. What has become of the two rows by then
shows whether the model did anything with its logits that the fused formula leaves out.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from torchops._harness import modes, private
from torchops._numerics import divide_or_zero
from torchops.compat._transformers_rows import (
    CHANGED,
    EnteringTheLoss,
    Formula,
    LeavingTheLayer,
    known_row,
    rounding,
    stand_in,
)
from torchops.logits import (
    cross_entropy,
    default_chunk_size,
    has_dtensor,
    linear_cross_entropy,
    plain_parameters,
)

_locks: "weakref.WeakKeyDictionary[nn.Module, Any]" = weakref.WeakKeyDictionary()


class Refusal(ValueError):
    pass


def refusal(model: nn.Module, reason: str) -> Refusal:
    return Refusal(f"cannot fuse the loss of {type(model).__name__}: {reason}")


def output_layer(model: Any) -> nn.Module:
    head = model.get_output_embeddings()
    if not isinstance(head, nn.Module):
        raise refusal(model, "it has no single output layer")
    return head


def call_with_parts(
    model: Any,
    head_forward: Callable[..., Any],
    loss_function: Callable[..., Any],
    call: Callable[[], Any],
) -> Any:
    """`head_forward` is given the layer's own forward first. Other threads see no change."""
    from transformers.loss.loss_utils import ForCausalLMLoss

    head, is_compiled = output_layer(model), modes.is_compiled()
    thread = None if is_compiled else threading.get_ident()
    with contextlib.nullcontext() if is_compiled else _locks.setdefault(head, threading.RLock()):
        if model.loss_function is not ForCausalLMLoss:
            raise refusal(model, "its loss_function is not transformers' ForCausalLMLoss")
        own, is_inherited = head.forward, "forward" not in head.__dict__

        def forward(*args: Any, **kwargs: Any) -> Any:
            if thread is not None and not modes.is_compiled() and thread != threading.get_ident():
                return own(*args, **kwargs)
            if len(args) != 1 or kwargs:
                raise refusal(model, "its output layer takes more than the hidden states")
            result = head_forward(own, plain_parameters(head) if is_inherited else None, args[0])
            return _replicated_like(args[0], result)

        head.__dict__["forward"], model.loss_function = forward, loss_function
        try:
            return call()
        finally:
            model.loss_function = ForCausalLMLoss
            if is_inherited:
                del head.__dict__["forward"]
            else:
                head.__dict__["forward"] = own


def _replicated_like(hidden: Any, result: Tensor) -> Tensor:
    """The hooks of a tensor-parallel layer expect a DTensor."""
    if has_dtensor(result) or not has_dtensor(hidden):
        return result
    replicated: Tensor = type(hidden).from_local(result, hidden.device_mesh)
    return replicated


def whole(tensor: Any) -> Tensor:
    result: Tensor = tensor.full_tensor() if has_dtensor(tensor) else tensor
    return result


class FusedCall:
    def __init__(
        self,
        model: Any,
        formula: Formula,
        labels: Tensor,
        options: Mapping[str, Any],
        chunk_size: int | None = None,
    ) -> None:
        self._model, self._formula, self._chunk_size = model, formula, chunk_size
        options = options if formula.passes_options else {}
        self._ignore_index = options.get("ignore_index", -100)
        self._target = _next_tokens(labels, self._ignore_index, options.get("shift_labels"))
        self._vocab_size = model.config.get_text_config().vocab_size
        self._has_hooks = not private.has_no_hooks(output_layer(model))
        self._total: Tensor | None = None
        self._logits: Tensor | None = None

    def checked(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """The model's output, without logits."""
        output, is_faithful = self.run(forward, args, kwargs)
        private.assert_on_device(is_faithful, CHANGED)
        if isinstance(output, tuple):
            return tuple([None if place == 1 else part for place, part in enumerate(output)])
        return type(output)(**{name: part for name, part in output.items() if name != "logits"})

    def run(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, Tensor]:
        """The output, and whether the loss in it is the model's own."""
        parts = (self._head_forward, self._loss_function)
        output = call_with_parts(self._model, *parts, lambda: forward(*args, **kwargs))
        if self._total is None or self._logits is None:
            raise refusal(self._model, "it did not call its output layer and its loss_function")
        # The row of NaN shows any other term that the model has made from its logits.
        has_other_term = output[0].isnan().any().to(self._total.device) & self._total.isfinite()
        return output, self._is_faithful & ~has_other_term

    def _head_forward(
        self,
        own: Callable[[Tensor], Tensor],
        parameters: tuple[Tensor, Tensor | None] | None,
        hidden: Tensor,
    ) -> Tensor:
        if self._total is not None:
            raise refusal(self._model, "it calls its output layer more than once")
        hidden, target = hidden.flatten(0, -2), self._target.to(hidden.device)
        if target.shape != hidden.shape[:1]:
            raise ValueError(
                f"labels must have one entry for each of the {hidden.shape[0]} tokens that reach "
                f"the output layer, got {target.shape[0]}"
            )
        if parameters is None:
            total = self._total_by_chunks(own, hidden, target)
        else:
            weight, bias = parameters
            self._check_classes(weight.shape[0])
            total = linear_cross_entropy(
                hidden, weight, target, linear_bias=bias, **self._options()
            )
        self._total = whole(total)
        self._known = known_row(self._vocab_size, total.device)
        if not self._has_hooks:
            return stand_in(self._known)
        rows: Tensor = LeavingTheLayer.apply(self._total, self._known, *self._formula[:2])  # type: ignore[no-untyped-call]
        return rows

    def _total_by_chunks(
        self, head: Callable[[Tensor], Tensor], hidden: Tensor, target: Tensor
    ) -> Tensor:
        """For a layer that is more than a product. Backward calls it again on each chunk."""

        def chunk_loss(features: Tensor, labels: Tensor) -> Tensor:
            logits = head(features.unsqueeze(0)).squeeze(0)
            self._check_classes(logits.shape[1])
            labels = labels.to(logits.device)  # Under a device map, the layer moves its input.
            return cross_entropy(logits, labels, dtype=torch.float32, **self._options())

        size = self._chunk_size or default_chunk_size(
            hidden.shape[1], torch.float32, self._vocab_size
        )
        chunks = zip(hidden.split(size), target.split(size), strict=True)
        return torch.stack([checkpoint(chunk_loss, *c, use_reentrant=False) for c in chunks]).sum()

    def _options(self) -> dict[str, Any]:
        formula = {"logit_scale": self._formula.logit_scale, "softcap": self._formula.softcap}
        return {"reduction": "sum", "ignore_index": self._ignore_index, **formula}

    def _check_classes(self, classes: int) -> None:
        if classes != self._vocab_size:
            reason = f"its output layer has {classes} classes, and its config {self._vocab_size}"
            raise refusal(self._model, reason)

    def _loss_function(
        self,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **_: Any,
    ) -> Tensor:
        total = self._total
        if total is None or self._logits is not None:
            raise refusal(self._model, "its loss is not one cross-entropy of its output layer")
        if logits.shape != (1, 2, self._vocab_size) or vocab_size != self._vocab_size:
            raise refusal(self._model, "its loss leaves out some of its logits, or adds others")
        if logits.requires_grad != (self._has_hooks and total.requires_grad):
            raise refusal(
                self._model, "it changes its logits' gradient, or learns a change of them"
            )
        target = _next_tokens(labels, ignore_index, shift_labels).to(total.device)
        if target.shape != self._target.shape or ignore_index != self._ignore_index:
            raise refusal(self._model, "its loss has other labels than it was given")
        self._logits = logits = logits.to(total.device)
        actual, expected = logits[0, 0].detach().float(), self._formula.logits(self._known)
        matches = torch.isclose(actual, expected, rtol=rounding(logits.dtype), atol=0)
        self._is_faithful = matches.all() & (target == self._target.to(total.device)).all()

        if self._has_hooks:
            total = EnteringTheLoss.apply(total, logits, self._known)  # type: ignore[no-untyped-call]
        count = (target != ignore_index).sum() if num_items_in_batch is None else num_items_in_batch
        # A copy of a number from the host would wait for the GPU.
        count = (
            count.to(self._known) if isinstance(count, Tensor) else self._known.new_full((), count)
        )
        return divide_or_zero(total.float(), count)


def _next_tokens(labels: Tensor, ignore_index: int, shift_labels: Tensor | None) -> Tensor:
    if shift_labels is None:
        shift_labels = F.pad(labels, (0, 1), value=ignore_index)[..., 1:]
    return shift_labels.reshape(-1)
