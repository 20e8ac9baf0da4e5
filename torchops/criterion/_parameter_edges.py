"""Scales the gradient on edges of a call's graph that lead to a parameter past its scaled view.

They arise where a parameter is read from a list or a closure, by compiled or TorchScript code or
on another thread, or is of a class that gets no view.

The call's graph is bounded by the nodes that scale its inputs and parameters. A node that depends
on one of those is inside the call, so a hook on it touches no other loss. Any other node may be
older than the call, as a cast that autocast has cached is. If it depends on parameters alone, the
edges from inside to it are scaled.
"""

from collections.abc import Hashable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from torchops.criterion._scale_grad import Scale, times

Node = Any  # torch's annotations take `metadata` for a method

# What a node depends on, as bits.
_CALL, _PARAMETER, _OTHER = 1, 2, 4


def nodes_of(tensors: Iterable[Tensor]) -> dict[Tensor, Node]:
    return {t: t.grad_fn or get_gradient_edge(t).node for t in tensors if t.requires_grad}


def functions_within(
    roots: Iterable[Node], boundary: Iterable[Node], key: Hashable
) -> list[Node] | None:
    """The Python Functions between `roots` and `boundary`; None if some path gets past it."""
    seen, functions = set(boundary), []
    pending = [root for root in set(roots) if root not in seen]
    if not all(root.next_functions for root in pending):
        return None
    seen.update(pending)
    while pending:
        node = pending.pop()
        if key in node.metadata:  # an earlier call has been here
            return None
        if isinstance(node, torch.autograd.function.FunctionCtx):
            functions.append(node)
        for source, _ in node.next_functions:
            if source is not None and source not in seen:
                if hasattr(source, "variable"):
                    return None
                seen.add(source)
                pending.append(source)
    return functions


def mark_as_scaled(node: Node, key: Hashable) -> None:
    """Later calls with the same key will not look below it."""
    node.metadata[key] = _OTHER


def mark_as_boundary(node: Node, key: Hashable) -> None:
    """For a key that serves one call only."""
    node.metadata[key] = _CALL


class Edges:
    """Walks one call's graph. What it learns of older nodes stays on them, under `key`."""

    def __init__(
        self,
        boundary: Iterable[Node],
        parameters: dict[int, Tensor],
        scale: Scale,
        key: Hashable,
    ) -> None:
        self.parameters, self.scale, self.key = parameters, scale, key
        # `functional_call` may have put the results of a computation in the parameters' place.
        self.sources = {p.grad_fn: _PARAMETER for p in parameters.values() if p.grad_fn is not None}
        self.sources.update(dict.fromkeys(boundary, _CALL))
        self.has_hooks = False
        self.functions: list[Node] = []  # Python Functions, but for those given a bare parameter

    def scaled(self, result: Tensor, root: Node) -> Tensor:
        """Scales the edges below `result`, whose node is `root`. Returns it, or a copy."""
        self._walk(root)
        if not self._leads_to_parameters(root):
            return result
        result = result.clone()
        assert result.grad_fn is not None
        self._scale(result.grad_fn, [0])
        mark_as_scaled(result.grad_fn, self.key)
        return result

    def _walk(self, root: Node) -> None:
        pending: list[tuple[Node, list[Any] | None]] = [(root, None)]
        while pending:
            node, below = pending.pop()
            if below is not None:
                self._leave(node, below)
            elif node in self.sources:
                continue
            elif not node.next_functions:
                is_parameter = id(getattr(node, "variable", None)) in self.parameters
                self.sources[node] = _PARAMETER if is_parameter else _OTHER
            elif self.key in node.metadata:
                self.sources[node] = node.metadata[self.key]
            else:
                below = [source for source, _ in node.next_functions]
                pending.append((node, below))
                pending.extend((source, None) for source in below if source is not None)

    def _leave(self, node: Node, below: list[Any]) -> None:
        sources = 0
        for source in below:
            sources |= 0 if source is None else self.sources[source]
        if not sources & _CALL:
            self.sources[node] = node.metadata[self.key] = sources
            return
        self.sources[node] = _CALL
        mark_as_scaled(node, self.key)
        places = [i for i, source in enumerate(below) if self._leads_to_parameters(source)]
        if places:
            self._scale(node, places)
        is_function = isinstance(node, torch.autograd.function.FunctionCtx)
        if is_function and (not places or hasattr(node, "run_function")):
            self.functions.append(node)

    def _leads_to_parameters(self, node: Node | None) -> bool:
        sources = 0 if node is None else self.sources[node]
        if sources == _PARAMETER | _OTHER:
            raise ValueError(
                "the criterion reads a tensor that is none of its arguments, and was computed both "
                "from its parameters and from other tensors that require a gradient, so the "
                "parameters' share cannot be scaled; pass that tensor as an argument, and read "
                "parameters as attributes of their Module"
            )
        return sources == _PARAMETER

    def _scale(self, node: Node, places: list[int]) -> None:
        self.has_hooks = True
        node.register_hook(partial(_scale_gradients, places, self.scale))


def _scale_gradients(
    places: list[int], scale: Scale, gradients: Sequence[Tensor | None], _: Any
) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():  # the graph that is being made would lead to the bare parameter
        raise NotImplementedError(
            "with create_graph=True, ScaledCriterion can scale only plain parameters that the "
            "criterion reads as attributes of their Module, not those in a list or in compiled code"
        )
    scaled = list(gradients)
    for place in places:
        gradient = gradients[place]
        scaled[place] = None if gradient is None else times(gradient, scale)
    return tuple(scaled)
