"""The filter on a built lattice, differentiable in the data and in the positions."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchops._harness import Differentiable, modes
from torchops._numerics import compute_dtype
from torchops._sums.derivatives import Derivatives
from torchops._sums.gaussian_rule import Scaled
from torchops._sums.shapes import is_channels_last
from torchops.lattice import _batching, _wide_stretch
from torchops.lattice._built import BuiltLattice, Filtered
from torchops.lattice._kernels import FilterForward, filter_backward, filter_forward
from torchops.lattice._rules import ExactRule, side_of, smooth_rule


class Filter(Differentiable):
    name = "lattice_filter"
    differentiable = ("data", "lattice.source.pos", "lattice.target.pos", "lattice.stretch")
    Outputs = Filtered

    class Inputs(NamedTuple):
        data: Tensor
        lattice: BuiltLattice
        normalize: bool
        channels_last: bool
        keep_tables: bool  # for the fused backward's gradients in the positions

    class Saved(NamedTuple):
        inputs: "Filter.Inputs"
        gain: Tensor
        tables: Tensor

    def forward(self, inputs: Inputs) -> Any:
        data, lattice, normalize, channels_last, keep_tables = inputs
        route = lattice.route(compute_dtype(data))
        return filter_forward.dispatch(
            FilterForward.Inputs(data, route, normalize, channels_last, keep_tables)
        )

    def vmap(self, inputs: Inputs, dims: Any, size: int) -> tuple[Any, Any]:
        """Under vmap, backward never reads the gain or the tables."""
        output = _batching.mapped_filter(
            lambda inputs: self.dispatch(inputs).output, inputs, dims, size, "lattice"
        )
        unused = [torch.empty(0, device=output.device) for _ in range(2)]
        return (output, *unused), (0, None, None)

    def save(self, inputs: Inputs, outputs: Filtered, wanted: Sequence[bool]) -> Saved:
        # The filter is linear in the data, so only a derivative in the positions reads it.
        if not any(wanted[1:]):
            lattice = inputs.lattice.with_positions(None, None)
            inputs = inputs._replace(data=None, lattice=lattice)  # type: ignore[arg-type]
        return self.Saved(inputs, outputs.gain, outputs.tables)

    def backward(self, saved: Saved, cotangent: Tensor, wanted: Sequence[bool]) -> list[Any]:
        derivatives, stretched = self._derivatives(saved.inputs, cotangent)
        for_data, for_source, for_target, for_stretch = wanted
        gradients = derivatives.gradients(
            cotangent, for_data, for_source or for_stretch, for_target
        )
        gradients.append(None)
        if stretched is not None and gradients[1] is not None:
            gradients[1], gradients[3] = stretched.gradients(gradients[1])
        return [g if is_wanted else None for g, is_wanted in zip(gradients, wanted, strict=True)]

    def fused_backward(
        self, saved: Saved, cotangent: Tensor, wanted: Sequence[bool], may_overwrite: bool
    ) -> Any:
        data, lattice, normalize, channels_last, keep_tables = saved.inputs
        lacks_tables = any(wanted[1:]) and _needs_tables(lattice, normalize) and not keep_tables
        if lacks_tables or not filter_backward.runs_on(cotangent.device):
            return None
        only_stretch = wanted[3] and not (wanted[1] or normalize)
        pos = _wide_stretch.centered_positions(lattice, data) if only_stretch else None
        if pos is not None:
            of_data = filter_on(lattice.adjoint(), cotangent)
            of_stretch = _wide_stretch.stretch_gradient(lattice, pos, data, cotangent, of_data)
            return [of_data if wanted[0] else None, None, None, of_stretch]
        ranks = lattice.source.ranks, lattice.read_at().ranks
        route = lattice.route(compute_dtype(cotangent))
        kept = saved.gain, saved.tables
        options = normalize, channels_last, lattice.smooth, lattice.fixed_axes
        *gradients, moments = filter_backward(
            cotangent, data, *kept, *ranks, route, *options, *wanted
        )
        gradients.append(-moments if wanted[3] else None)
        return [g if is_wanted else None for g, is_wanted in zip(gradients, wanted, strict=True)]

    def tangent(
        self, saved: Saved, of_data: Any, of_source: Any, of_target: Any, of_stretch: Any
    ) -> Any:
        derivatives, stretched = self._derivatives(saved.inputs, saved.inputs.data)
        if stretched is not None:
            of_source = stretched.tangent(of_source, of_stretch)
        return derivatives.tangent(of_data, of_source, of_target)

    @staticmethod
    def _derivatives(inputs: Inputs, like: Tensor) -> tuple[Derivatives, Scaled | None]:
        data, lattice, normalize, *_ = inputs
        if not lattice.smooth or lattice.source.pos is None:
            return Derivatives(ExactRule(lattice, compute_dtype(like)), data, normalize), None
        source = side_of(lattice.source)
        stretched = None if lattice.stretch is None else Scaled(source, lattice.stretch)
        rule = smooth_rule(filter_on, lattice, source if stretched is None else stretched.side)
        return Derivatives(rule, data, normalize), stretched


lattice_filter = Filter()


def _needs_tables(lattice: BuiltLattice, normalize: bool) -> bool:
    """Whether the fused gradients in the positions read the forward pass's."""
    return bool(normalize) or not lattice.smooth


def filter_on(lattice: BuiltLattice, data: Tensor, normalize: bool = False) -> Tensor:
    """`data` has been checked against the lattice's source."""
    moves = modes.prepares_backward(*lattice.positions(), lattice.stretch)
    keep_tables = moves and _needs_tables(lattice, normalize)
    return lattice_filter(data, lattice, bool(normalize), is_channels_last(data), keep_tables)
