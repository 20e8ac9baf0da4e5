"""What the vmap rules share.

A lattice whose positions are mapped is built as one larger batch, and is recognised later by its
mapped `corners`. Otherwise mapped data folds into channels, and anything else runs in a loop.
"""

from collections.abc import Callable
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from torchops._sums.shapes import leading
from torchops.lattice._built import Graph


def into_batch(value: Any, dims: Any, size: int) -> Any:
    """Any named value, with the mapped axis folded into each tensor's first."""
    if isinstance(value, Graph):
        return value._replace(corners=into_batch(value.corners, dims.corners, size))
    if isinstance(value, tuple):
        return type(value)(*map(into_batch, value, dims or repeat(None), repeat(size)))
    return leading(value, dims, size).flatten(0, 1) if isinstance(value, Tensor) else value


def onto_items(values: Tensor, items: int) -> Tensor:
    """(size, B, C, *S) -> (items, channels, *S); a batch on one lattice becomes channels."""
    size, batch = values.shape[:2]
    return values.flatten(0, 1) if size * batch == items else values.flatten(1, 2)


def in_a_loop(run: Callable[[Any], Tensor], inputs: Any, dims: Any, size: int) -> Tensor:
    return torch.stack([run(_item(inputs, dims, index)) for index in range(size)])


def mapped_filter(
    run: Callable[[Any], Tensor], inputs: Any, dims: Any, size: int, lattice_field: str
) -> Tensor:
    """`inputs` have `data`, and a `BuiltLattice` or a `Route`. The mapped axis comes first."""
    lattice, lattice_dims = getattr(inputs, lattice_field), getattr(dims, lattice_field)
    data = leading(inputs.data, dims.data, size)
    _, batch, channels = data.shape[:3]
    if lattice_dims.graph.corners is not None:
        lattice = into_batch(lattice, lattice_dims, size)
        data = onto_items(data, lattice.items())
        output = run(inputs._replace(data=data, **{lattice_field: lattice}))
        return output.reshape(size, batch, channels, *output.shape[2:])
    if _is_mapped(lattice_dims):
        return in_a_loop(run, inputs, dims, size)
    output = run(inputs._replace(data=data.movedim(0, 1).flatten(1, 2)))
    return torch.unflatten(output, 1, (size, channels)).movedim(1, 0)


def _item(value: Any, dims: Any, index: int) -> Any:
    if not isinstance(dims, tuple):
        return value if dims is None else value.select(dims, index)
    return type(value)(*map(_item, value, dims, repeat(index)))


def _is_mapped(dims: Any) -> bool:
    return any(map(_is_mapped, dims)) if isinstance(dims, tuple) else dims is not None
