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
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from torchops._harness import modes, private
from torchops._numerics import divide_or_zero
from torchops.logits import (
    cross_entropy,
    default_chunk_size,
    linear_cross_entropy,
    plain_parameters,
)

_CHANGED = (
    "torchops.compat.transformers: since it was patched, this model has changed what it does with "
    "its logits or labels, so the fused loss is no longer its own. Call patch(model) again"
)
_locks: "weakref.WeakKeyDictionary[nn.Module, Any]" = weakref.WeakKeyDictionary()


class Formula(NamedTuple):
    """What a model does between its output layer and its loss."""

    logit_scale: float
    softcap: float | None
    passes_options: bool  # such as `shift_labels`, from its forward to its `loss_function`

    def logits(self, output: Tensor) -> Tensor:
        scaled = output * self.logit_scale
        return torch.tanh(scaled / self.softcap) * self.softcap if self.softcap else scaled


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
            return head_forward(own, plain_parameters(head) if is_inherited else None, args[0])

        head.__dict__["forward"], model.loss_function = forward, loss_function
        try:
            return call()
        finally:
            model.loss_function = ForCausalLMLoss
            if is_inherited:
                del head.__dict__["forward"]
            else:
                head.__dict__["forward"] = own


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
        private.assert_on_device(is_faithful, _CHANGED)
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
            self._total = self._total_by_chunks(own, hidden, target)
        else:
            weight, bias = parameters
            self._check_classes(weight.shape[0])
            self._total = linear_cross_entropy(
                hidden, weight, target, linear_bias=bias, **self._options()
            )
        rows = _known_rows(self._vocab_size, self._total.device)
        # FSDP starts a layer's backward from a hook on its output, so that must lead to the loss.
        return _depending_on(rows, self._total) if self._has_hooks else rows

    def _total_by_chunks(
        self, head: Callable[[Tensor], Tensor], hidden: Tensor, target: Tensor
    ) -> Tensor:
        """For a layer that is more than a product. Backward calls it again on each chunk."""

        def chunk_loss(features: Tensor, labels: Tensor) -> Tensor:
            logits = head(features.unsqueeze(0)).squeeze(0)
            self._check_classes(logits.shape[1])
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
        if logits.requires_grad and not self._has_hooks:
            raise refusal(self._model, "it learns a change of its logits after its output layer")
        target = _next_tokens(labels, ignore_index, shift_labels).to(total.device)
        if target.shape != self._target.shape or ignore_index != self._ignore_index:
            raise refusal(self._model, "its loss has other labels than it was given")
        self._logits = logits = logits.to(total.device)
        expected = self._formula.logits(_known_rows(self._vocab_size, total.device)[0, 0])
        matches = torch.isclose(logits[0, 0].detach().float(), expected, rtol=1e-5, atol=0)
        self._is_faithful = matches.all() & (target == self._target.to(total.device)).all()

        loss = total.float()
        loss = _depending_on(loss, logits[0, 0, 0].float()) if self._has_hooks else loss
        if num_items_in_batch is None:
            return divide_or_zero(loss, (target != ignore_index).sum().float())
        if isinstance(num_items_in_batch, Tensor):
            num_items_in_batch = num_items_in_batch.to(loss.device)
        return loss / num_items_in_batch


def _next_tokens(labels: Tensor, ignore_index: int, shift_labels: Tensor | None) -> Tensor:
    if shift_labels is None:
        shift_labels = F.pad(labels, (0, 1), value=ignore_index)[..., 1:]
    return shift_labels.reshape(-1)


def _known_rows(classes: int, device: torch.device) -> Tensor:
    """Numbers of both signs from 1/16 to 4096, which show a cap, a bias or a mask; and NaN."""
    index = torch.arange(classes, device=device)
    numbers = torch.exp2((index % 17 - 4).float()) * (1 - index % 2 * 2)
    return torch.stack([numbers, torch.full_like(numbers, torch.nan)]).unsqueeze(0)


def _depending_on(value: Tensor, other: Tensor) -> Tensor:
    """`value`, whose backward gives `other` a gradient of 0."""
    return value.where(torch.ones((), dtype=torch.bool, device=value.device), other.to(value.dtype))
