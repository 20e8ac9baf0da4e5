"""Steps that read the autograd graph. Like `_harness.dynamo`, it is imported only while tracing."""

import torch
from torch import Tensor

from torchops._harness import modes
from torchops.criterion._parameter_edges import Edges, mark_as_inside
from torchops.criterion._scale_grad import Scale, view_maker


# The compiler runs these two on stand-ins that have a graph. The snapshot, which is a tensor of
# this call's own, is the key of their marks on it.
@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def marked_view(parameter: Tensor, scale: Scale) -> Tensor:
    view = view_maker()(parameter, scale)
    if view.grad_fn is not None:
        mark_as_inside(view.grad_fn, scale)
    return view


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def scale_other_routes(
    results: list[Tensor],
    kept: list[Tensor],
    inputs: list[Tensor],
    parameters: list[Tensor],
    scale: Scale,
) -> None:
    """The hooks are traced with the rest of backward. An exported program would lose them."""
    edges = Edges(parameters, scale, key=scale)
    for input in inputs:
        edges.end_at(input)
    try:
        for tensor in kept:
            edges.check(tensor)
        needs_eager = any(edges.finished(tensor) is not tensor for tensor in results)
    except ValueError:  # an eager call knows more of what the criterion itself has computed
        needs_eager = True
    if needs_eager or (edges.has_hooks and modes.is_exported()):
        # To Dynamo, this kind of error is a graph break.
        raise NotImplementedError(
            "ScaledCriterion can put this criterion in one graph only if it reads its parameters "
            "as attributes of their Module, not from a list or a closure"
        )
