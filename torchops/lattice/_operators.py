"""The lattice's operators: schemas, fakes and vmap rules. `_route` names their arguments."""

from typing import Any

import torch
from torch import Tensor

from torchops import _library
from torchops._dtypes import compute_dtype
from torchops.lattice import _batching, _reference
from torchops.lattice._route import FilterCall, Route, empty_channels

_ROUTE = (
    "Tensor source_weights, Tensor target_weights, Tensor corners, Tensor neighbors, "
    "Tensor schedule, bool has_query, bool transpose, float scale"
)


def _with_channels(weights: Tensor, channels: int) -> Tensor:
    return weights.new_empty(weights.shape[0], channels, *weights.shape[2:])


def _fake_build(
    pos: Tensor, mask: Tensor | None, query: Tensor | None, query_mask: Tensor | None, offset: bool
) -> tuple[Tensor, ...]:
    query = pos.new_empty(*pos.shape[:2], 0) if query is None else query
    weights, query_weights = (
        _with_channels(side, pos.shape[1] + 1).to(compute_dtype(pos, query))
        for side in (pos, query)
    )
    dynamic_size = torch.library.get_ctx().new_dynamic_size
    return (
        weights,
        pos.new_empty(pos.shape, dtype=torch.uint8),
        query_weights,
        pos.new_empty(query.shape, dtype=torch.uint8),
        pos.new_empty(weights.numel() + query_weights.numel(), dtype=torch.int32),
        pos.new_empty(dynamic_size(), dtype=torch.int32),
        pos.new_empty(dynamic_size(), dtype=torch.int32),
    )


def _fake_filter(*arguments: Any) -> tuple[Tensor, ...]:
    call = FilterCall(*arguments)
    shape = (*call.data.shape[:2], *call.target_weights.shape[2:])
    kept = torch.library.get_ctx().new_dynamic_size() if call.keep_tables else 0
    return (
        empty_channels(call.data, shape, call.channels_last),
        _with_channels(call.target_weights, int(call.normalize)),
        call.target_weights.new_empty(kept),
    )


def _fake_filter_backward(cotangent: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    route = Route(*arguments[5:13])
    channels_last, for_data, for_source, for_target = arguments[-4:]
    batch, channels = cotangent.shape[:2]
    shape = (batch, channels if for_data else 0, *route.source_weights.shape[2:])
    dims = route.source_weights.shape[1] - 1
    return (
        empty_channels(cotangent, shape, channels_last),
        _with_channels(route.source_weights, dims if for_source else 0),
        _with_channels(route.target_weights, dims if for_target else 0),
    )


def _fake_weight_gradient(cotangent: Tensor, data: Tensor, *route: Any) -> Tensor:
    return data.new_empty(Route(*route).target_weights.shape)


build: Any = _library.define(
    "lattice_build(Tensor pos, Tensor? mask, Tensor? query, Tensor? query_mask, bool offset) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    reference=_reference.build,
    fake=_fake_build,
    vmap=lambda *arguments: _batching.build(build, *arguments),
    waits=True,
)

# Returns the output, the reciprocal of the normaliser, and the blurred tables.
filter: Any = _library.define(
    "lattice_filter(Tensor data, Tensor? source_pos, Tensor? target_pos, Tensor? source_ranks, "
    f"Tensor? target_ranks, {_ROUTE}, bool normalize, bool channels_last, bool smooth, "
    "bool keep_tables) -> (Tensor, Tensor, Tensor)",
    reference=_reference.filter,
    fake=_fake_filter,
    vmap=lambda *arguments: _batching.filter(filter, *arguments),
)

# The whole first-order backward in one call. Other devices compose it from the other operators.
filter_backward: Any = _library.define(
    "lattice_filter_backward(Tensor cotangent, Tensor? data, Tensor gain, Tensor tables, "
    f"Tensor source_ranks, Tensor target_ranks, {_ROUTE}, bool normalize, bool channels_last, "
    "bool for_data, bool for_source, bool for_target) -> (Tensor, Tensor, Tensor)",
    reference=None,
    fake=_fake_filter_backward,
)

# The gradient of <cotangent, unnormalised filter of data> in the target's weights.
weight_gradient: Any = _library.define(
    f"lattice_weight_gradient(Tensor cotangent, Tensor data, {_ROUTE}) -> Tensor",
    reference=_reference.weight_gradient,
    fake=_fake_weight_gradient,
    vmap=lambda *arguments: _batching.weight_gradient(weight_gradient, *arguments),
)
