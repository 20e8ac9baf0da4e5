"""The operators' vmap rules.

A lattice whose positions are mapped is built as one larger batch, and is recognised later by its
mapped `corners`. Otherwise mapped data folds into channels, and anything else runs in a loop.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchops.lattice._route import FLAGS, POSITIONS, ROUTE, FilterCall, Route

Dims = Sequence[int | None]


def _leading(tensor: Tensor, dim: int | None, size: int) -> Tensor:
    return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)


def _into_batch(tensor: Tensor, dim: int | None, size: int) -> Tensor:
    return _leading(tensor, dim, size).flatten(0, 1)


def _in_a_loop(operator: Callable[..., Tensor], size: int, dims: Dims, arguments: Any) -> Tensor:
    def item(index: int) -> list[Any]:
        pairs = zip(arguments, dims, strict=True)
        return [value if dim is None else value.select(dim, index) for value, dim in pairs]

    return torch.stack([operator(*item(index)) for index in range(size)])


def _folded_route(route: Route, dims: Dims, size: int) -> Route:
    tensors = [_into_batch(route[index], dims[index], size) for index in range(3)]  # type: ignore[arg-type]
    return Route(tensors[0], tensors[1], tensors[2], *route[3:])


def _onto_items(values: Tensor, items: int) -> Tensor:
    """(size, B, C, *S) -> (items, channels, *S); a batch on one lattice becomes channels."""
    size, batch = values.shape[:2]
    return values.flatten(0, 1) if size * batch == items else values.flatten(1, 2)


def build(operator: Any, info: Any, dims: Dims, *arguments: Any) -> tuple[Any, Any]:
    size = info.batch_size
    if size == 0:
        raise ValueError("vmap cannot map positions or masks over an axis of size 0")
    folded = [
        None if tensor is None else _into_batch(tensor, dim, size)
        for tensor, dim in zip(arguments[:4], dims[:4], strict=True)
    ]
    *mapped, neighbors, schedule = operator(*folded, arguments[4])
    unfolded = [tensor.unflatten(0, (size, len(tensor) // size)) for tensor in mapped]
    return (*unfolded, neighbors, schedule), (0, 0, 0, 0, 0, None, None)


def filter(operator: Any, info: Any, dims: Dims, *arguments: Any) -> tuple[Any, Any]:
    """Only the first result is kept: under vmap, backward never reads the other two."""
    size = info.batch_size
    call, mapped = FilterCall(*arguments), FilterCall(*dims)  # type: ignore[arg-type]
    data = _leading(call.data, dims[0], size)
    _, batch, channels = data.shape[:3]
    positions = call.part(POSITIONS)

    if mapped.corners is not None:
        route = _folded_route(call.route(), dims[ROUTE], size)
        folded = [
            None if tensor is None else _into_batch(tensor, dim, size)
            for tensor, dim in zip(positions, dims[POSITIONS], strict=True)
        ]
        data = _onto_items(data, len(route.source_weights))
        output = operator(data, *folded, *route, *call.part(FLAGS))[0]
        output = output.reshape(size, batch, channels, *output.shape[2:])
    elif all(dim is None for dim in dims[1:]):
        output = operator(data.movedim(0, 1).flatten(1, 2), *call[1:])[0]
        output = output.unflatten(1, (size, channels)).movedim(1, 0)
    else:
        output = _in_a_loop(lambda *item: operator(*item)[0], size, dims, arguments)
    unused = [torch.empty(0, device=output.device) for _ in range(2)]
    return (output, *unused), (0, None, None)


def weight_gradient(operator: Any, info: Any, dims: Dims, *arguments: Any) -> tuple[Tensor, int]:
    size = info.batch_size
    if dims[4] is None:  # the corners
        return _in_a_loop(operator, size, dims, arguments), 0
    route = _folded_route(Route(*arguments[2:]), dims[2:], size)
    items = len(route.source_weights)
    values = [_onto_items(_leading(arguments[i], dims[i], size), items) for i in range(2)]
    return operator(*values, *route).unflatten(0, (size, items // size)), 0
