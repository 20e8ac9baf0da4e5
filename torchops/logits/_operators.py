"""The operators: their schemas, plain-torch kernels, shapes and vmap rules."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchops import _library
from torchops._dtypes import compute_dtype
from torchops.logits import _reference
from torchops.logits._conventions import (
    MEAN,
    NONE,
    LossOptions,
    bad_label,
    class_axis,
    divide_or_zero,
    label_weights,
    result_dtype,
)
from torchops.logits._reference import CrossEntropyTerms


def _softmax_fake(input: Tensor, dim: int, log: bool, widen: bool) -> Tensor:
    return torch.empty_like(input, dtype=result_dtype(input, widen))


def _softmax_vmap(
    info: Any, in_dims: Any, input: Tensor, dim: int, log: bool, widen: bool
) -> tuple[Tensor, int]:
    return softmax(input.movedim(in_dims[0], 0), dim + 1, log, widen), 0


def _softmax_backward_reference(output: Tensor, upstream: Tensor, dim: int, log: bool) -> Tensor:
    return torch.empty_like(output).copy_(_reference.softmax_gradient(output, upstream, dim, log))


softmax = _library.define(
    "softmax(Tensor input, int dim, bool log, bool widen) -> Tensor",
    reference=_reference.softmax,
    fake=_softmax_fake,
    vmap=_softmax_vmap,
)
softmax_backward = _library.define(
    "softmax_backward(Tensor output, Tensor upstream, int dim, bool log) -> Tensor",
    reference=_softmax_backward_reference,
    fake=lambda output, upstream, dim, log: torch.empty_like(output),
)


def _loss_fake(
    input: Tensor, target: Tensor, weight: Tensor | None, *arguments: Any
) -> tuple[Tensor, Tensor, Tensor]:
    options, widen = LossOptions(*arguments[:-1]), arguments[-1]
    rows = input.select(class_axis(input), 0)
    shape = rows.shape if options.reduction == NONE else ()
    is_dense = target.is_floating_point() or options.label_smoothing != 0
    return (
        input.new_empty(shape, dtype=result_dtype(input, widen)),
        input.new_empty((3 if is_dense else 2, rows.numel()), dtype=compute_dtype(input)),
        input.new_empty((), dtype=compute_dtype(input)),
    )


def _loss_reference(
    input: Tensor, target: Tensor, weight: Tensor | None, *arguments: Any
) -> tuple[Tensor, Tensor, Tensor]:
    options = LossOptions(*arguments[:-1])
    if not target.is_floating_point():
        labels, classes = target.long(), input.shape[class_axis(input)]
        bad = labels[(labels != options.ignore_index) & ((labels < 0) | (labels >= classes))]
        if bad.numel():
            raise bad_label(int(bad[0]), classes, options.ignore_index)
    loss, statistics, divisor = _loss_fake(input, target, weight, *arguments)
    terms = CrossEntropyTerms(input, target, weight, options)
    statistics.copy_(terms.statistics()[: len(statistics)])
    return loss.copy_(terms.loss()), statistics, divisor.copy_(terms.divisor)


def _loss_vmap(
    info: Any, in_dims: Any, input: Tensor, target: Tensor, weight: Tensor | None, *arguments: Any
) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
    batch = info.batch_size
    input, target = (
        tensor.expand(batch, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
        for tensor, dim in zip((input, target), in_dims, strict=False)
    )
    if weight is not None and in_dims[2] is not None:
        items = zip(input, target, weight.unbind(in_dims[2]), strict=True)
        results = [cross_entropy(*item, *arguments) for item in items]
        return tuple(torch.stack(parts) for parts in zip(*results, strict=True)), (0, 0, 0)

    # The batch joins the rows, and each item is reduced afterwards.
    options, widen = LossOptions(*arguments[:-1]), arguments[-1]
    row_shape = input.select(min(2, input.dim() - 1), 0).shape
    if input.dim() > 2:
        input, target = input.flatten(0, 1), target.flatten(0, 1)
    per_row = options._replace(reduction=NONE)
    loss, statistics, divisor = cross_entropy(input, target, weight, *per_row, True)
    per_item = (batch, row_shape[1:].numel())
    loss = loss.view(row_shape) if options.reduction == NONE else loss.view(per_item).sum(1)
    divisor = divisor.expand(batch)
    if options.reduction == MEAN:
        divisor = _divisors(target, weight, options.ignore_index, per_item).to(loss)
        loss = divide_or_zero(loss, divisor)
    loss = loss.to(result_dtype(input, widen))
    return (loss, statistics.unflatten(1, per_item), divisor), (0, 1, 0)


def _divisors(
    target: Tensor, weight: Tensor | None, ignore_index: int, per_item: tuple[int, int]
) -> Tensor:
    if target.is_floating_point():
        return torch.full(per_item[:1], per_item[1], device=target.device)
    return label_weights(target, weight, ignore_index).reshape(per_item).sum(1)


def _gradients_fake(
    input: Tensor, target: Tensor, weight: Tensor | None, *arguments: Any
) -> tuple[Tensor, Tensor]:
    for_target = arguments[-1]
    grad_target = torch.empty_like(input, dtype=target.dtype) if for_target else input.new_empty(0)
    return torch.empty_like(input), grad_target


def _gradients_reference(
    input: Tensor, target: Tensor, weight: Tensor | None, *arguments: Any
) -> tuple[Tensor, Tensor]:
    *options, statistics, _divisor, upstream, for_target = arguments
    terms = CrossEntropyTerms(input, target, weight, LossOptions(*options))
    pull = terms.use_statistics(statistics)
    grad_input, grad_target = _gradients_fake(input, target, weight, *arguments)
    if for_target:
        grad_target.copy_(terms.pull_back(upstream, terms.target_slope()))
    return grad_input.copy_(terms.pull_back(upstream, terms.input_slope(pull))), grad_target


def _overwrite_fake(input: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    return input.new_empty(0), _gradients_fake(input, *arguments)[1]


def _overwrite_reference(input: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    grad_input, grad_target = _gradients_reference(input, *arguments)
    return input.copy_(grad_input).new_empty(0), grad_target


OPTIONS_SCHEMA = (
    "int ignore_index, int reduction, float label_smoothing, float z_loss, float softcap, "
    "float logit_scale"
)
_PROBLEM = f"Tensor target, Tensor? weight, {OPTIONS_SCHEMA}"
_BACKWARD = f"{_PROBLEM}, Tensor statistics, Tensor divisor, Tensor upstream, bool for_target"

# Returns the loss, then what backward needs: statistics of each row, and the divisor of a mean.
cross_entropy = _library.define(
    f"cross_entropy(Tensor input, {_PROBLEM}, bool widen) -> (Tensor, Tensor, Tensor)",
    reference=_loss_reference,
    fake=_loss_fake,
    vmap=_loss_vmap,
)
# Returns the gradients of the input and of the target; the latter is empty unless `for_target`.
cross_entropy_backward = _library.define(
    f"cross_entropy_backward(Tensor input, {_BACKWARD}) -> (Tensor, Tensor)",
    reference=_gradients_reference,
    fake=_gradients_fake,
)
# The same, but the input's gradient replaces the input, and the first result is empty.
cross_entropy_backward_ = _library.define(
    f"cross_entropy_backward_(Tensor(a!) input, {_BACKWARD}) -> (Tensor, Tensor)",
    reference=_overwrite_reference,
    fake=_overwrite_fake,
)


def loss_gradients(
    input: Tensor, arguments: Sequence[Any], overwrite: bool
) -> tuple[Tensor, Tensor]:
    """Either backward operator. Autograd then raises if anything needs an overwritten input."""
    if not overwrite:
        grad_input, grad_target = cross_entropy_backward(input, *arguments)
        return grad_input, grad_target
    grad_input = input.detach()
    torch.autograd.graph.increment_version(grad_input)
    return grad_input, cross_entropy_backward_(grad_input, *arguments)[1]
