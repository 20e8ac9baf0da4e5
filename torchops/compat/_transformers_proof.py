"""Finds a transformers model's formula, and checks the fused loss against its own."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from torchops._harness import private
from torchops._numerics import widest_dtype
from torchops.compat._transformers_call import (
    FusedCall,
    Refusal,
    call_with_parts,
    output_layer,
    refusal,
    whole,
)
from torchops.compat._transformers_rows import Formula, known_row, rounding

# No cap bends the first, and every cap flattens the second.
_TINY, _HUGE = 2.0**-20, 2.0**60


def proven_formula(model: Any, forward: Callable[..., Any]) -> Formula:
    """`forward` is the model's own. Neither the model nor any random state is changed."""
    try:
        with _in_eval_mode(model):
            return _Trials(model, forward).prove()
    except (Refusal, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise refusal(model, f"a trial on a few token ids and labels failed ({error})") from error
    finally:
        # Autocast would hand the weights that it cast without gradients to the next call.
        torch.clear_autocast_cache()


@contextlib.contextmanager
def _in_eval_mode(model: nn.Module) -> Iterator[None]:
    before = {m: (dict(vars(m)), list(m.named_children())) for m in model.modules()}
    for module in before:
        module.training = False
    try:
        yield
    finally:
        # BigBird, for one, replaces its layers for good when it meets a short input.
        is_rebuilt = list(model.modules()) != list(before)
        for module, (attributes, children) in before.items():
            module.training = attributes["training"]
            if is_rebuilt:
                vars(module).update(attributes)
                for name, child in children:
                    module.add_module(name, child)


class _Trials:
    def __init__(self, model: Any, forward: Callable[..., Any]) -> None:
        self._model, self._own_forward = model, forward
        classes = model.config.get_text_config().vocab_size
        devices = [tensor.device for tensor in model.parameters() if not tensor.is_meta]
        self._device = devices[0] if devices else torch.device("cpu")
        # From the middle of the vocabulary, where there are no special tokens.
        tokens = (torch.arange(10, device=self._device).view(2, 5) * 3 + classes // 2) % classes
        labels = tokens.flip(0)
        labels[0, 2] = -100
        self._inputs = {"input_ids": tokens, "labels": labels}

    def prove(self) -> Formula:
        own_loss, layer_output, own_logits = self._unfused()
        formula = self._measured_formula(layer_output)
        # As far as the model's own rounding can move a logit.
        error = 2 * max(rounding(layer_output.dtype), rounding(own_logits.dtype))
        tolerance = error * (1 + own_logits.float().nan_to_num(0, 0, 0).abs().max())
        other_formula = "it does more to its logits than scale and cap them"
        if not ((formula.logits(layer_output.float()) - own_logits).abs() <= tolerance).all():
            raise refusal(self._model, other_formula)

        # In small chunks, which shows an output layer that mixes tokens.
        call = FusedCall(self._model, formula, self._inputs["labels"], {}, chunk_size=3)
        output, is_faithful = call.run(self._forward, (), {})
        if output[0].isnan().any():
            raise refusal(self._model, "its loss has another term that reads its logits")
        if not is_faithful:
            raise refusal(self._model, f"{other_formula}, or it changes its labels")
        if not (output[0].to(own_loss.device) - own_loss).abs().max() <= tolerance:
            reason = f"on a few tokens the fused loss is {output[0]}, and its own {own_loss}"
            raise refusal(self._model, reason)
        if private.has_no_hooks(output_layer(self._model)):  # If it has, each backward checks.
            self._check_gradient(formula, layer_output)
        return formula

    def _forward(self, **options: Any) -> Any:
        devices = [] if self._device.type == "cpu" else [self._device]
        with torch.random.fork_rng(devices, device_type=self._device.type), torch.no_grad():
            return self._own_forward(**self._inputs, **options)

    def _unfused(self) -> tuple[Tensor, Tensor, Tensor]:
        """The model's loss, what its output layer gives, and the logits in that loss."""
        own_loss_function, outputs, logits_seen = self._model.loss_function, [], []

        def head_forward(own: Callable[[Tensor], Tensor], _: object, hidden: Tensor) -> Tensor:
            outputs.append(own(hidden))
            return outputs[-1].clone()  # Some models change it in place.

        def loss_function(logits: Tensor, *args: Any, **kwargs: Any) -> Any:
            logits_seen.append(logits)
            return own_loss_function(logits, *args, **kwargs)

        loss = call_with_parts(self._model, head_forward, loss_function, self._forward)[0]
        if len(outputs) != 1 or len(logits_seen) != 1:
            reason = "its loss is not one call of its output layer and one of its loss_function"
            raise refusal(self._model, reason)
        if outputs[0].shape != logits_seen[0].shape:
            raise refusal(self._model, "its loss leaves out some of its logits, or adds others")
        return loss, whole(outputs[0]).to(loss.device), logits_seen[0].to(loss.device)

    def _given_to_the_loss(self, layer_output: Tensor) -> tuple[Tensor, dict[str, Any]]:
        """The logits and the options, if that is what the output layer gives."""
        seen = []

        def head_forward(*_: object) -> Tensor:
            torch.set_grad_enabled(True)  # For the rest of the call, to show what else is learned.
            return layer_output.clone()

        def loss_function(logits: Tensor, *_: Any, **options: Any) -> Tensor:
            seen.append((logits, options))
            return torch.zeros((), device=logits.device)

        options = {"shift_labels": self._inputs["labels"]}
        call_with_parts(self._model, head_forward, loss_function, lambda: self._forward(**options))
        if seen[0][0].requires_grad:
            raise refusal(self._model, "it learns a change of its logits after its output layer")
        return seen[0]

    def _measured_formula(self, like: Tensor) -> Formula:
        """From what becomes of tiny logits, and of a huge one."""
        known = torch.empty_like(like, dtype=widest_dtype(like))
        # Many, so that a half type's rounding averages out.
        known[:] = _TINY * (1 + torch.arange(like.shape[-1], device=like.device) % 128 / 128)
        known[0, 1] = _HUGE
        logits, options = self._given_to_the_loss(known)
        scale, ceiling = (
            (logits[0, 0].to(known) / known[0, 0]).mean().item(),
            logits[0, 1, 0].item(),
        )
        scale = 1.0 if abs(scale - 1) < torch.finfo(logits.dtype).eps / 4 else scale
        is_capped = abs(ceiling) < abs(scale) * _HUGE / 2
        return Formula(scale, abs(ceiling) if is_capped else None, "shift_labels" in options)

    def _check_gradient(self, formula: Formula, like: Tensor) -> None:
        """In forward mode, as a backward pass would set off FSDP's."""
        known = known_row(like.shape[-1], like.device).expand(like.shape).contiguous()
        with forward_ad.dual_level():
            logits, _ = self._given_to_the_loss(forward_ad.make_dual(known, torch.ones_like(known)))
            slope = forward_ad.unpack_dual(logits).tangent
        if slope is None or not formula.is_slope(slope.to(known), known, logits.dtype):
            raise refusal(self._model, "it changes the gradient of its logits")
