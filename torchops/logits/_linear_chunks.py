"""The output layer and its loss, a chunk of rows at a time.

One buffer holds a chunk's logits. The fused kernels read it for the loss and then write the logits'
gradient over it, which two more products carry to the input and the weight.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torchops._numerics import compute_dtype
from torchops.logits._linear_products import (
    empty_logits,
    features_gradient,
    weight_gradient,
    write_logits,
)
from torchops.logits._loss_operator import (
    BackwardInputs,
    CrossEntropy,
    Problem,
    cross_entropy,
    loss_gradients,
)
from torchops.logits._options import NONE, LossOptions
from torchops.logits._reference import CrossEntropyTerms

# Below these, reading the weight again for each chunk and the calls themselves begin to cost.
_LEAST_CHUNK_ROWS = 128
_LEAST_CHUNK_BYTES = 4 << 20
# For the logits' largest gradient in float16: high enough for probabilities down to 1e-10 to count,
# with room left for a z-loss.
_FLOAT16_PEAK = 256

Rows = slice | Tensor


class Operands(NamedTuple):
    input: Tensor  # (N, H)
    linear_weight: Tensor  # (V, H)
    linear_bias: Tensor | None  # (V,)
    target: Tensor  # (N,) or (N, V)
    weight: Tensor | None  # (V,)


class Wanted(NamedTuple):
    """Which of the operands' gradients."""

    for_input: bool
    for_linear_weight: bool
    for_linear_bias: bool
    for_target: bool
    for_weight: bool


class LinearProblem(NamedTuple):
    operands: Operands
    options: LossOptions
    dtype: torch.dtype  # of the products
    chunk_size: int | None
    wanted: Wanted


class Gradients(NamedTuple):
    """In float32 or float64; those not wanted are empty."""

    of_input: Tensor
    of_linear_weight: Tensor
    of_linear_bias: Tensor
    of_target: Tensor
    of_weight: Tensor


def allocate_gradients(problem: LinearProblem) -> Gradients:
    input, pairs = problem.operands.input, zip(problem.operands, problem.wanted, strict=True)
    shapes = [operand.shape if want and operand is not None else (0,) for operand, want in pairs]
    return Gradients(*[input.new_empty(shape, dtype=compute_dtype(input)) for shape in shapes])


def losses_and_gradients(problem: LinearProblem, upstream: Tensor) -> tuple[Tensor, Gradients]:
    """Each row's loss, and the gradients of their sum times `upstream`, (N,)."""
    operands, options, dtype, chunk_size, wanted = problem
    input, linear_weight, linear_bias, target, weight = operands
    for_input, for_linear_weight, for_bias, for_target, for_weight = wanted
    options = options._replace(reduction=NONE)
    linear_weight = linear_weight.to(dtype)
    linear_bias = None if linear_bias is None else linear_bias.to(dtype)
    chunk_size = min(chunk_size or _default_chunk_size(linear_weight), max(len(input), 1))
    buffer = empty_logits(chunk_size, linear_weight)
    losses = input.new_zeros(len(input), dtype=compute_dtype(input))
    gradients = allocate_gradients(problem)
    grad_input, grad_linear_weight, grad_bias, grad_target, grad_weight = gradients
    for gradient in (grad_input, grad_bias, grad_target, grad_weight):
        gradient.zero_()
    is_written = _zeroes_first(grad_linear_weight)  # Otherwise the first chunk writes it.
    if is_written:
        grad_linear_weight.zero_()
    unit = _float16_unit(operands, options, upstream) if dtype == torch.float16 else None
    upstream = upstream if unit is None else upstream / unit

    for rows, features in _chunks(input, target, options.ignore_index, chunk_size):
        features = features.to(dtype)
        logits = buffer[: len(features)]
        write_logits(logits, features, linear_weight, linear_bias)
        chunk = Problem(logits, target[rows], weight, options)
        losses[rows], statistics, divisor = cross_entropy.compute(CrossEntropy.Inputs(chunk, True))
        if not any(wanted):
            continue

        if for_weight:
            grad_weight += CrossEntropyTerms(*chunk).weight_gradient(upstream[rows])
        backward = BackwardInputs(chunk, statistics, divisor, upstream[rows], for_target)
        of_target = loss_gradients(backward, overwrite=True).of_target
        if for_target:
            grad_target[rows] = of_target
        if for_input:
            grad_input[rows] = features_gradient(logits, linear_weight)
        if for_linear_weight:
            weight_gradient(grad_linear_weight, logits, features, adds=is_written)
            is_written = True
        if for_bias:
            ones = features.new_ones(len(features), 1)
            weight_gradient(grad_bias.unsqueeze(1), logits, ones, adds=True)
    if not is_written:
        grad_linear_weight.zero_()
    return losses, gradients if unit is None else Gradients(*[g.mul_(unit) for g in gradients])


def _default_chunk_size(linear_weight: Tensor) -> int:
    """Rows whose logits take half the memory of the weight's float32 gradient."""
    classes, features = linear_weight.shape
    item = linear_weight.element_size()
    return max(2 * features // item, _LEAST_CHUNK_ROWS, _LEAST_CHUNK_BYTES // (classes * item))


def _float16_unit(operands: Operands, options: LossOptions, upstream: Tensor) -> Tensor:
    """What to divide `upstream` by, so that the logits' gradient suits float16's range."""
    _, linear_weight, _, target, weight = operands
    if target.is_floating_point():
        upstream = upstream * target.sum(1, dtype=upstream.dtype)
    else:
        upstream = upstream.where(target.long() != options.ignore_index, 0)
    unit = _largest(upstream) * abs(options.logit_scale) / _FLOAT16_PEAK
    unit = unit if weight is None else unit * _largest(weight)
    # The product with the weight is in float16 too.
    unit = unit * _largest(linear_weight).clamp(min=1)
    return unit.where(unit > 0, 1)


def _largest(values: Tensor) -> Tensor:
    """The largest magnitude; 1 if there is none, or it is not finite."""
    if values.numel() == 0:
        return values.new_ones(())
    lowest, highest = values.aminmax()
    return torch.maximum(-lowest, highest).nan_to_num(1, 1)


def _zeroes_first(gradient: Tensor) -> bool:
    """On the CPU, `zero_` takes the page faults of fresh memory sooner than a product does."""
    return gradient.is_cpu


def _can_count_without_waiting(target: Tensor) -> bool:
    return target.is_cpu


def _chunks(
    input: Tensor, target: Tensor, ignore_index: int, size: int
) -> Iterator[tuple[Rows, Tensor]]:
    """Each chunk's rows and their features. What an ignored row holds, NaN too, is left out."""
    counted = None if target.is_floating_point() else target.long() != ignore_index
    if counted is not None and _can_count_without_waiting(target):
        indices = counted.nonzero().squeeze(1)
        for start in range(0, len(indices), size):
            yield indices[start : start + size], input[indices[start : start + size]]
        return
    for start in range(0, len(input), size):
        rows = slice(start, start + size)
        yield rows, input[rows] if counted is None else input[rows].where(counted[rows, None], 0)
