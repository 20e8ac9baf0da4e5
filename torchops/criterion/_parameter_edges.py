"""Scales the gradient on the edges that lead from one call's graph to the parameters.

A node is inside the call if it is known to be, or depends on one that is, so a hook on it touches
no other loss. Any other node may be shared, as a cast that autocast has cached is. If it depends on
parameters alone, the edges from inside to it are scaled.
"""

import itertools
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.autograd.graph import get_gradient_edge

from torchops._harness import modes
from torchops.criterion._scale_grad import Scale, times

Node = Any  # torch's annotations take `metadata` for a method

# What a node depends on, as bits. The last is an edge from inside to parameters and others at once.
_CALL, _PARAMETER, _OTHER, _INSEPARABLE = 1, 2, 4, 8

_clock = itertools.count()


class Span:
    """When a call ran. It is the key of that call's marks on the nodes."""

    def __init__(self) -> None:
        self.start, self.end = next(_clock), math.inf

    def close(self) -> None:
        self.end = next(_clock)


def levels_of(tensor: Tensor) -> list[Tensor]:
    """It and the tensors that `torch.func` has wrapped in it, as far as they have a graph."""
    inner = torch.func.debug_unwrap(tensor, recurse=False)
    below = [] if inner is tensor else levels_of(inner)
    return [tensor, *below] if tensor.requires_grad else below


def nodes_of(tensors: Iterable[Any]) -> set[Node]:
    levels = [level for t in tensors if isinstance(t, Tensor) for level in levels_of(t)]
    return {t.grad_fn or get_gradient_edge(t).node for t in levels}


def mark_as_inside(node: Node, key: Hashable) -> None:
    node.metadata[key] = _CALL


class Edges:
    """Walks one call's graph, each node once. The hooks hold this, so it holds none of their nodes.

    `follow` gets each Python Function inside, and whether that was handed a parameter.
    """

    def __init__(
        self,
        parameters: Iterable[Tensor],
        scale: Scale,
        follow: Callable[["Edges", Node, bool], None] | None = None,
        key: Hashable = None,
    ) -> None:
        self.scale, self.follow, self.span = scale, follow, Span()
        self.key = self.span if key is None else key
        self.parameters: dict[int, Tensor] = {}  # by id, which is quicker than a tensor's hash
        self.computed: set[Node] = set()  # `functional_call` puts any tensor in a parameter's place
        # By id. What depends on one is inside, as the graph that a checkpoint recomputes is.
        self.detached: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        for parameter in parameters:
            self._add(parameter)
        # Later calls with these parameters reuse the marks, and so skip old recurrent state.
        self.shared_key = hash(tuple(self.parameters))
        self.has_hooks = self.is_paused = False

    def _add(self, parameter: Tensor) -> None:
        for level in (parameter, *levels_of(parameter)):
            self.parameters[id(level)] = level
            if level.grad_fn is not None:
                self.computed.add(level.grad_fn)

    def adopt(self, parameter: Tensor) -> None:
        """Takes in one that is put in the Module during the call, unless the call computed it."""
        if parameter.grad_fn is None or not self.walk(parameter.grad_fn) & _CALL:
            self._add(parameter)

    def end_at(self, scaled: Tensor) -> None:
        """Notes a tensor of the call's own whose gradient is scaled already."""
        for level in levels_of(scaled):
            if level.grad_fn is not None:
                self._mark(level.grad_fn, _CALL)

    def is_from_parameters(self, tensor: Tensor, ends: Collection[Node] = ()) -> bool:
        """Whether it is a parameter, or was computed from those alone, and nothing scales it."""
        node = tensor.grad_fn
        if node is not None:
            return self.walk(node, ends) == _PARAMETER
        return id(tensor) in self.parameters and not (ends and nodes_of([tensor]) & set(ends))

    def scaled(self, tensor: Tensor, make: Callable[[Tensor], Tensor], level: int = 0) -> Tensor:
        """`make(tensor)`, a view or a copy, with its gradient scaled at that level."""
        result = make(tensor)
        node = levels_of(result)[level].grad_fn
        self._scale(node, [0])
        self._mark(node, _CALL)
        return result

    def finished(self, result: Tensor, ends: Collection[Node] = ()) -> Tensor:
        """Scales the edges below a tensor that leaves the call. Returns it, or a copy."""
        self.check(result, ends)
        levels = levels_of(result)
        if levels and levels[0].grad_fn is not None:
            _refuse_if(self.walk(levels[0].grad_fn, ends) == _PARAMETER | _OTHER)
        if levels and self.is_from_parameters(levels[0], ends):
            return self.scaled(result, torch.clone)
        return result

    def check(self, kept: Tensor, ends: Collection[Node] = ()) -> None:
        """Scales the edges below a tensor that cannot be replaced."""
        for level in levels_of(kept)[:1]:
            if level.grad_fn is not None:
                _refuse_if(self.walk(level.grad_fn, ends) & _INSEPARABLE != 0)

    def walk(self, root: Node, ends: Collection[Node] = (), is_inside: bool = False) -> int:
        """What `root` depends on. `ends` count as inside, and what is below them does not."""
        known: dict[Node, int] = {None: 0}
        pending: list[tuple[Node, list[Node] | None]] = [(root, None)]
        while pending:
            node, below = pending.pop()
            if below is not None:
                known[node] = self._leave(
                    node, [known[n] for n in below], is_inside and not pending
                )
            elif node in known:
                continue
            elif (sources := _CALL if node in ends else self._recall(node)) is not None:
                known[node] = sources
            else:
                below = [source for source, _ in node.next_functions]
                pending.append((node, below))
                pending.extend((source, None) for source in below)
        return known[root]

    def _recall(self, node: Node) -> int | None:
        if node in self.computed:
            return _PARAMETER
        if not node.next_functions:
            leaf = id(getattr(node, "variable", None))
            if leaf in self.parameters:
                return _PARAMETER
            return _CALL if leaf in self.detached else _OTHER
        marks = node.metadata
        sources: int | None = marks.get(self.key)
        if sources is None and self.shared_key in marks:
            earlier, span = marks[self.shared_key]
            if span.end < self.span.start:  # a call around or within this one scales as well
                return _OTHER if earlier & _CALL else int(earlier)
        return sources

    def _mark(self, node: Node, sources: int) -> None:
        node.metadata.update({self.key: sources, self.shared_key: (sources, self.span)})

    def _leave(self, node: Node, below: list[int], is_inside: bool) -> int:
        sources = _CALL if is_inside else 0
        for source in below:
            sources |= source
        if sources & _CALL:
            sources = _CALL | (
                _INSEPARABLE if _PARAMETER | _OTHER in below else sources & _INSEPARABLE
            )
            places = [place for place, source in enumerate(below) if source == _PARAMETER]
            if places:
                self._scale(node, places)
            if self.follow is not None and isinstance(node, FunctionCtx):
                self.follow(self, node, bool(places))
        self._mark(node, sources)
        return sources

    def _scale(self, node: Node, places: list[int]) -> None:
        self.has_hooks = True
        node.register_hook(partial(self._scale_gradients, places))

    def _scale_gradients(
        self, places: list[int], gradients: Sequence[Tensor | None], upstream: Any
    ) -> tuple[Tensor | None, ...]:
        scaled = list(gradients)
        if modes.records_gradients():  # the graph that the node has just made is the call's too
            ends = nodes_of(upstream)
            scaled = [None if g is None else self.finished(g, ends) for g in scaled]
        for place in () if self.is_paused else places:
            gradient = scaled[place]
            scaled[place] = None if gradient is None else times(gradient, self.scale)
        return tuple(scaled)


def _refuse_if(is_inseparable: bool) -> None:
    if is_inseparable:
        raise ValueError(
            "the criterion reads a tensor that is none of its arguments, and was computed both "
            "from its parameters and from other tensors that require a gradient, so the "
            "parameters' share cannot be scaled; pass that tensor as an argument"
        )
