"""One call of a criterion while `torch.compile` or `torch.export` traces it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torchops._harness import modes, private
from torchops.criterion._containers import (
    computed_attributes,
    replace_in_arguments,
    replace_in_result,
    tensors_in,
)
from torchops.criterion._eager_call import EagerCall
from torchops.criterion._scale_grad import Scale, Scaled, is_differentiated, scale_grad

_BEHIND_A_KEPT_WEIGHT = ("_orig", "_g", "_v")  # as pruning, spectral_norm and weight_norm name them
_LISTS_ATTRIBUTES = torch.__version__ >= "2.13"  # An older Dynamo cannot.
_uncompiled: Any = functools.cache(torch.compiler.disable)


def call_traced(
    module: nn.Module | None,
    input_scale: Scale,
    scale: Scale,
    criterion: Callable[..., Any],
    args: Any,
    kwargs: dict[str, Any],
) -> Any:
    """The scales are snapshots, and `scale` is that of the parameters."""
    if not modes.is_compiled():
        # Dynamo met a graph break within the `try` below, and so runs this function as it is. It
        # still compiles the criterion in pieces, but must leave the steps around it alone.
        call = EagerCall(module, input_scale, scale)
        try:
            args, kwargs = _uncompiled(EagerCall.start)(call, args, kwargs)
            result = criterion(*args, **kwargs)
        finally:
            _uncompiled(EagerCall.stop)(call)
        return _uncompiled(EagerCall.finish)(call, result)

    from torchops.criterion._graph_marks import marked_view, scale_other_routes

    places = []
    try:
        # A change that the criterion makes to a parameter would be lost on a copy.
        inputs, views = Scaled(input_scale, scale_grad), Scaled(scale, marked_view)
        args, kwargs = replace_in_arguments(args, kwargs, inputs.of)
        for part in () if module is None else module.modules():
            table = private.parameter_table(part)
            places += [(table, name, p) for name, p in table.items() if p is not None]
        for table, name, parameter in places:
            # A weight that outlasts the call must keep no scale, so it is scaled where it is used.
            if modes.is_exported() or not name.endswith(_BEHIND_A_KEPT_WEIGHT):
                table[name] = views.of(parameter)
        result = criterion(*args, **kwargs)
        parameters = [parameter for _, _, parameter in places if is_differentiated(parameter)]
        if module is None or not parameters:
            return result
        results = tensors_in(result, in_objects=True)
        kept = computed_attributes(module) if _LISTS_ATTRIBUTES else []
        scale_other_routes(results, kept, list(inputs.made.values()), parameters, scale)
        return replace_in_result(result, _copied)
    finally:
        for table, name, parameter in places:
            table[name] = parameter


def _copied(tensor: Tensor) -> Tensor:
    # Compiled code would make a view of a parameter again from the bare one, without the scale.
    return tensor.clone() if tensor.requires_grad else tensor
