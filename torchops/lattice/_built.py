"""A built lattice as one value, and a way through it."""

from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from torchops._numerics import as_dtype


class Points(NamedTuple):
    """Located on a lattice."""

    pos: Tensor | None  # (B, D, *S), if a derivative in it can be asked for
    ranks: Tensor  # (B, D, *S), uint8: each axis's place in the order of steps between corners
    weights: Tensor  # (B, D+1, *S); 0 where masked

    def present(self) -> Tensor:
        """(B, 1, *S): False for masked points."""
        return self.weights.sum(1, keepdim=True) > 0


class Graph(NamedTuple):
    """The vertices, in a form that only the kernels that made them can read."""

    corners: Tensor
    neighbors: Tensor
    schedule: Tensor
    scale: float  # applied after a blur of [1/4, 1/2, 1/4] along each axis

    def __reduce__(self) -> NoReturn:
        raise TypeError("this lattice does not keep its positions, so it cannot be copied")


class Route(NamedTuple):
    """Splat with the source's weights, blur, and slice with the target's."""

    source_weights: Tensor
    target_weights: Tensor
    graph: Graph
    has_query: bool
    transpose: bool

    def items(self) -> int:
        return self.source_weights.shape[0]

    def reweighted(self, source_weights: Tensor, target_weights: Tensor) -> "Route":
        return Route(source_weights, target_weights, self.graph, self.has_query, self.transpose)

    def adjoint(self) -> "Route":
        weights = self.target_weights, self.source_weights
        return Route(*weights, self.graph, self.has_query, not self.transpose)


class BuiltLattice(NamedTuple):
    """It filters from `source` to `target`: the queries, or if that is None the source itself."""

    source: Points
    target: Points | None
    graph: Graph
    smooth: bool  # the kind of derivative in the positions
    transpose: bool = False
    # Sigmas get their smooth derivative through this, (B, D): a factor of 1 on each axis of the
    # positions. Through the positions themselves, it would be a sum of terms that nearly cancel.
    stretch: Tensor | None = None
    fixed_axes: int = 0  # so many of the positions' first axes need no smooth gradient

    def items(self) -> int:
        return self.source.weights.shape[0]

    def present(self) -> Tensor:
        return self.source.present()

    def read_at(self) -> Points:
        return self.source if self.target is None else self.target

    def positions(self) -> tuple[Tensor | None, Tensor | None]:
        return self.source.pos, None if self.target is None else self.target.pos

    def with_positions(self, pos: Tensor | None, query: Tensor | None) -> "BuiltLattice":
        source, target = Points(pos, self.source.ranks, self.source.weights), self.target
        target = None if target is None else Points(query, target.ranks, target.weights)
        stretch = None if pos is None else self.stretch
        return BuiltLattice(
            source, target, self.graph, self.smooth, self.transpose, stretch, self.fixed_axes
        )

    def adjoint(self) -> "BuiltLattice":
        target = None if self.target is None else self.source
        return BuiltLattice(
            self.read_at(),
            target,
            self.graph,
            self.smooth,
            not self.transpose,
            self.stretch,
            self.fixed_axes,
        )

    def route(self, dtype: torch.dtype) -> Route:
        source = as_dtype(self.source.weights, dtype)
        target = source if self.target is None else as_dtype(self.target.weights, dtype)
        return Route(source, target, self.graph, self.target is not None, self.transpose)


class Located(NamedTuple):
    """What a build makes. Without queries, theirs are empty."""

    weights: Tensor
    ranks: Tensor
    query_weights: Tensor
    query_ranks: Tensor
    corners: Tensor
    neighbors: Tensor
    schedule: Tensor

    def lattice(
        self,
        pos: Tensor,
        query: Tensor | None,
        scale: float,
        smooth: bool,
        stretch: Tensor | None = None,
        fixed_axes: int = 0,
    ) -> BuiltLattice:
        queries = None if query is None else Points(query, self.query_ranks, self.query_weights)
        graph = Graph(self.corners, self.neighbors, self.schedule, scale)
        return BuiltLattice(
            Points(pos, self.ranks, self.weights),
            queries,
            graph,
            smooth,
            False,
            stretch,
            fixed_axes,
        )


class Filtered(NamedTuple):
    output: Tensor
    gain: Tensor  # the normaliser's reciprocal
    tables: Tensor  # blurred, if they are kept for the positions' gradient
