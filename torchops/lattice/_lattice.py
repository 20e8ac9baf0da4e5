"""`Lattice`: build once, filter many times."""

from typing import Any

import torch
from torch import Tensor

from torchops._channel_first import check_channel_first, check_same_points
from torchops._checks import check_flag
from torchops._harness import modes
from torchops._harness.subclasses import call_on_subclasses, has_subclass, plain
from torchops._numerics import compute_dtype, reciprocal_or_zero
from torchops._sums.shapes import for_items
from torchops.lattice._build import build_lattice
from torchops.lattice._built import BuiltLattice
from torchops.lattice._filter_operator import filter_on
from torchops.lattice._snapshot import cut_off, snapshot_of


class Lattice:
    """A permutohedral lattice, built once for filtering many times.

    It keeps the positions as they were when it was built, and passes gradients back to them.
    Learned positions need a new one after each step. Threads may share it. A pickled or deep copy
    is built again from the positions' values.

    Args:
        pos: Positions, ``(B, D, *S)``, or ``(1, D, *S)`` to serve data of any batch size.
        mask: It and `query`, `query_mask` and `pos_grad` are as in `permutohedral_filter`.

    Raises:
        TypeError, ValueError: As `permutohedral_filter` does.
        RuntimeError: In backward, if the positions need a gradient but have changed since the
            build, or the lattice is a pickled or deep copy.

    Examples:
        >>> lattice = torchops.Lattice(torch.randn(1, 5, 32, 32))
        >>> lattice.filter(torch.rand(4, 21, 32, 32), normalize=True).shape
        torch.Size([4, 21, 32, 32])
    """

    _built: BuiltLattice
    _masks: list[Tensor | None] | None = None

    def __init__(
        self,
        pos: Tensor,
        *,
        mask: Tensor | None = None,
        query: Tensor | None = None,
        query_mask: Tensor | None = None,
        pos_grad: str = "exact",
    ) -> None:
        if has_subclass(pos, mask, query, query_mask):
            pos, mask, query, query_mask = plain((pos, mask, query, query_mask))
        built = build_lattice(pos, mask, query, query_mask, pos_grad)
        self._keep(built, snapshot_of("pos", pos), snapshot_of("query", query))

    def _keep(self, built: BuiltLattice, pos: Tensor | None, query: Tensor | None) -> None:
        items = built.items()
        self._built = built.with_positions(for_items(pos, items), for_items(query, items))

    def __copy__(self) -> "Lattice":
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        # Only the kernels that built a lattice can read it, so it is stored as its arguments.
        sides = {"pos": self._built.source, "query": self._built.target}
        if self._masks is None:
            # Kept, as a spawned process gets a handle to their memory, and opens it later.
            self._masks = [None if s is None else s.present()[:, 0] for s in sides.values()]
        positions = dict(zip(sides, self._built.positions(), strict=True))
        return {
            **{name: None if pos is None else pos.detach() for name, pos in positions.items()},
            "learned": [n for n, pos in positions.items() if pos is not None and pos.requires_grad],
            "mask": self._masks[0],
            "query_mask": self._masks[1],
            "pos_grad": "smooth" if self._built.smooth else "exact",
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name in state.pop("learned", ()):
            state[name] = cut_off(name, state[name])
        self._keep(build_lattice(**state), state["pos"], state["query"])

    @property
    def num_vertices(self) -> int:
        """The number of lattice vertices, over the whole batch."""
        return self._built.graph.neighbors.numel() // (2 * self._built.source.weights.shape[1]) - 1

    def filter(self, data: Tensor, normalize: bool = False, *, transpose: bool = False) -> Tensor:
        """Filters ``data``, ``(B, C, *S)``, as `permutohedral_filter` does.

        With ``transpose`` it is the adjoint of the same call without it, normalised or not. If the
        lattice has queries, ``data`` then lies on them, ``(B, C, *Q)``, and the result on ``pos``.

        Returns:
            ``(B, C, *S)``, or ``(B, C, *Q)`` at the queries, in the dtype and layout of ``data``.

        Raises:
            TypeError, ValueError: ``data`` does not fit the lattice.

        Examples:
            >>> lattice = torchops.Lattice(torch.randn(1, 2, 50), query=torch.randn(1, 2, 7))
            >>> at_queries = lattice.filter(torch.rand(4, 3, 50))
            >>> at_queries.shape, lattice.filter(at_queries, transpose=True).shape
            (torch.Size([4, 3, 7]), torch.Size([4, 3, 50]))
        """
        if has_subclass(data):
            arguments = {"data": data, "normalize": normalize, "transpose": transpose}
            return call_on_subclasses(self.filter, arguments)
        check_flag("normalize", normalize)
        check_flag("transpose", transpose)
        lattice = self._built.adjoint() if transpose else self._built
        source_name = "query" if transpose and lattice.target is not None else "pos"
        check_channel_first("data", data, "C")
        check_same_points("data", data, source_name, lattice.source.ranks)
        if not (normalize and transpose):
            return filter_on(lattice, data, normalize)

        present = self._built.source.present().to(compute_dtype(data))
        gain = reciprocal_or_zero(filter_on(self._built, present))
        return filter_on(lattice, torch.where(gain > 0, data, 0) * gain).to(data.dtype)

    def __repr__(self) -> str:
        shape = tuple(self._built.source.ranks.shape)
        return f"Lattice(pos_shape={shape}, num_vertices={self.num_vertices})"


def built_within(lattice: Lattice, name: str, logits: Tensor, mask: Tensor | None) -> BuiltLattice:
    """Its value, for logits on its points; built again if it has any point outside `mask`."""
    built = lattice._built
    if built.target is not None:
        raise ValueError(f"{name} must be a Lattice without queries")
    check_same_points("logits", logits, name, built.source.ranks)
    if mask is None:
        return built
    present = built.source.present()[:, 0]
    outside = present & ~mask
    if modes.is_concrete(outside) and not outside.any():
        return built
    assert built.source.pos is not None
    pos_grad = "smooth" if built.smooth else "exact"
    return build_lattice(built.source.pos, present & mask, pos_grad=pos_grad)
