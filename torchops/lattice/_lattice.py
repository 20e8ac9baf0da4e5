"""`Lattice`: build once, filter many times."""

from typing import Any

import torch
from torch import Tensor

from torchops import _library
from torchops._checks import check_choice, check_flag
from torchops._dtypes import compute_dtype
from torchops.lattice import _arguments, _autograd, _geometry, _operators
from torchops.lattice._route import FilterCall, Structure
from torchops.lattice._snapshot import cut_off, snapshot_of

POS_GRAD_CHOICES = ("exact", "smooth")


def _as_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor.to(dtype)`, less the microseconds that it takes to do nothing."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def build_structure(
    pos: Tensor,
    mask: Tensor | None = None,
    query: Tensor | None = None,
    query_mask: Tensor | None = None,
    offset: bool = True,
) -> Structure:
    pos = _as_dtype(pos.detach(), compute_dtype(pos))
    query = None if query is None else _as_dtype(query.detach(), compute_dtype(query))
    return Structure(*_operators.build(pos, mask, query, query_mask, offset))


def plan_call(
    data: Tensor,
    structure: Structure,
    pos: Tensor | None,
    query: Tensor | None = None,
    *,
    has_query: bool = False,
    scale: float | None = None,
    normalize: bool = False,
    transpose: bool = False,
    smooth: bool = False,
    keep_tables: bool = False,
) -> FilterCall:
    dtype = compute_dtype(data)
    weights = _as_dtype(structure.weights, dtype)
    source: tuple[Tensor | None, Tensor, Tensor] = pos, structure.ranks, weights
    target: tuple[Tensor | None, Tensor, Tensor] = None, source[1], source[2]
    if has_query:
        target = query, structure.query_ranks, _as_dtype(structure.query_weights, dtype)
        if transpose:
            source, target = target, source
    if scale is None:
        scale = _geometry.gaussian_scale(int(structure.ranks.shape[1]))
    channels_last = bool(data.shape[1] > 1 and data.stride(1) == 1 and not data.is_contiguous())
    return FilterCall(
        data,
        source[0],
        target[0],
        source[1],
        target[1],
        source[2],
        target[2],
        structure.corners,
        structure.neighbors,
        structure.schedule,
        has_query,
        bool(transpose),
        scale,
        bool(normalize),
        channels_last,
        smooth,
        keep_tables,
    )


def _expand(tensor: Tensor | None, items: int) -> Any:
    if tensor is None or tensor.shape[0] == items:
        return tensor
    return tensor.expand(items, *tensor.shape[1:])


class Lattice:
    """A permutohedral lattice, built once for filtering many times.

    It keeps the positions as they were when it was built, and passes gradients back to them.
    Learned positions need a new one after each step. Threads may share it. A pickled or deep copy
    is built again from the positions' values.

    Args:
        pos: Positions, ``(B, D, *S)``, or ``(1, D, *S)`` to serve data of any batch size.
        mask, query, query_mask, pos_grad: As in :func:`permutohedral_filter`.

    Raises:
        TypeError, ValueError: As :func:`permutohedral_filter` does.
        RuntimeError: In backward, if the positions need a gradient but have changed since the
            build, or the lattice is a pickled or deep copy.

    Example:
        >>> lattice = torchops.Lattice(torch.randn(1, 5, 32, 32))
        >>> lattice.filter(torch.rand(4, 21, 32, 32), normalize=True).shape
        torch.Size([4, 21, 32, 32])
    """

    _pos: Tensor | None
    _query: Tensor | None
    _masks: list[Tensor] | None = None

    def __init__(
        self,
        pos: Tensor,
        *,
        mask: Tensor | None = None,
        query: Tensor | None = None,
        query_mask: Tensor | None = None,
        pos_grad: str = "exact",
    ) -> None:
        self._build(pos, mask, query, query_mask, pos_grad)
        items = self._structure.ranks.shape[0]
        self._pos = _expand(snapshot_of("pos", pos), items)
        self._query = None if query is None else _expand(snapshot_of("query", query), items)

    def __copy__(self) -> "Lattice":
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        assert self._pos is not None
        # Only the kernels that built a lattice can read it, so it is stored as its arguments.
        if self._masks is None:
            # Kept, as a spawned process gets a handle to their memory, and opens it later.
            weights = self._structure.weights, self._structure.query_weights
            self._masks = [_geometry.presence(side)[:, 0] for side in weights]
        sides = {"pos": self._pos, "query": self._query}
        return {
            "learned": [name for name, t in sides.items() if t is not None and t.requires_grad],
            "pos": self._pos.detach(),
            "mask": self._masks[0],
            "query": None if self._query is None else self._query.detach(),
            "query_mask": None if self._query is None else self._masks[1],
            "pos_grad": "smooth" if self._smooth else "exact",
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name in state.pop("learned", ()):
            state[name] = cut_off(name, state[name])
        self._build(**state)

    def _build(
        self,
        pos: Tensor,
        mask: Tensor | None = None,
        query: Tensor | None = None,
        query_mask: Tensor | None = None,
        pos_grad: str = "exact",
        *,
        offset: bool = True,
        scale: float | None = None,
    ) -> None:
        check_choice("pos_grad", pos_grad, POS_GRAD_CHOICES)
        items = _arguments.check_positions(pos, mask, query, query_mask)
        pos, query = _expand(pos, items), _expand(query, items)
        self._pos, self._query = pos, query
        self._structure = build_structure(
            pos, _expand(mask, items), query, _expand(query_mask, items), offset
        )
        self._has_query = query is not None
        self._smooth = pos_grad == "smooth"
        self._scale = scale

    def _within(self, mask: Tensor) -> "Lattice":
        """This lattice if it has no point outside `mask`, or else a new one without them."""
        present = _geometry.presence(self._structure.weights)[:, 0]
        outside = present & ~mask
        if _library.is_concrete(outside) and not outside.any():
            return self
        assert self._pos is not None
        pos_grad = "smooth" if self._smooth else "exact"
        return TransientLattice(self._pos, mask=present & mask, pos_grad=pos_grad)

    @property
    def num_vertices(self) -> int:
        """The number of lattice vertices, over the whole batch."""
        return self._structure.neighbors.numel() // (2 * self._structure.weights.shape[1]) - 1

    def filter(self, data: Tensor, normalize: bool = False, *, transpose: bool = False) -> Tensor:
        """Filters ``data``, ``(B, C, *S)``, as :func:`permutohedral_filter` does.

        With ``transpose`` it is the adjoint of the same call without it, normalised or not. If the
        lattice has queries, ``data`` then lies on them, ``(B, C, *Q)``, and the result on ``pos``.

        Returns:
            ``(B, C, *S)``, or ``(B, C, *Q)`` at the queries, in the dtype and layout of ``data``.

        Raises:
            TypeError, ValueError: ``data`` does not fit the lattice.

        Example:
            >>> lattice = torchops.Lattice(torch.randn(1, 2, 50), query=torch.randn(1, 2, 7))
            >>> at_queries = lattice.filter(torch.rand(4, 3, 50))
            >>> at_queries.shape, lattice.filter(at_queries, transpose=True).shape
            (torch.Size([4, 3, 7]), torch.Size([4, 3, 50]))
        """
        check_flag("normalize", normalize)
        check_flag("transpose", transpose)
        _arguments.check_channel_first("data", data, "C")
        if transpose and self._has_query:
            _arguments.check_same_points("data", data, "query", self._structure.query_ranks)
        else:
            _arguments.check_same_points("data", data, "pos", self._structure.ranks)
        if not (normalize and transpose):
            return self._run(data, normalize, transpose)

        present = _geometry.presence(self._structure.weights).to(compute_dtype(data))
        gain = _geometry.reciprocal_or_zero(self._run(present, False, False))
        return self._run(torch.where(gain > 0, data, 0) * gain, False, True).to(data.dtype)

    def _run(self, data: Tensor, normalize: bool, transpose: bool) -> Tensor:
        learned = [t is not None and t.requires_grad for t in (self._pos, self._query)]
        call = plan_call(
            data,
            self._structure,
            self._pos,
            self._query,
            has_query=self._has_query,
            scale=self._scale,
            normalize=normalize,
            transpose=transpose,
            smooth=self._smooth,
            keep_tables=torch.is_grad_enabled() and any(learned) and not self._smooth,
        )
        return _autograd.run(call)

    def __repr__(self) -> str:
        shape = tuple(self._structure.ranks.shape)
        return f"Lattice(pos_shape={shape}, num_vertices={self.num_vertices})"


class TransientLattice(Lattice):
    """A lattice for use within one call, which keeps its positions only for their gradients.

    To reproduce other libraries, `offset=False` leaves the lattice on the pixel grid, and `scale`
    replaces the factor applied after a blur of [1/4, 1/2, 1/4] along each axis.
    """

    def __init__(self, pos: Tensor, **options: Any) -> None:
        self._build(pos, **options)
        if not (_library.needs_function(self._pos, self._query) or torch.compiler.is_compiling()):
            self._pos = self._query = None

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("this lattice does not keep its positions, so it cannot be copied")
