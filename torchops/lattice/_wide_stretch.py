"""A quicker way to the stretch's gradient, for many channels on positions of a small range.

The gradient is minus the sum of g_i K_ij x_j (p_i - p_j)^2. Multiplied out, only its cross term
needs a filter for each axis, and those take all channels at once, where the kernel of moments takes
four. But the terms are as large as p^2, and cancel.
"""

import torch
from torch import Tensor

from torchops._harness import modes
from torchops._numerics import compute_dtype
from torchops._sums.shapes import by_channel
from torchops.lattice._built import BuiltLattice, Route
from torchops.lattice._multilinear import target_weight_gradient

_FEWEST_CHANNELS = 8
# In sigmas. Within it, float32 rounds each point's share by under 1e-3.
_WIDEST_RANGE = 128


def centered_positions(lattice: BuiltLattice, data: Tensor) -> Tensor | None:
    """None where this way does not suit. Reading their range would wait for a GPU."""
    pos = lattice.source.pos
    if pos is None or not (pos.is_cpu and modes.is_concrete(pos)) or data.numel() == 0:
        return None
    if data.shape[1] < _FEWEST_CHANNELS or data.dtype != compute_dtype(data):
        return None
    low, high = pos.flatten(2).amin(2), pos.flatten(2).amax(2)
    if not (high - low).max() <= _WIDEST_RANGE:
        return None
    return (pos - by_channel((low + high) / 2, pos)).to(data.dtype)


def _products(cotangent: Tensor, data: Tensor, route: Route) -> Tensor:
    """<cotangent, filter of data> at each point, without making the filter's result."""
    return (target_weight_gradient(cotangent, data, route) * route.target_weights).sum(
        1, keepdim=True
    )


def stretch_gradient(
    lattice: BuiltLattice, pos: Tensor, data: Tensor, cotangent: Tensor, of_data: Tensor
) -> Tensor:
    """For the unnormalised filter of a lattice without queries. `pos` is centred."""
    route = lattice.route(data.dtype)
    as_source = (data * of_data).sum(1, keepdim=True).where(lattice.present(), 0)
    both_ends = _products(cotangent, data, route) + as_source.sum_to_size(
        route.items(), *as_source.shape[1:]
    )
    shares = []
    for line in pos.split(1, dim=1):
        weighted = route.reweighted(route.source_weights * line, route.target_weights)
        shares.append(line * (2 * _products(cotangent, data, weighted) - line * both_ends))
    return torch.cat(shares, dim=1).sum(tuple(range(2, pos.dim())))
