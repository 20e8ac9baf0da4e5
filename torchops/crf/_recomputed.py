"""Mean field that keeps only each iteration's Q, and makes its messages again in backward."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchops._harness import modes
from torchops.bilateral import apply_kernel
from torchops.crf._fused import can_fuse, infer_fused
from torchops.crf._reference import iterate
from torchops.crf._term import Term, as_rows
from torchops.direct import Window

_SLOT = object()


def _take_tensors(value: Any, tensors: list[Tensor]) -> Any:
    """Moves those of nested tuples to `tensors`, and leaves a slot for each."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return _SLOT
    if not isinstance(value, tuple):
        return value
    return tuple.__new__(type(value), [_take_tensors(part, tensors) for part in value])


def _put_tensors(value: Any, tensors: Iterator[Tensor]) -> Any:
    if not isinstance(value, tuple):
        return next(tensors) if value is _SLOT else value
    return tuple.__new__(type(value), [_put_tensors(part, tensors) for part in value])


def _packed(probabilities: Tensor) -> Tensor:
    """Two classes in one channel: the smaller Q, which keeps its digits, negated if it is first."""
    first, second = probabilities.split(1, 1)
    return torch.where(first < second, -first, second)


def _unpacked(packed: Tensor) -> Tensor:
    smaller, is_first = packed.abs(), packed.signbit()
    return torch.where(torch.cat([is_first, ~is_first], 1), smaller, 1 - smaller)


def _add(totals: dict[Tensor, Any], leaf: Tensor, gradient: Tensor) -> None:
    gradient = gradient.sum_to_size(leaf.shape)
    totals[leaf] = gradient if totals[leaf] is None else totals[leaf] + gradient


def _pull_back(
    term: Term, probabilities: Tensor, of_scores: Tensor, totals: dict[Tensor, Any]
) -> Tensor:
    """The gradient of sending * Q through one term. Those of the term's own tensors join `totals`.

    Autograd over `Term.messages` would make half as many passes again over the classes.
    """
    of_received = term._replace(compatibility=term.compatibility.t()).mixed(of_scores)
    learned = [tensor for tensor in term.differentiable() if tensor in totals]
    if not learned:
        adjoint = term.kernel if isinstance(term.kernel, Window) else term.kernel.adjoint()
        return apply_kernel(adjoint, of_received * term.receiving)

    in_kernel = [tensor for tensor in term.of_kernel() if tensor in totals]
    sent = (probabilities * term.sending).requires_grad_()
    with torch.enable_grad():
        filtered = apply_kernel(term.kernel, sent)
    if term.receiving in totals:
        _add(totals, term.receiving, (of_received * filtered).sum(1, keepdim=True))
    of_sent, *of_kernel = torch.autograd.grad(
        filtered, [sent, *in_kernel], of_received.mul_(term.receiving), allow_unused=True
    )
    for leaf, gradient in zip(in_kernel, of_kernel, strict=True):
        if gradient is not None:
            _add(totals, leaf, gradient)
    if term.compatibility in totals:
        of_messages, received = as_rows(of_scores), as_rows(filtered.detach().mul_(term.receiving))
        is_matrix = term.compatibility.dim() == 2
        with torch.autocast(received.device.type, enabled=False):
            _add(
                totals,
                term.compatibility,
                torch.bmm(of_messages, received.mT)
                if is_matrix
                else (of_messages * received).sum(2),
            )
    if term.sending in totals:
        _add(totals, term.sending, (of_sent * probabilities).sum(1, keepdim=True))
    return of_sent


def _step_by_step(
    skeleton: Any,
    tensors: Sequence[Tensor],
    wanted: Sequence[bool],
    history: Sequence[Tensor],
    upstream: Tensor,
) -> list[Any]:
    leaves = [
        tensor.detach().requires_grad_(wants) for tensor, wants in zip(tensors, wanted, strict=True)
    ]
    logits, initial, terms = _put_tensors(skeleton, iter(leaves))
    totals: dict[Tensor, Any] = {leaf: None for leaf in leaves if leaf.requires_grad}
    of_scores, of_logits = upstream, upstream.clone()
    for iteration in reversed(range(len(history))):
        kept = history[iteration]
        probabilities = kept if kept.shape == logits.shape else _unpacked(kept)
        of_probabilities = _pull_back(terms[0], probabilities, of_scores, totals).mul_(
            terms[0].sending
        )
        for term in terms[1:]:
            of_probabilities.addcmul_(
                _pull_back(term, probabilities, of_scores, totals), term.sending
            )
        if iteration == 0 and initial is not None:
            totals[initial] = of_probabilities
            break
        of_scores = of_probabilities.mul_(probabilities)
        of_scores.addcmul_(probabilities, of_scores.sum(1, keepdim=True), value=-1)
        of_logits += of_scores
    totals[logits] = of_logits
    return [totals[leaf] if leaf.requires_grad else None for leaf in leaves]


def _all_again(
    skeleton: Any,
    tensors: Sequence[Tensor],
    wanted: Sequence[bool],
    iterations: int,
    upstream: Tensor,
) -> list[Any]:
    """For a backward pass that is itself differentiated."""
    with torch.enable_grad():
        # Some are made from others, and aliases keep those paths out of their gradients.
        aliases = [tensor.view_as(tensor) for tensor in tensors]
        logits, initial, terms = _put_tensors(skeleton, iter(aliases))
        scores = iterate(logits, terms, iterations, initial)
    learned = [alias for alias, wants in zip(aliases, wanted, strict=True) if wants]
    gradients = iter(
        torch.autograd.grad(
            scores, learned, upstream, create_graph=modes.records_gradients(), allow_unused=True
        )
    )
    return [next(gradients) if wants else None for wants in wanted]


class RecomputedMeanField(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, skeleton: Any, iterations: int, *tensors: Tensor) -> Tensor:
        logits, initial, terms = _put_tensors(skeleton, map(Tensor.detach, tensors))
        history: list[Tensor] = []
        if can_fuse(logits, terms):
            scores, kept = infer_fused(logits, terms, iterations, "scores", initial, True)
            history += kept.unbind()
        else:
            scores = iterate(logits, terms, iterations, initial, history)
        if logits.shape[1] == 2 and initial is None:
            history = list(map(_packed, history))
        ctx.skeleton, ctx.iterations = skeleton, iterations
        ctx.save_for_backward(*tensors, *history)
        return scores

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        saved, wanted = ctx.saved_tensors, ctx.needs_input_grad[2:]
        tensors, history = saved[: len(wanted)], saved[len(wanted) :]
        if modes.may_differentiate():
            return None, None, *_all_again(ctx.skeleton, tensors, wanted, ctx.iterations, upstream)
        with torch.inference_mode(False), torch.no_grad():  # It records each filter.
            return None, None, *_step_by_step(ctx.skeleton, tensors, wanted, history, upstream)


def iterate_recomputing(
    logits: Tensor, terms: Sequence[Term], iterations: int, initial: Tensor | None
) -> Tensor:
    """`iterate`, for at least one term and one iteration, outside transforms and graphs."""
    tensors: list[Tensor] = []
    # The copy is the one that is kept, so that the caller's logits may change before backward.
    skeleton = _take_tensors((logits.clone(), initial, tuple(terms)), tensors)
    apply: Callable[..., Tensor] = RecomputedMeanField.apply
    return apply(skeleton, iterations, *tensors)
