"""The linear maps between positions, lattice coordinates and weights, in plain torch.

csrc/lattice/simplex.h explains the coordinates `u`. All tensors are (B, D or D+1, *S).
"""

import math

import torch
from torch import Tensor

MAX_DIMS = 32


def gaussian_scale(dims: int) -> float:
    """The factor that gives the lattice's kernel the mass of exp(-|x|^2 / 2)."""
    return math.sqrt(dims + 1) * math.pow(4 * math.pi / 3, dims / 2)


def axis_counts(like: Tensor) -> Tensor:
    """1, ..., D, shaped to multiply the channels of `like`."""
    counts = torch.arange(1, like.shape[1] + 1, dtype=like.dtype, device=like.device)
    return counts.view(-1, *[1] * (like.dim() - 2))


def _axis_scales(counts: Tensor) -> Tensor:
    return (2 / 3 / (counts * (counts + 1))).sqrt()


def elevate(pos: Tensor) -> Tensor:
    """u_i = sum(c_j for j >= i) - i c_(i-1) + D c_(D-1), where c is the scaled position."""
    counts = axis_counts(pos)
    scaled = pos * _axis_scales(counts)
    weighted = scaled * counts
    below = torch.cat([torch.zeros_like(weighted[:, :1]), weighted[:, :-1]], dim=1)
    return scaled.flip(1).cumsum(1).flip(1) + weighted[:, -1:] - below


def gaps(first: float, falling: Tensor) -> Tensor:
    """The differences of the sequence (first, *falling, 0)."""
    edge = torch.zeros_like(falling[:, :1])
    return torch.cat([edge + first, falling], dim=1) - torch.cat([falling, edge], dim=1)


def weight_change(displacement: Tensor, ranks: Tensor) -> Tensor:
    """How the weights change when points move within their simplices."""
    return gaps(0.0, elevate(displacement).gather(1, ranks.argsort(dim=1)))


def position_gradient(weight_gradient: Tensor, ranks: Tensor) -> Tensor:
    """The adjoint of `weight_change`."""
    u_gradient = (weight_gradient[:, 1:] - weight_gradient[:, :-1]).gather(1, ranks.long())
    counts = axis_counts(u_gradient)
    heads = u_gradient.cumsum(1)
    following = torch.cat([u_gradient[:, 1:], -heads[:, -1:]], dim=1)
    return (heads - following * counts) * _axis_scales(counts)
