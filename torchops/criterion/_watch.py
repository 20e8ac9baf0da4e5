"""Watches the torch operators that a criterion runs, on its own thread.

The criterion holds the real parameters, and each operator is given scaled views of them. A
Function's `apply` is no operator, so its edges are scaled once its result is seen. Its backward is
watched too, since that may run the Module again.
"""

import inspect
import weakref
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.overrides import TorchFunctionMode

from torchops._harness import modes
from torchops._harness.subclasses import is_plain_tensor
from torchops.criterion._containers import Replace, replace_in_result, tensors_in
from torchops.criterion._parameter_edges import Edges, Node, levels_of, nodes_of
from torchops.criterion._scale_grad import view_maker

_DIFFERENTIATING = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
# These ask about the very object, or change it. The last two are how its accumulator is found.
_OF_THE_OBJECT = {
    *("__get__", "__set__", "__delete__", "__hash__", "__repr__", "__format__"),
    *("__deepcopy__", "__reduce_ex__", "__len__", "size", "dim", "numel", "stride", "data_ptr"),
    *("is_contiguous", "is_floating_point", "is_complex", "untyped_storage", "requires_grad_"),
    *("retain_grad", "detach_", "register_hook", "register_post_accumulate_grad_hook"),
    *("view_as", "expand_as"),
}
_KEEPING_WEIGHTS = frozenset(
    f"torch.nn.utils.{name}" for name in ("prune", "parametrize", "weight_norm", "spectral_norm")
)


class Watch(TorchFunctionMode):
    """One stretch of a call: its forward, or a Function's backward, whose upstream are `ends`."""

    def __init__(self, edges: Edges, ends: Collection[Node] = (), pauses: bool = True) -> None:
        super().__init__()
        self.edges, self.ends = edges, ends
        self.pauses = pauses  # whether `autograd.grad` gives the criterion unscaled values
        # Hooks serve neither tangents nor a recorded program.
        self.needs_function = modes.is_transformed() or modes.is_jit_traced()
        self.made: dict[int, tuple[Callable[[], Tensor | None], bool]] = {}  # and if without graph
        self.is_making_weight = False

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if modes.is_compiled() or getattr(function, "__name__", "") in _OF_THE_OBJECT:
            return function(*args, **(kwargs or {}))
        if function in _DIFFERENTIATING:
            return self._differentiate(function, args, kwargs or {})
        self.is_making_weight = self.is_making_weight and _is_making_weight()
        views: dict[int, tuple[Tensor, Tensor]] = {}  # `q is k` must stay so
        substitute = partial(self._substitute, views)
        keywords = {name: _mapped(value, substitute) for name, value in (kwargs or {}).items()}
        result = function(*_mapped(args, substitute), **keywords)
        for tensor, view in views.values():
            if result is view:  # as from a cast that had nothing to do
                return tensor
        if function is Tensor.detach:
            self.edges.detached[id(result)] = result
        _mapped(result, self._note)
        return result

    def finish(self, result: Any, attributes: Collection[Tensor] = ()) -> Any:
        """Scales what is left: below the result, and below whatever the criterion has kept."""
        kept = [
            tensor for reference, _ in self.made.values() if (tensor := reference()) is not None
        ]
        results = tensors_in(result, in_objects=True)
        for tensor in kept:
            self._claim(tensor)
        for tensor in (*kept, *attributes):
            self.edges.check(tensor, self.ends)
        finished = {id(tensor): self.edges.finished(tensor, self.ends) for tensor in results}
        if all(finished[id(tensor)] is tensor for tensor in results):
            return result
        return replace_in_result(result, lambda tensor: finished.get(id(tensor), tensor))

    def _note(self, tensor: Tensor) -> Tensor:
        is_new = tensor.grad_fn is None and not self.is_making_weight
        if is_new or id(tensor) not in self.made or self.made[id(tensor)][0]() is not tensor:
            self.made[id(tensor)] = weakref.ref(tensor), is_new
        return tensor

    def _claim(self, tensor: Tensor) -> None:
        """A tensor that was made here without a graph, and now has a Function's, is its result."""
        if isinstance(node := tensor.grad_fn, FunctionCtx) and id(tensor) in self.made:
            reference, is_new = self.made[id(tensor)]
            if is_new and reference() is tensor:
                self.edges.walk(node, self.ends, is_inside=True)

    def _substitute(self, views: dict[int, tuple[Tensor, Tensor]], tensor: Tensor) -> Tensor:
        if id(tensor) in views:
            return views[id(tensor)][1]
        levels, edges = levels_of(tensor), self.edges
        if not levels:
            return tensor
        self._claim(tensor)
        # The levels of a transform that the criterion itself has begun are a part of its value.
        if not edges.is_from_parameters(levels[0 if self.needs_function else -1], self.ends):
            return tensor
        self.is_making_weight = _is_making_weight()
        # Others will read such a weight, so it is scaled where it is used.
        if self.is_making_weight or not (modes.records_gradients() or self.needs_function):
            return tensor
        if self.needs_function:
            view = view_maker()(tensor, edges.scale)
            edges.end_at(view)
        else:
            view = edges.scaled(tensor, _alias, level=-1)
        views[id(tensor)] = tensor, view
        return view

    def _differentiate(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        edges, was_paused = self.edges, self.edges.is_paused
        _mapped(args[0], self._claim)
        roots = _mapped(args[0], lambda root: edges.finished(root, self.ends))
        edges.is_paused |= self.pauses and function is torch.autograd.grad
        try:
            return function(roots, *args[1:], **kwargs)
        finally:
            edges.is_paused = was_paused


def follow(edges: Edges, function: Node, has_parameters: bool) -> None:
    """Has a Function's backward watched. What it returns for a parameter, its edge scales."""
    if function.name() != "CompiledFunctionBackward":  # that one runs no Module
        # Weak, since a node that held itself would wait for the cycle collector.
        backward = vars(function).get("apply") or partial(_backward, weakref.ref(function))
        function.apply = partial(_watched, edges, has_parameters, backward)


def _backward(reference: Callable[[], Any], *upstream: Any) -> Any:
    function = reference()
    return type(function).apply(function, *upstream)


def _watched(edges: Edges, pauses: bool, backward: Callable[..., Any], *upstream: Any) -> Any:
    watch = Watch(edges, nodes_of(upstream), pauses)
    with watch:
        gradients = backward(*upstream)
    return watch.finish(gradients) if modes.records_gradients() else gradients


def _alias(tensor: Tensor) -> Tensor:
    if is_plain_tensor(tensor):
        return tensor[...]  # unlike `view_as`, this lets a sparse gradient through
    return tensor.view_as(tensor) if tensor.layout == torch.strided else tensor.clone()


def _mapped(value: Any, replace: Replace | Callable[[Tensor], None]) -> Any:
    """Operators take no other containers, and this is quicker than the general search."""
    if isinstance(value, Tensor):
        return replace(value)
    if type(value) is tuple or type(value) is list:
        return type(value)([_mapped(part, replace) for part in value])
    return value


def _is_making_weight() -> bool:
    """Whether pruning or a parametrization is computing a weight, which may outlast the call."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__") not in _KEEPING_WEIGHTS:
        frame = frame.f_back
    return frame is not None
