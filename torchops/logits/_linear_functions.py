"""The linear loss's operators and its autograd Function.

The upstream gradient of a sum is one number, so forward computes the gradients while it has the
logits, and backward only scales them. With a loss a row, backward makes the logits again. To a
compiler each direction is one operator, so it cannot keep the chunks.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchops import _library
from torchops._dtypes import compute_dtype
from torchops.logits import _functions, _operators
from torchops.logits._conventions import NONE, LossOptions
from torchops.logits._linear_chunks import Operands, allocate_gradients, losses_and_gradients

_OPERANDS = len(Operands._fields)


def _unpack(
    arguments: Sequence[Any],
) -> tuple[Operands, LossOptions, torch.dtype, int | None, Sequence[bool]]:
    *options, dtype, chunk_size, wanted = arguments[_OPERANDS:]
    return Operands(*arguments[:_OPERANDS]), LossOptions(*options), dtype, chunk_size, wanted


def _run(upstream: Tensor, arguments: Sequence[Any]) -> tuple[Tensor, list[Tensor]]:
    with torch.no_grad(), torch.autocast(upstream.device.type, enabled=False):
        return losses_and_gradients(*_unpack(arguments), upstream.expand(len(arguments[0])))


def _forward(input: Tensor, *others: Any) -> tuple[Tensor, ...]:
    arguments = (input, *others)
    losses, gradients = _run(input.new_ones((), dtype=compute_dtype(input)), arguments)
    return losses if _unpack(arguments)[1].reduction == NONE else losses.sum(), *gradients


def _forward_fake(*arguments: Any) -> tuple[Tensor, ...]:
    operands, options, _, _, wanted = _unpack(arguments)
    shape = operands.input.shape[:1] if options.reduction == NONE else ()
    loss = operands.input.new_empty(shape, dtype=compute_dtype(operands.input))
    return loss, *allocate_gradients(operands, wanted)


_PROBLEM = (
    "Tensor input, Tensor linear_weight, Tensor? linear_bias, Tensor target, Tensor? weight, "
    f"{_operators.OPTIONS_SCHEMA}, ScalarType dtype, int? chunk_size, bool[] wanted"
)
_GRADIENTS = ", ".join(["Tensor"] * _OPERANDS)

# Returns the rows' losses or their sum, then the wanted gradients of that sum.
linear_loss = _library.define(
    f"linear_cross_entropy({_PROBLEM}) -> (Tensor, {_GRADIENTS})",
    reference=_forward,
    fake=_forward_fake,
    native=False,
)
linear_loss_backward = _library.define(
    f"linear_cross_entropy_backward(Tensor upstream, {_PROBLEM}) -> ({_GRADIENTS})",
    reference=lambda upstream, *arguments: tuple(_run(upstream, arguments)[1]),
    fake=lambda upstream, *arguments: _forward_fake(*arguments)[1:],
    native=False,
)


def unchunked_loss(operands: Operands, options: LossOptions, dtype: torch.dtype) -> Tensor:
    """The operator's first result in steps that have every derivative, and all the logits."""
    input, linear_weight, linear_bias, target, weight = operands
    if not target.is_floating_point():
        input = input.where(target.long().unsqueeze(1) != options.ignore_index, 0)
    linear_bias = None if linear_bias is None else linear_bias.to(dtype)
    logits = F.linear(input.to(dtype), linear_weight.to(dtype), linear_bias)
    results = _library.apply(_functions.CrossEntropy, logits, target, weight, *options, True)
    loss: Tensor = results[0]
    return loss


@_library.traceable
class LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(*inputs: Any) -> Any:
        return _library.run_below_autograd(linear_loss, *inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        operands, ctx.options, ctx.dtype, ctx.chunk_size, ctx.computed = _unpack(inputs)
        ctx.mark_non_differentiable(*output[1:])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*operands, *output[1:])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        results: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        if upstream is None:
            return tuple(results)
        saved = ctx.saved_tensors
        operands, gradients = Operands(*saved[:_OPERANDS]), saved[_OPERANDS:]
        wanted = list(ctx.needs_input_grad[:_OPERANDS])
        indices = [index for index, want in enumerate(wanted) if want]
        if _library.backward_is_differentiated():
            gradients = _differentiable_gradients(ctx, operands, indices, upstream)
        elif not all(ctx.computed[index] for index in indices):
            settings = (*ctx.options, ctx.dtype, ctx.chunk_size, wanted)
            gradients = linear_loss_backward(upstream, *operands, *settings)
        else:
            scale = Tensor.mul_ if _library.is_plain_backward(upstream) else Tensor.mul
            gradients = {index: scale(gradients[index], upstream) for index in indices}
        for index in indices:
            results[index] = gradients[index].to(saved[index].dtype)
        return tuple(results)


def _differentiable_gradients(
    ctx: Any, operands: Operands, indices: Sequence[int], upstream: Tensor
) -> dict[int, Tensor]:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(upstream.device.type, enabled=False):
        # Through views, or a tied weight would also get the gradient that passes the input.
        views: list[Any] = [
            None if tensor is None else tensor.view_as(tensor) for tensor in operands
        ]
        loss = unchunked_loss(Operands(*views), ctx.options, ctx.dtype)
    inputs = [views[index] for index in indices]
    gradients = torch.autograd.grad(loss, inputs, upstream, create_graph=create_graph)
    return dict(zip(indices, gradients, strict=True))


_library.register_autograd(linear_loss, LinearCrossEntropy)
