"""The filter on a built lattice, differentiable in the data and in the positions."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchops._harness import Differentiable, modes
from torchops._numerics import compute_dtype
from torchops.lattice import _batching
from torchops.lattice._built import BuiltLattice, Filtered
from torchops.lattice._composed import Composed
from torchops.lattice._kernels import FilterForward, filter_backward, filter_forward


class Filter(Differentiable):
    name = "lattice_filter"
    differentiable = ("data", "lattice.source.pos", "lattice.target.pos")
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
        if not (wanted[1] or wanted[2]):
            lattice = inputs.lattice.with_positions(None, None)
            inputs = inputs._replace(data=None, lattice=lattice)  # type: ignore[arg-type]
        return self.Saved(inputs, outputs.gain, outputs.tables)

    def backward(self, saved: Saved, cotangent: Tensor, wanted: Sequence[bool]) -> list[Any]:
        inputs, (for_data, for_source, for_target) = saved.inputs, wanted
        composed = Composed(inputs.data, inputs.lattice, inputs.normalize, cotangent)
        of_data = composed.data_gradient(cotangent) if for_data else None
        if not (for_source or for_target):
            return [of_data, None, None]
        return [of_data, *composed.position_gradients(cotangent, for_source, for_target)]

    def fused_backward(
        self, saved: Saved, cotangent: Tensor, wanted: Sequence[bool], may_overwrite: bool
    ) -> Any:
        data, lattice, normalize, channels_last, keep_tables = saved.inputs
        lacks_tables = (wanted[1] or wanted[2]) and not keep_tables
        if lacks_tables or not filter_backward.runs_on(cotangent.device):
            return None
        ranks = lattice.source.ranks, lattice.read_at().ranks
        route = lattice.route(compute_dtype(cotangent))
        kept = saved.gain, saved.tables
        gradients = filter_backward(
            cotangent, data, *kept, *ranks, route, normalize, channels_last, *wanted
        )
        return [g if is_wanted else None for g, is_wanted in zip(gradients, wanted, strict=True)]

    def tangent(self, saved: Saved, *tangents: Tensor | None) -> Any:
        data, lattice, normalize, *_ = saved.inputs
        return Composed(data, lattice, normalize, data).tangent(*tangents)


lattice_filter = Filter()


def is_channels_last(data: Tensor) -> bool:
    return bool(data.shape[1] > 1 and data.stride(1) == 1 and not data.is_contiguous())


def filter_on(lattice: BuiltLattice, data: Tensor, normalize: bool = False) -> Tensor:
    """`data` has been checked against the lattice's source."""
    keep_tables = not lattice.smooth and modes.prepares_backward(*lattice.positions())
    return lattice_filter(data, lattice, bool(normalize), is_channels_last(data), keep_tables)
