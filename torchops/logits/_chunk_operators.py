"""The kernels for a chunk of logits behind the token scores and the KL divergence.

Given an upstream gradient, each writes the logits' gradient over them. csrc/logits/distributions.h
has the formulas. The plain-torch forms here have every derivative.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torchops._harness import Operator
from torchops._numerics import compute_dtype
from torchops.logits._conventions import check_labels, looked_up
from torchops.logits._softmax_operator import softmax


class ScoreOptions(NamedTuple):
    ignore_index: int
    softcap: float  # 0 for none
    logit_scale: float


def _expectation(log_probabilities: Tensor, values: Tensor) -> Tensor:
    """In which a probability of 0 beats an infinite value, in the derivatives too."""
    probabilities = log_probabilities.exp()
    return (probabilities * values.where(probabilities != 0, 0)).sum(1)


def _logits(input: Tensor, options: ScoreOptions) -> Tensor:
    logits = input.to(compute_dtype(input)) * options.logit_scale
    return torch.tanh(logits / options.softcap) * options.softcap if options.softcap else logits


def plain_scores(input: Tensor, target: Tensor, options: ScoreOptions) -> tuple[Tensor, Tensor]:
    """log_prob, entropy and logsumexp as (3, N), and the argmax."""
    logits, counted = _logits(input, options), target.long() != options.ignore_index
    log_p, argmax = softmax(logits, 1, True, False), logits.argmax(1, keepdim=True)
    labels = looked_up(target, logits.shape[1], options.ignore_index).where(counted, 0)
    log_prob = log_p.gather(1, labels.unsqueeze(1)).squeeze(1).where(counted, 0)
    log_sum_exp = (logits.gather(1, argmax) - log_p.gather(1, argmax)).squeeze(1)
    return torch.stack([log_prob, -_expectation(log_p, log_p), log_sum_exp]), argmax.squeeze(1)


def plain_divergence(input: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    log_p, log_q = (
        softmax(logits.to(compute_dtype(input)) / temperature, 1, True, False)
        for logits in (input, teacher)
    )
    return _expectation(log_q, log_q - log_p)


class ScoreChunk(Operator):
    name = "token_scores_"
    mutates = "input"

    class Inputs(NamedTuple):
        input: Tensor
        target: Tensor
        options: ScoreOptions
        upstream: Tensor | None  # (3, N)

    class Outputs(NamedTuple):
        scores: Tensor
        argmax: Tensor

    def reference(self, inputs: Inputs) -> Outputs:
        input, target, options, upstream = inputs
        check_labels(target, input.shape[1], options.ignore_index)
        scores, argmax = plain_scores(input, target, options)
        if upstream is not None:
            labels = target.long().unsqueeze(1)
            of_log_prob, of_entropy, of_log_sum_exp = upstream.unsqueeze(2)
            of_log_prob = of_log_prob.where(labels != options.ignore_index, 0)
            logits = _logits(input, options)
            p = logits.softmax(1)
            slope = p * (of_log_sum_exp - of_log_prob - of_entropy * scores[1].unsqueeze(1))
            slope -= of_entropy * torch.xlogy(p, p)
            slope += of_log_prob * (labels == torch.arange(input.shape[1], device=input.device))
            if options.softcap:
                slope *= 1 - (logits / options.softcap) ** 2
            input.copy_(slope * options.logit_scale)
        return self.Outputs(scores, argmax)

    def shapes(self, inputs: Inputs) -> Outputs:
        input = inputs.input
        scores = input.new_empty(3, len(input), dtype=compute_dtype(input))
        return self.Outputs(scores, input.new_empty(len(input), dtype=torch.int64))


class DivergeChunk(Operator):
    name = "kl_div_"
    mutates = "input"

    class Inputs(NamedTuple):
        input: Tensor
        teacher: Tensor  # of the input's dtype, or the one that it computes in
        temperature: float
        upstream: Tensor | None

    def reference(self, inputs: Inputs) -> Tensor:
        input, teacher, temperature, upstream = inputs
        losses = plain_divergence(input, teacher, temperature)
        if upstream is not None:
            p, q = ((logits.to(losses.dtype) / temperature).softmax(1) for logits in inputs[:2])
            input.copy_((p - q) * (upstream / temperature).unsqueeze(1))
        return losses

    def shapes(self, inputs: Inputs) -> Tensor:
        return inputs.input.new_empty(len(inputs.input), dtype=compute_dtype(inputs.input))


score_chunk = ScoreChunk()
diverge_chunk = DivergeChunk()
