"""linear_token_scores and its operator."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchops._harness.subclasses import call_on_subclasses, has_subclass
from torchops._numerics import compute_dtype
from torchops.logits._chunk_operators import ScoreOptions, plain_scores, score_chunk
from torchops.logits._linear_checks import checked_chunk_size, checked_layer, in_rows, in_shape
from torchops.logits._linear_chunks import (
    ChunkedLayer,
    Chunks,
    Gradients,
    Layer,
    Wanted,
    all_logits,
    largest,
)
from torchops.logits._linear_operator import LinearOperator
from torchops.logits._loss_checks import check_class_indices
from torchops.logits._mesh import Spread, has_dtensor
from torchops.logits._options import checked_options


class TokenScores(NamedTuple):
    log_prob: Tensor
    entropy: Tensor
    logsumexp: Tensor
    argmax: Tensor


def linear_token_scores(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    ignore_index: int = -100,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    chunk_size: int | None = None,
) -> TokenScores:
    """Scores each token by ``F.linear(input, linear_weight, linear_bias)``, in one pass and without
    the full logits, as preference tuning, reinforcement learning and accuracy need.

    The arguments and errors are those of `linear_cross_entropy`, but ``target`` holds only
    class indices. For a sampling temperature, pass its reciprocal as ``logit_scale``.

    Returns:
        A named tuple of tensors of ``target``'s shape: ``log_prob``, the log-probability of the
        target, or 0 where that is ``ignore_index``; the ``entropy`` of the softmax; the logits'
        ``logsumexp``; and their ``argmax``. The last three cover ignored tokens too. The first
        three are differentiable, and are float32, or float64 for a float64 input.

    Examples:
        >>> hidden, embedding = torch.ones(2, 1), torch.tensor([[1.0], [2.0], [3.0]])
        >>> scores = torchops.linear_token_scores(hidden, embedding, torch.tensor([2, -100]))
        >>> scores.log_prob, scores.entropy, scores.argmax
        (tensor([-0.4076,  0.0000]), tensor([0.8324, 0.8324]), tensor([2, 2]))
    """
    if has_subclass(input, linear_weight, target, linear_bias):
        return TokenScores(*call_on_subclasses(_as_tuple, locals()))
    checked = checked_options(ignore_index, "none", 0.0, 0.0, softcap, logit_scale)
    options = ScoreOptions(checked.ignore_index, checked.softcap, checked.logit_scale)
    chunk_size = checked_chunk_size(chunk_size)
    layer = checked_layer(input, linear_weight, linear_bias)
    check_class_indices(target, input)
    tensors = (input, linear_weight, linear_bias, target)
    if not has_dtensor(*tensors):
        return _scores(layer, target, options, chunk_size)
    spread = Spread(tensors, rows=(input, input.dim() - 1), classes=None)
    target = spread.local_target(target, 0, len(linear_weight), options.ignore_index)
    scores = _scores(spread.local_layer(layer), target, options, chunk_size)
    return TokenScores(*[spread.whole(score, spread.row_shape) for score in scores])


def _as_tuple(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    """torch cannot wrap a named tuple's tensors in a subclass."""
    return tuple(linear_token_scores(*args, **kwargs))


def _scores(
    layer: Layer, target: Tensor, options: ScoreOptions, chunk_size: int | None
) -> TokenScores:
    problem = ScoreProblem(in_rows(layer), target.reshape(-1), options, chunk_size, Wanted())
    scores, argmax = _operator.outputs(problem)[:2]
    return TokenScores(*[in_shape(values, target.shape) for values in (*scores.unbind(), argmax)])


class ScoreProblem(NamedTuple):
    layer: Layer
    target: Tensor  # (N,)
    options: ScoreOptions
    chunk_size: int | None
    wanted: Wanted


class LinearTokenScores(LinearOperator):
    name = "linear_token_scores"
    Inputs = ScoreProblem

    class Outputs(NamedTuple):
        scores: Tensor  # (3, N)
        argmax: Tensor
        gradients: Gradients

    def composite(self, problem: ScoreProblem) -> tuple[Tensor, Tensor]:
        return plain_scores(all_logits(problem.layer, None), problem.target, problem.options)

    def shapes(self, problem: ScoreProblem) -> Outputs:
        return self.Outputs(*_empty_scores(problem.layer.input), self.allocate_gradients(problem))

    def run(self, problem: ScoreProblem, upstream: Any) -> Outputs:
        layer, target, options, chunk_size, wanted = problem
        counted = None
        if any(wanted):
            # Backward leaves out the tokens whose scores nobody has used, as the ignored ones.
            upstream = upstream.clone()
            upstream[0].masked_fill_(target.long() == options.ignore_index, 0)
            counted = (upstream != 0).any(0)
        chunks = Chunks(layer, chunk_size, counted)
        head = ChunkedLayer(layer, chunks, wanted)
        if head.has_narrow_range:
            upstream = head.fit_range(upstream, largest(upstream) * abs(options.logit_scale))

        scores, argmax = _empty_scores(layer.input)
        for rows in chunks:
            of_rows = upstream[:, rows] if any(wanted) else None
            results = score_chunk(head.logits(rows), target[rows], options, of_rows)
            scores[:, rows], argmax[rows] = results
            head.pull_back(rows)
        return self.Outputs(scores, argmax, head.finish())


def _empty_scores(input: Tensor) -> tuple[Tensor, Tensor]:
    rows = input.shape[0]
    scores = input.new_empty(3, rows, dtype=compute_dtype(input))
    return scores, input.new_empty(rows, dtype=torch.int64)


_operator = LinearTokenScores()
