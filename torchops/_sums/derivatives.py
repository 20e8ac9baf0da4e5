"""A Gaussian sum's derivatives, composed from steps that have derivatives of their own."""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from torchops._numerics import compute_dtype, reciprocal_or_zero


class Side(NamedTuple):
    """The sources or the targets."""

    pos: Any  # (B, D, *S), or None where no derivative in it can be asked for
    present: Tensor  # (B, 1, *S)

    def keep(self, values: Tensor) -> Tensor:
        """Zeroes the masked points, whatever they hold."""
        return torch.where(self.present, values, 0)


class Rule(Protocol):
    """The unnormalised sum K, and what its derivative in the positions means."""

    source: Side
    target: Side  # the very same, if they move together
    dtype: torch.dtype  # of the tensors that the last three take

    def apply(self, data: Tensor) -> Tensor: ...

    def apply_adjoint(self, cotangent: Tensor) -> Tensor: ...

    def source_gradient(self, cotangent: Tensor, data: Tensor) -> Tensor: ...

    def target_gradient(self, cotangent: Tensor, data: Tensor) -> Tensor: ...

    def moved(self, data: Tensor, of_source: Tensor | None, of_target: Tensor | None) -> Tensor:
        """The tangent along those of the positions, of which one at least is given."""


def _append_channel(values: Tensor, fill: float) -> Tensor:
    column = values.new_full((values.shape[0], 1, *values.shape[2:]), fill)
    return torch.cat([values, column], dim=1)


class Derivatives:
    """Those of one call. Normalising is a quotient: y = K(data) / K(ones)."""

    def __init__(self, rule: Rule, data: Any, normalize: bool) -> None:
        """`data` is None if only its own gradient can be asked for."""
        self.rule, self.data, self.normalize = rule, data, normalize

    def gradients(
        self, cotangent: Tensor, for_data: bool, for_source: bool, for_target: bool
    ) -> list[Any]:
        """Those of the positions have the rule's dtype."""
        rule, dtype = self.rule, cotangent.dtype
        moves = for_source or for_target
        cotangent = rule.target.keep(cotangent).to(
            rule.dtype if moves else compute_dtype(cotangent)
        )
        data = self._data() if moves else rule.source.present.to(cotangent.dtype)
        of_sums = cotangent
        if self.normalize:
            output, gain = self._quotient(data)
            of_sums = cotangent = torch.where(gain > 0, cotangent, 0) * gain
            if moves:
                of_normalizer = -(cotangent * output).sum(1, keepdim=True)
                cotangent = torch.cat([cotangent, of_normalizer], dim=1)
        of_source = rule.source_gradient(cotangent, data) if for_source else None
        if of_source is not None and rule.target is rule.source:
            of_source = of_source + rule.target_gradient(cotangent, data)
        return [
            rule.apply_adjoint(of_sums).to(dtype) if for_data else None,
            of_source,
            rule.target_gradient(cotangent, data) if for_target else None,
        ]

    def tangent(self, of_data: Tensor | None, of_source: Any, of_target: Any) -> Tensor:
        rule, data, terms = self.rule, self._data(), []
        if of_data is not None:
            of_data = of_data.to(rule.dtype)
            terms.append(rule.apply(_append_channel(of_data, 0) if self.normalize else of_data))
        if of_source is not None or of_target is not None:
            of_target = of_source if rule.target is rule.source else of_target
            terms.append(rule.moved(data, of_source, of_target))
        change = sum(terms[1:], terms[0])
        if self.normalize:
            output, gain = self._quotient(data)
            change = (change[:, :-1] - output * change[:, -1:]) * gain
        return change.to(self.data.dtype)

    def _data(self) -> Tensor:
        data = self.rule.source.keep(self.data).to(self.rule.dtype)
        return _append_channel(data, 1) if self.normalize else data

    def _quotient(self, data: Tensor) -> tuple[Tensor, Tensor]:
        sums = self.rule.apply(data)
        gain = reciprocal_or_zero(sums[:, -1:])
        return sums[:, :-1] * gain, gain
