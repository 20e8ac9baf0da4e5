"""One call of a criterion while `torch.compile` or `torch.export` traces it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torchops import _library
from torchops.criterion._containers import replace_in_arguments, replace_in_result, tensors_in
from torchops.criterion._eager_call import EagerCall
from torchops.criterion._parameter_edges import Edges, mark_as_inside
from torchops.criterion._scale_grad import Scale, Scaled, scale_grad, view_maker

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
    if not torch.compiler.is_compiling():
        # Dynamo met a graph break within the `try` below, and so runs this function as it is. It
        # still compiles the criterion in pieces, but must leave the steps around it alone.
        call = EagerCall(module, input_scale, scale)
        try:
            args, kwargs = _uncompiled(EagerCall.start)(call, args, kwargs)
            result = criterion(*args, **kwargs)
        finally:
            _uncompiled(EagerCall.stop)(call)
        return _uncompiled(EagerCall.finish)(call, result)

    places = []
    try:
        # A change that the criterion makes to a parameter would be lost on a copy.
        inputs, views = Scaled(input_scale, scale_grad), Scaled(scale, _marked_view)
        args, kwargs = replace_in_arguments(args, kwargs, inputs.of)
        for part in () if module is None else module.modules():
            table = _library.parameter_table(part)
            places += [(table, name, p) for name, p in table.items() if p is not None]
        for table, name, parameter in places:
            table[name] = views.of(parameter)
        result = criterion(*args, **kwargs)
        if not views.made:
            return result
        results = tensors_in(result, in_objects=True)
        _scale_other_routes(results, list(inputs.made.values()), list(views.made), scale)
        return replace_in_result(result, _copied)
    finally:
        for table, name, parameter in places:
            table[name] = parameter


# The compiler runs these two on stand-ins that have a graph. The snapshot, which is a tensor of
# this call's own, is the key of their marks on it.
@_library.traceable
def _marked_view(parameter: Tensor, scale: Scale) -> Tensor:
    view = view_maker()(parameter, scale)
    if view.grad_fn is not None:
        mark_as_inside(view.grad_fn, scale)
    return view


@_library.traceable
def _scale_other_routes(
    results: list[Tensor], inputs: list[Tensor], parameters: list[Tensor], scale: Scale
) -> None:
    """The hooks are traced with the rest of backward. An exported program would lose them."""
    edges = Edges(parameters, scale, key=scale)
    for input in inputs:
        edges.end_at(input)
    try:
        needs_eager = any(edges.finished(tensor) is not tensor for tensor in results)
    except ValueError:  # an eager call knows more of what the criterion itself has computed
        needs_eager = True
    if needs_eager or (edges.has_hooks and torch.compiler.is_exporting()):
        # To Dynamo, this kind of error is a graph break.
        raise NotImplementedError(
            "ScaledCriterion can put this criterion in one graph only if it reads its parameters "
            "as attributes of their Module, not from a list or a closure"
        )


def _copied(tensor: Tensor) -> Tensor:
    # Compiled code would make a view of a parameter again from the bare one, without the scale.
    return tensor.clone() if tensor.requires_grad else tensor
