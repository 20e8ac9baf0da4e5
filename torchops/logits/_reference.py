"""Softmax and cross-entropy in plain torch; csrc/logits/loss.h has the formulas.

These serve devices that have no kernels. Being differentiable, they are also the backward pass
wherever that is itself differentiated.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from torchops._numerics import compute_dtype, divide_or_zero
from torchops.logits._conventions import class_axis
from torchops.logits._options import MEAN, NONE, SUM, LossOptions


def softmax_gradient(output: Tensor, upstream: Tensor, dim: int, log: bool) -> Tensor:
    y, g = output.to(compute_dtype(output)), upstream.to(compute_dtype(output))
    if log:
        return (g - y.exp() * g.sum(dim, keepdim=True)).to(output.dtype)
    return (y * (g - (g * y).sum(dim, keepdim=True))).to(output.dtype)


def softmax_tangent(output: Tensor, tangent: Tensor, dim: int, log: bool) -> Tensor:
    if not log:  # the Jacobian is symmetric
        return softmax_gradient(output, tangent, dim, log)
    y, t = output.to(compute_dtype(output)), tangent.to(compute_dtype(output))
    return (t - (y.exp() * t).sum(dim, keepdim=True)).to(output.dtype)


def weigh(factor: Tensor, value: Tensor) -> Tensor:
    """A product in which a zero `factor` beats an infinite `value`."""
    return factor * torch.where((factor == 0) & value.isinf(), 0, value)


class CrossEntropyTerms:
    """The loss and its derivatives. Per-row values keep the class axis, with size 1."""

    def __init__(
        self,
        input: Tensor,
        target: Tensor,
        weight: Tensor | None,
        options: LossOptions,
        log_softmax: Callable[[Tensor, int], Tensor] = torch.log_softmax,
        all_classes: Tensor | None = None,  # if these are one rank's
    ) -> None:
        self.options = options
        self.axis = class_axis(input)
        self.has_labels = not target.is_floating_point()
        dtype = compute_dtype(input)
        classes = input.shape[self.axis]
        per_class = (classes,) + (1,) * (input.dim() - self.axis - 1)
        if self.has_labels:
            labels = target.long().unsqueeze(self.axis)
            self.counted = labels != options.ignore_index
            one_hot = labels == torch.arange(classes, device=input.device).view(per_class)
            self.target = (one_hot & self.counted).to(dtype)
        else:
            self.counted = torch.ones_like(target.narrow(self.axis, 0, 1), dtype=torch.bool)
            self.target = target.to(dtype)
        if weight is None:
            weight = torch.ones(classes, dtype=dtype, device=input.device)
        self.weight = weight.view(per_class)

        self.logits = torch.where(self.counted, input.to(dtype), 0) * options.logit_scale
        if options.softcap:
            self.logits = torch.tanh(self.logits / options.softcap) * options.softcap
        self.log_probabilities = log_softmax(self.logits, self.axis)
        if options.z_loss:
            self.log_sum_exp = self.logits.logsumexp(self.axis, keepdim=True)
        else:
            self.log_sum_exp = self.logits.new_zeros(())
        self.z_penalty = options.z_loss * self.log_sum_exp**2

        uniform = self.counted.to(dtype) * options.label_smoothing
        uniform = uniform / (classes if all_classes is None else all_classes)
        self.smoothed = self.target * (1 - options.label_smoothing) + uniform
        self.share = self.weight * self.smoothed
        self.target_weight = self._over_classes(self.weight * self.target)
        self.divisor = (self.target_weight if self.has_labels else self.counted).sum(dtype=dtype)

    def _over_classes(self, values: Tensor) -> Tensor:
        return values.sum(self.axis, keepdim=True)

    def reduce(self, terms: Tensor) -> Tensor:
        """Sums terms of the loss, or of its tangent, over each row and then as the options say."""
        if self.options.reduction == NONE:
            return terms.sum(self.axis)
        if self.options.reduction == SUM:
            return terms.sum()
        return divide_or_zero(terms.sum(), self.divisor)

    def pull_back(self, upstream: Tensor, slope: Tensor) -> Tensor:
        """The adjoint of `reduce`, times a slope."""
        upstream = upstream.to(slope.dtype)
        if self.options.reduction == NONE:
            upstream = upstream.unsqueeze(self.axis)
        elif self.options.reduction == MEAN:
            upstream = divide_or_zero(upstream, self.divisor)
        return torch.where(self.counted, upstream, 0) * slope

    def loss(self) -> Tensor:
        rows = self._over_classes(weigh(self.share, -self.log_probabilities))
        return self.reduce(rows + self.target_weight * self.z_penalty)

    def _pull(self) -> Tensor:
        shares = self._over_classes(self.share)
        return shares + 2 * self.options.z_loss * self.target_weight * self.log_sum_exp

    def maximum(self) -> Tensor:
        return self.logits.amax(self.axis, keepdim=True).clamp(
            min=torch.finfo(self.logits.dtype).min
        )

    def statistics(self) -> Tensor:
        """Each row's maximum, log-sum and pull, as the kernels save them: (3, rows)."""
        maximum = self.maximum()
        log_sum = (self.logits - maximum).logsumexp(self.axis, keepdim=True)
        statistics = torch.stack([maximum, log_sum, self._pull()])
        return torch.where(self.counted, statistics, 0).flatten(1)

    def use_statistics(self, statistics: Tensor) -> Tensor:
        """Normalises by saved statistics, which may cover more classes. Returns their pull."""
        maximum, log_sum, *pull = (row.view(self.counted.shape) for row in statistics)
        self.log_probabilities = (self.logits - maximum) - log_sum
        if self.options.z_loss:
            self.log_sum_exp = maximum + log_sum
            self.z_penalty = self.options.z_loss * self.log_sum_exp**2
        return pull[0] if pull else self._pull()

    def input_slope(self, pull: Tensor | None = None) -> Tensor:
        pull = self._pull() if pull is None else pull
        slope = (pull * self.log_probabilities.exp() - self.share) * self.options.logit_scale
        if self.options.softcap:
            slope = slope * (1 - (self.logits / self.options.softcap) ** 2)
        return slope

    def target_slope(self) -> Tensor:
        kept = self.weight * (1 - self.options.label_smoothing)
        return weigh(kept, -self.log_probabilities) + self.weight * self.z_penalty

    def weight_gradient(self, upstream: Tensor) -> Tensor:
        per_element = self.pull_back(upstream, self.weight_slope())
        return per_element.sum_to_size(self.weight.shape).reshape(-1)

    def weight_slope(self) -> Tensor:
        slope = weigh(self.smoothed, -self.log_probabilities) + self.target * self.z_penalty
        if self.has_labels and self.options.reduction == MEAN:  # the divisor depends on it too
            slope = slope - self.target * self.loss()
        return slope
