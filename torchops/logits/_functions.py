"""The autograd Functions.

Backward is one fused kernel, unless it is itself differentiated or transformed: then it is the same
formula in differentiable steps.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchops import _library
from torchops.logits import _operators, _reference
from torchops.logits._conventions import LossOptions
from torchops.logits._reference import CrossEntropyTerms


@_library.traceable
class Softmax(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*inputs: Any) -> Any:
        return _library.run_below_autograd(_operators.softmax, *inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        ctx.dim, ctx.log = inputs[1] % output.dim(), inputs[2]
        ctx.input_dtype = inputs[0].dtype
        ctx.save_for_backward(output)
        ctx.save_for_forward(output)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (output,) = ctx.saved_tensors
        if _library.backward_is_differentiated():
            gradient = _reference.softmax_gradient(output, upstream, ctx.dim, ctx.log)
        else:
            gradient = _operators.softmax_backward(output, upstream, ctx.dim, ctx.log)
        return gradient.to(ctx.input_dtype), *_none_for_the_rest(ctx, 1)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        _library.refuse_nested_forward_mode()
        return _reference.softmax_tangent(ctx.saved_tensors[0], tangent, ctx.dim, ctx.log)


@_library.traceable
class CrossEntropy(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*inputs: Any) -> Any:
        return _library.run_below_autograd(_operators.cross_entropy, *inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        loss, statistics, divisor = output
        ctx.options = inputs[3:-1]
        ctx.loss_dtype = loss.dtype
        ctx.mark_non_differentiable(statistics, divisor)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[:3], statistics, divisor)
        ctx.save_for_forward(*inputs[:3], statistics, divisor)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        return _loss_gradients(ctx, upstream, may_overwrite=False)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        _library.refuse_nested_forward_mode()
        input, target, weight = ctx.saved_tensors[:3]
        terms = _differentiable_terms(input, target, weight, ctx.options)
        of_input, of_target, of_weight = (*tangents, None)[:3]
        parts = []
        if of_input is not None:
            parts.append(terms.input_slope() * torch.where(terms.counted, of_input, 0))
        if of_target is not None and not terms.has_labels:
            parts.append(terms.target_slope() * of_target)
        if of_weight is not None:
            parts.append(terms.weight_slope() * of_weight.view(terms.weight.shape))
        return terms.reduce(sum(parts[1:], parts[0])).to(ctx.loss_dtype), None, None


class OverwritingCrossEntropy(CrossEntropy):
    """Writes the gradient over the input, if backward turns out to be a plain one."""

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        return _loss_gradients(ctx, upstream, may_overwrite=True)


def _none_for_the_rest(ctx: Any, answered: int) -> tuple[None, ...]:
    return (None,) * (len(ctx.needs_input_grad) - answered)


def _differentiable_terms(
    input: Tensor, target: Tensor, weight: Tensor | None, options: Sequence[Any]
) -> CrossEntropyTerms:
    def log_softmax(logits: Tensor, dim: int) -> Any:
        return _library.apply(Softmax, logits, dim, True, False)

    return CrossEntropyTerms(input, target, weight, LossOptions(*options), log_softmax)


def _loss_gradients(
    ctx: Any, upstream: Tensor | None, may_overwrite: bool
) -> tuple[Tensor | None, ...]:
    if upstream is None:
        return _none_for_the_rest(ctx, 0)
    input, target, weight, statistics, divisor = ctx.saved_tensors
    for_input, for_target, for_weight = (*ctx.needs_input_grad, False)[:3]
    grad_input = grad_target = grad_weight = None
    if for_weight or _library.backward_is_differentiated():
        terms = _differentiable_terms(input, target, weight, ctx.options)
        if for_input:
            grad_input = terms.pull_back(upstream, terms.input_slope()).to(input.dtype)
        if for_target:
            grad_target = terms.pull_back(upstream, terms.target_slope()).to(target.dtype)
        if for_weight:
            grad_weight = terms.weight_gradient(upstream)
    else:
        arguments = (target, weight, *ctx.options, statistics, divisor, upstream, for_target)
        overwrite = may_overwrite and _library.is_plain_backward(upstream)
        grad_input, grad_target = _operators.loss_gradients(input, arguments, overwrite)
    gradients = (grad_input, grad_target if for_target else None, grad_weight)
    return (*gradients, *_none_for_the_rest(ctx, 3))[: len(ctx.needs_input_grad)]


_library.register_autograd(_operators.softmax, Softmax)
_library.register_autograd(_operators.cross_entropy, CrossEntropy)
