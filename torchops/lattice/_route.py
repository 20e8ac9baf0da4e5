"""The operators' arguments, by name. Operators and Functions take them spread out."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Structure(NamedTuple):
    """A built lattice. Only the kernels that made them can read the last three tensors."""

    weights: Tensor  # (B, D+1, *S); 0 where masked
    ranks: Tensor  # (B, D, *S), uint8: each axis's place in the order of steps between corners
    query_weights: Tensor
    query_ranks: Tensor
    corners: Tensor
    neighbors: Tensor
    schedule: Tensor


class Route(NamedTuple):
    """One way through a lattice: splat with the source's weights, blur, slice with the target's."""

    source_weights: Tensor
    target_weights: Tensor
    corners: Tensor
    neighbors: Tensor
    schedule: Tensor
    has_query: bool
    transpose: bool
    scale: float

    def reweighted(self, source_weights: Tensor, target_weights: Tensor) -> "Route":
        return Route(source_weights, target_weights, *self[2:])

    def adjoint(self) -> "Route":
        return Route(self[1], self[0], *self[2:6], not self.transpose, self.scale)


class FilterCall(NamedTuple):
    """The arguments of the filter's operator. Without queries, `target_pos` is None."""

    data: Tensor
    source_pos: Tensor | None
    target_pos: Tensor | None
    source_ranks: Tensor | None
    target_ranks: Tensor | None
    source_weights: Tensor
    target_weights: Tensor
    corners: Tensor
    neighbors: Tensor
    schedule: Tensor
    has_query: bool
    transpose: bool
    scale: float
    normalize: bool = False
    channels_last: bool = False
    smooth: bool = False
    keep_tables: bool = False  # for the fused backward's position gradients

    def route(self) -> Route:
        return Route(*self.part(ROUTE))

    def part(self, fields: slice) -> tuple[Any, ...]:
        return tuple(self)[fields]


def _fields(first: str, last: str) -> slice:
    return slice(FilterCall._fields.index(first), FilterCall._fields.index(last) + 1)


POSITIONS = _fields("source_pos", "target_ranks")
ROUTE = _fields("source_weights", "scale")
FLAGS = _fields("normalize", "keep_tables")
FOR_BACKWARD = _fields("source_ranks", "channels_last")


def empty_channels(like: Tensor, shape: tuple[int, ...], channels_last: bool) -> Tensor:
    order = [0, *range(2, len(shape)), 1] if channels_last else list(range(len(shape)))
    return torch.empty_permuted(shape, order, dtype=like.dtype, device=like.device)
