"""linear_kl_div and its operator."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchops._checks import (
    LARGEST_FACTOR,
    check_choice,
    check_device,
    check_number,
    check_tensor,
)
from torchops._harness.subclasses import call_on_subclasses, has_subclass
from torchops._numerics import compute_dtype, divide_or_zero
from torchops.logits._chunk_operators import diverge_chunk, plain_divergence
from torchops.logits._linear_checks import checked_chunk_size, checked_layer, in_rows, in_shape
from torchops.logits._linear_chunks import ChunkedLayer, Chunks, Layer, Wanted, all_logits, largest
from torchops.logits._linear_operator import LinearOperator, LossAndGradients, wanted_in_forward
from torchops.logits._mesh import Spread, has_dtensor
from torchops.logits._options import MEAN, NONE, REDUCTIONS

_TEACHER_NAMES = ("teacher_input", "teacher_weight", "teacher_bias")


def linear_kl_div(
    input: Tensor,
    linear_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    *,
    linear_bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    temperature: float = 1.0,
    mask: Tensor | None = None,
    reduction: str = "mean",
    chunk_size: int | None = None,
) -> Tensor:
    """The distillation loss KL(teacher || student) of two output layers, a chunk of tokens at a
    time, so that neither's full logits exist.

    As in `linear_cross_entropy`, ``"mean"`` and ``"sum"`` compute the gradients in forward.

    Args:
        input: the student's features ``(..., H)``; float32, float64, float16 or bfloat16.
        linear_weight: ``(V, H)``, of the input's dtype unless autocast is on.
        teacher_input: ``(..., H_teacher)``. The teacher gets no gradient, and may have another
            width and dtype.
        teacher_weight: ``(V, H_teacher)``.
        linear_bias: ``(V,)``.
        teacher_bias: ``(V,)``.
        temperature: divides both logits. The loss is not multiplied by its square.
        mask: bool ``(...)``. Tokens where it is False count for nothing, whatever they hold.
        reduction: ``"none"``, ``"sum"``, or ``"mean"`` over the tokens that count, which over
            nothing is 0.
        chunk_size: tokens at a time, as in `linear_cross_entropy`.

    Returns:
        One number, or ``(...)`` for ``"none"``. It is float32, or float64 for a float64 input.

    Raises:
        TypeError: an argument has the wrong type or dtype.
        ValueError: a shape, a device or an option's value is wrong.

    Examples:
        >>> hidden, student = torch.ones(4, 1), torch.zeros(3, 1)
        >>> teacher = torch.tensor([[1.0], [2.0], [3.0]])
        >>> torchops.linear_kl_div(hidden, student, hidden, teacher)
        tensor(0.2662)
    """
    if has_subclass(
        input, linear_weight, teacher_input, teacher_weight, linear_bias, teacher_bias, mask
    ):
        return call_on_subclasses(linear_kl_div, locals())
    check_choice("reduction", reduction, REDUCTIONS)
    code = REDUCTIONS.index(reduction)
    if not 1 / LARGEST_FACTOR <= check_number("temperature", temperature) <= LARGEST_FACTOR:
        raise ValueError(f"temperature must be positive, from 1e-30 to 1e30, got {temperature}")
    settings = (float(temperature), code != NONE, checked_chunk_size(chunk_size))
    student = checked_layer(input, linear_weight, linear_bias)
    teacher = checked_layer(teacher_input, teacher_weight, teacher_bias, _TEACHER_NAMES)
    _check_pair(student, teacher, mask)
    teacher = _detached(teacher)

    tensors, spread = (*student[:3], *teacher[:3], mask), None
    if has_dtensor(*tensors):
        spread = Spread(tensors, rows=(input, input.dim() - 1), classes=None)
        student, teacher = spread.local_layer(student), spread.local_layer(teacher)
        mask = spread.local(mask, has_rows=True)
    row_shape, student = student.input.shape[:-1], in_rows(student)
    mask = None if mask is None else mask.reshape(-1)
    wanted = wanted_in_forward(code != NONE, *student[:3])
    loss = _operator(student, in_rows(teacher), mask, *settings, wanted)
    loss = in_shape(loss, row_shape) if code == NONE else loss
    divisor = None
    if code == MEAN:
        divisor = loss.new_full((), student.input.shape[0]) if mask is None else mask.sum()
    if spread is not None:
        return spread.reduced(loss, code, divisor)
    return loss if divisor is None else divide_or_zero(loss, divisor.to(loss.dtype))


def _check_pair(student: Layer, teacher: Layer, mask: Tensor | None) -> None:
    input, rows = student.input, tuple(student.input.shape[:-1])
    check_device("teacher_input", teacher.input, "input", input.device)
    if teacher.input.shape[:-1] != rows:
        raise ValueError(
            f"teacher_input must have a row for each of input's, {rows}, got "
            f"{tuple(teacher.input.shape[:-1])}"
        )
    classes, taught = student.linear_weight.shape[0], teacher.linear_weight.shape[0]
    if taught != classes:
        raise ValueError(
            f"teacher_weight must have linear_weight's {classes} classes, got {taught}"
        )
    if mask is not None:
        check_tensor("mask", mask, (torch.bool,))
        check_device("mask", mask, "input", input.device)
        if mask.shape != rows:
            raise ValueError(f"mask must have shape {rows}, got {tuple(mask.shape)}")


def _detached(layer: Layer) -> Layer:
    input, weight, bias, dtype = layer
    return Layer(input.detach(), weight.detach(), None if bias is None else bias.detach(), dtype)


class DivergenceProblem(NamedTuple):
    layer: Layer
    teacher: Layer
    mask: Tensor | None  # (N,)
    temperature: float
    sums: bool
    chunk_size: int | None
    wanted: Wanted


class LinearKLDiv(LinearOperator):
    name = "linear_kl_div"
    Inputs = DivergenceProblem

    def composite(self, problem: DivergenceProblem) -> Tensor:
        logits, teacher = (all_logits(layer, problem.mask) for layer in problem[:2])
        return _reduced(plain_divergence(logits, teacher.detach(), problem.temperature), problem)

    def shapes(self, problem: DivergenceProblem) -> LossAndGradients:
        input = problem.layer.input
        loss = input.new_empty(() if problem.sums else input.shape[:1], dtype=compute_dtype(input))
        return LossAndGradients(loss, self.allocate_gradients(problem))

    def run(self, problem: DivergenceProblem, upstream: Tensor) -> LossAndGradients:
        layer, teacher, mask, temperature, _, chunk_size, wanted = problem
        chunks = Chunks(layer, chunk_size, mask)
        head = ChunkedLayer(layer, chunks, wanted)
        teacher_head = ChunkedLayer(teacher, chunks, Wanted())
        losses = layer.input.new_zeros(len(layer.input), dtype=compute_dtype(layer.input))
        upstream = upstream.expand_as(losses) if mask is None else upstream.where(mask, 0)
        if head.has_narrow_range:
            upstream = head.fit_range(upstream, largest(upstream) / temperature)

        for rows in chunks:
            taught = teacher_head.logits(rows)
            taught = taught if teacher.dtype == layer.dtype else taught.to(losses.dtype)
            of_rows = upstream[rows] if any(wanted) else None
            losses[rows] = diverge_chunk(head.logits(rows), taught, temperature, of_rows)
            head.pull_back(rows)
        return LossAndGradients(_reduced(losses, problem), head.finish())


def _reduced(losses: Tensor, problem: DivergenceProblem) -> Tensor:
    losses = losses if problem.mask is None else losses.where(problem.mask, 0)
    return losses.sum() if problem.sums else losses


_operator = LinearKLDiv()
