"""The lattice in plain torch: the oracle in tests, and the kernels of devices that have none."""

import math

import torch
from torch import Tensor

from torchops._numerics import compute_dtype, reciprocal_or_zero
from torchops._sums.arguments import MAX_POSITION
from torchops._sums.shapes import empty_channels
from torchops.lattice import _geometry
from torchops.lattice._built import Filtered, Located, Route


def _locate(name: str, pos: Tensor, mask: Tensor | None, offset: bool) -> tuple[Tensor, ...]:
    """Returns the weights, the ranks, and each corner's item and coordinates (-1 if masked)."""
    items, dims, *shape = pos.shape
    present = torch.ones(items, *shape, dtype=torch.bool) if mask is None else mask.cpu()
    present = present.unsqueeze(1)
    pos = torch.where(present, pos.cpu().double(), 0)
    if not pos.isfinite().all():
        raise ValueError(f"{name} must be finite wherever it is not masked")
    if (pos.abs() > MAX_POSITION).any():
        raise ValueError(f"{name} is too large to locate: the limit is 1e11 in magnitude")

    u = _geometry.elevate(pos) + (_geometry.axis_counts(pos) * math.pi).frac() * offset
    falling, order = (u - u.floor()).sort(dim=1, descending=True, stable=True)
    ranks = order.argsort(dim=1)
    has_stepped = ranks.flatten(2)[:, None] < torch.arange(dims + 1).view(-1, 1, 1)
    coordinates = u.floor().long().flatten(2)[:, None] + has_stepped  # (B, D+1, D, N)
    item = torch.arange(items).view(-1, 1, 1, 1).expand_as(coordinates[:, :, :1])
    corners = torch.where(present.flatten(2)[:, None], torch.cat([item, coordinates], dim=2), -1)
    return _geometry.gaps(1.0, falling) * present, ranks.byte(), corners.mT.flatten(0, 2)


def _number(rows: Tensor) -> Tensor:
    """Numbers the distinct rows in ascending order; far quicker than `unique(dim=0)`."""
    numbers = rows.new_zeros(len(rows))
    for column in rows.unbind(1):
        values, digits = column.unique(return_inverse=True)
        numbers = (numbers * len(values) + digits).unique(return_inverse=True)[1]
    return numbers


def _connect(corners: Tensor, dims: int) -> tuple[Tensor, Tensor]:
    """Returns each corner's vertex and each vertex's neighbours. Vertex 0 stands for none."""
    corners = torch.cat([corners.new_full((1, dims + 1), -1), corners])
    numbers = _number(corners)
    count = int(numbers.max()) + 1
    vertices = corners.new_empty(count, dims + 1).index_put_((numbers,), corners)
    steps = torch.cat([torch.eye(dims), torch.ones(1, dims)]).long()
    neighbors = numbers.new_zeros(dims + 1, 2, count)
    for (following, preceding), step in zip(neighbors, steps, strict=True):
        moved = torch.cat([vertices[:, :1], vertices[:, 1:] + step], dim=1)
        here, there = _number(torch.cat([vertices, moved])).split(count)
        following[:] = numbers.new_zeros(2 * count).index_put_((here,), torch.arange(count))[there]
        linked = following.nonzero()[:, 0]
        preceding[following[linked]] = linked
    return numbers[1:], neighbors


def build(
    pos: Tensor,
    mask: Tensor | None,
    query: Tensor | None,
    query_mask: Tensor | None,
    offset: bool,
    pos_name: str,
) -> Located:
    """Works on the CPU, since some devices have no float64. The weights are differentiable."""
    query = pos.new_empty(*pos.shape[:2], 0) if query is None else query
    weights, ranks, corners = _locate(pos_name, pos, mask, offset)
    query_weights, query_ranks, query_corners = _locate("query", query, query_mask, offset)
    vertices, neighbors = _connect(torch.cat([corners, query_corners]), pos.shape[1])
    dtype = compute_dtype(pos, query)
    located = Located(
        weights.to(dtype),
        ranks,
        query_weights.to(dtype),
        query_ranks,
        vertices.int(),
        neighbors.flatten().int(),
        torch.empty(0, dtype=torch.int32),
    )
    return Located(*(tensor.contiguous().to(pos.device) for tensor in located))


def _source_corners(route: Route) -> Tensor:
    """(items, D+1, N)"""
    weights = route.source_weights.flatten(2)
    on_queries = route.has_query and route.transpose
    first = len(route.graph.corners) - weights.numel() if on_queries else 0
    return route.graph.corners[first : first + weights.numel()].view(weights.shape)


def _as_rows(values: Tensor, items: int) -> Tensor:
    """(B, C, *S) -> (items, N, groups, C), where a shared lattice has B groups."""
    groups = len(values) if items == 1 else 1
    return torch.unflatten(values.flatten(2), 0, (groups, items)).permute(1, 3, 0, 2)


def _splat(data: Tensor, route: Route) -> Tensor:
    weights, corners = route.source_weights.flatten(2), _source_corners(route)
    rows = torch.where(corners[:, 0, :, None, None] > 0, _as_rows(data, len(weights)), 0)
    table = rows.new_zeros(len(route.graph.neighbors) // (2 * weights.shape[1]), *rows.shape[2:])
    for weight, vertex in zip(weights.unbind(1), corners.unbind(1), strict=True):
        table.index_add_(0, vertex.flatten(), (rows * weight[..., None, None]).flatten(0, 1))
    return table


def _blur(table: Tensor, route: Route) -> Tensor:
    passes = route.graph.neighbors.view(-1, 2, len(table))
    for following, preceding in passes.flip(0) if route.transpose else passes:
        table = table / 2 + (table[following] + table[preceding]) / 4
    return table * route.graph.scale


def _slice(table: Tensor, route: Route) -> Tensor:
    weights, corners = route.target_weights.flatten(2), _source_corners(route.adjoint())
    rows = table.new_zeros(())
    for weight, vertex in zip(weights.unbind(1), corners.unbind(1), strict=True):
        rows = rows + table[vertex] * weight[..., None, None]
    return torch.unflatten(
        rows.permute(2, 0, 3, 1).flatten(0, 1), 2, route.target_weights.shape[2:]
    )


def filter(data: Tensor, route: Route, normalize: bool, channels_last: bool = False) -> Filtered:
    """The gain and the tables serve the native backward, so they hold nothing here."""
    values = data.to(route.source_weights.dtype)
    if normalize:
        values = torch.cat([values, values.new_ones(len(data), 1, *data.shape[2:])], dim=1)
    values = _slice(_blur(_splat(values, route), route), route)
    if normalize:
        values = values[:, :-1] * reciprocal_or_zero(values[:, -1:])
    output = empty_channels(data, values.shape, channels_last).copy_(values)
    gain = values.new_zeros(route.items(), int(normalize), *values.shape[2:])
    return Filtered(output, gain, values.new_empty(0))


def weight_gradient(cotangent: Tensor, data: Tensor, route: Route) -> Tensor:
    table = _blur(_splat(data, route), route)
    corners = _source_corners(route.adjoint())
    rows = _as_rows(cotangent, len(corners))
    dots = torch.stack([(rows * table[vertex]).sum((2, 3)) for vertex in corners.unbind(1)], dim=1)
    return torch.where(corners > 0, dots, 0).view(route.target_weights.shape)
