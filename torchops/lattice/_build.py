"""Building a lattice."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchops._checks import check_choice
from torchops._harness import Operator, modes
from torchops._numerics import as_dtype, compute_dtype
from torchops._sums.shapes import for_items, with_channels
from torchops.lattice import _arguments, _batching, _geometry, _reference
from torchops.lattice._built import BuiltLattice, Located

POS_GRAD_CHOICES = ("exact", "smooth")


class Build(Operator):
    name = "lattice_build"
    waits = True
    Outputs = Located

    class Inputs(NamedTuple):
        pos: Tensor
        mask: Tensor | None = None
        query: Tensor | None = None
        query_mask: Tensor | None = None
        offset: bool = True
        pos_name: str = "pos"

    def reference(self, inputs: Inputs) -> Located:
        return _reference.build(*inputs)

    def shapes(self, inputs: Inputs) -> Located:
        pos, query = inputs.pos, inputs.query
        query = pos.new_empty((*pos.shape[:2], 0)) if query is None else query
        weights, query_weights = (
            with_channels(side, pos.shape[1] + 1).to(compute_dtype(pos, query))
            for side in (pos, query)
        )
        dynamic_size = torch.library.get_ctx().new_dynamic_size
        return Located(
            weights,
            pos.new_empty(pos.shape, dtype=torch.uint8),
            query_weights,
            pos.new_empty(query.shape, dtype=torch.uint8),
            pos.new_empty(weights.numel() + query_weights.numel(), dtype=torch.int32),
            pos.new_empty(dynamic_size(), dtype=torch.int32),
            pos.new_empty(dynamic_size(), dtype=torch.int32),
        )

    def vmap(self, inputs: Inputs, dims: Any, size: int) -> tuple[Any, Any]:
        """One larger batch, whose vertices are not mapped."""
        if size == 0:
            raise ValueError("vmap cannot map positions or masks over an axis of size 0")
        *mapped, neighbors, schedule = self.dispatch(_batching.into_batch(inputs, dims, size))
        unfolded = [tensor.unflatten(0, (size, len(tensor) // size)) for tensor in mapped]
        return (*unfolded, neighbors, schedule), (0, 0, 0, 0, 0, None, None)


locate = Build()


def locatable(pos: Tensor) -> Tensor:
    return as_dtype(pos.detach(), compute_dtype(pos))


def build_lattice(
    pos: Tensor,
    mask: Tensor | None = None,
    query: Tensor | None = None,
    query_mask: Tensor | None = None,
    pos_grad: str = "exact",
    *,
    pos_name: str = "pos",
    offset: bool = True,
    scale: float | None = None,
    stretch: Tensor | None = None,
    fixed_axes: int = 0,
) -> BuiltLattice:
    """Checks `Lattice`'s arguments, and builds. Errors call the positions `pos_name`.

    To reproduce other libraries, `offset=False` leaves the lattice on the pixel grid, and `scale`
    replaces the `Graph`'s. The last two are `BuiltLattice`'s, for one without queries.
    """
    check_choice("pos_grad", pos_grad, POS_GRAD_CHOICES)
    items = _arguments.check_positions(pos, mask, query, query_mask, pos_name)
    modes.fix_in_trace(pos, axes=[1])  # The scale depends on D.
    pos, query = for_items(pos, items), for_items(query, items)
    located: Located = locate(
        locatable(pos),
        for_items(mask, items),
        None if query is None else locatable(query),
        for_items(query_mask, items),
        offset,
        pos_name,
    )
    scale = _geometry.gaussian_scale(int(pos.shape[1])) if scale is None else scale
    lattice = located.lattice(
        pos, query, scale, pos_grad == "smooth", for_items(stretch, items), fixed_axes
    )
    if modes.is_differentiated(pos, query, stretch) or modes.is_compiled():
        return lattice
    return lattice.with_positions(None, None)  # which frees them
