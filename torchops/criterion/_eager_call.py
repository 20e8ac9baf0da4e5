"""One call of a criterion, outside compiled code.

Parameters that are read as attributes become scaled views, which serve derivatives of every order.
Afterwards, the call's graph shows whatever reached them by another route.
"""

import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchops import _library
from torchops.criterion import _parameter_tables
from torchops.criterion._containers import (
    Replace,
    replace_in_arguments,
    replace_in_result,
    tensors_in,
)
from torchops.criterion._parameter_edges import (
    Edges,
    Node,
    functions_within,
    mark_as_scaled,
    nodes_of,
)
from torchops.criterion._scale_grad import Scale, Scaled, is_differentiated, view_maker


class EagerCall:
    """`start`, call the criterion, `stop` whatever happens, then `finish`. Scales are snapshots."""

    def __init__(
        self, wrapper: nn.Module, module: nn.Module | None, input_scale: Scale, scale: Scale
    ) -> None:
        self.wrapper, self.input_scale, self.scale = weakref.ref(wrapper), input_scale, scale
        self.module = None if isinstance(scale, float) and scale == 1 else module
        self.is_transformed, self.make_view = _library.is_transformed(), view_maker()
        self.attached: list[nn.Module] = []
        self.parameters: dict[int, Tensor] = {}  # by id, which is quicker than a tensor's hash
        self.views: dict[int, tuple[Tensor, Tensor]] = {}  # by id: what was read, and its view
        self.addresses: list[tuple[Tensor, Tensor, int]] = []
        self.boundary: list[Node] = []
        self.mode: Any = None
        self.has_read_without_gradient = False

    def start(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """Returns the arguments for the criterion."""
        inputs = Scaled(self.input_scale, self.make_view)
        arguments = replace_in_arguments(args, kwargs, inputs.of)
        if self.module is not None:
            for input in inputs.made.values():
                self._end_graph_at(input)
            self.attached = _parameter_tables.attach(self, self.module.modules())
            if self.attached and self.is_transformed:
                self.mode = _Substituting(self._substitute_if_parameter)
                self.mode.__enter__()
        return arguments

    def stop(self) -> None:
        if self.mode is not None:
            self.mode.__exit__(None, None, None)
            self.mode = None
        if self.attached:
            self._detach(self.attached)

    def finish(self, result: Any) -> Any:
        if self.module is None or self.is_transformed:
            return result
        # A Module may make its parameters in its first call.
        if not self.parameters and next(self.module.parameters(), None) is None:
            return result
        return self._scale_other_routes(result)

    def substitute(self, parameter: Tensor) -> Tensor:
        if not is_differentiated(parameter):
            self.has_read_without_gradient |= parameter.requires_grad
            return parameter
        if id(parameter) in self.views:
            return self.views[id(parameter)][1]
        # FSDP and lazy Modules must find the very objects that they put there.
        if not _library.is_plain_tensor(parameter):
            return parameter
        view = self.make_view(parameter, self.scale)
        self.views[id(parameter)] = self.views[id(view)] = parameter, view
        self._end_graph_at(view)
        if type(parameter) in (nn.Parameter, Tensor) and not self.is_transformed:
            self.addresses.append((parameter, view, parameter.data_ptr()))
        return view

    def _substitute_if_parameter(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self.parameters:
            return tensor
        # This cast returns its input, or the substitute of a wrapper around this one.
        return self.substitute(tensor.to(tensor.dtype))

    def _end_graph_at(self, scaled: Tensor) -> None:
        if (node := scaled.grad_fn) is not None:
            self.boundary.append(node)
            mark_as_scaled(node, self.wrapper)

    def _detach(self, modules: list[nn.Module]) -> None:
        _parameter_tables.detach(self, modules)
        while self.addresses:
            parameter, view, address = self.addresses.pop()
            if view.data_ptr() != address == parameter.data_ptr():
                parameter.data = view.data  # the criterion has assigned to `.data`

    def _scale_other_routes(self, result: Any, inputs: Iterable[Tensor] = ()) -> Any:
        """`inputs` are further tensors at which the graph ends."""
        assert self.module is not None
        roots = nodes_of(tensors_in(result, in_objects=True))
        boundary = [*self.boundary, *nodes_of(inputs).values()]
        functions = functions_within(roots.values(), boundary, self.wrapper)
        if functions is None:
            if not inputs:  # the call may have added some; running it again adds none
                self.parameters.update((id(p), p) for p in self.module.parameters())
            edges = Edges(boundary, self.parameters, self.scale, self.wrapper)
            scaled = {tensor: edges.scaled(tensor, root) for tensor, root in roots.items()}
            result = replace_in_result(result, lambda tensor: scaled.get(tensor, tensor))
            functions = edges.functions
        for function in functions:
            self._follow_into_backward(function)
        return result

    def _follow_into_backward(self, function: Any) -> None:
        """A Function may run the Module again in backward, and only then build its graph."""
        if hasattr(function, "run_function"):  # reentrant checkpointing: torch's, and its kin
            function.run_function = partial(self._recompute, function.run_function)
        elif _library.is_users_function(function):
            # Weak, since a node that held itself would wait for the cycle collector.
            backward = vars(function).get("apply") or partial(_backward, weakref.ref(function))
            function.apply = partial(self._with_views, backward)

    def _recompute(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self._scale_other_routes(run(*args, **kwargs), tensors_in((args, kwargs)))

    def _with_views(self, backward: Callable[..., Any], *upstream: Any) -> Any:
        # Its forward ran without gradients, so if no such read was seen, it reads no attribute.
        modules = self.attached if self.has_read_without_gradient else []
        attached = _parameter_tables.attach(self, modules)
        try:
            with _Substituting(self._substitute_if_parameter):
                return backward(*upstream)
        finally:
            self._detach(attached)


def _backward(reference: Callable[[], Any], *upstream: Any) -> Any:
    function = reference()
    return type(function).apply(function, *upstream)


class _Substituting(TorchFunctionMode):
    """Catches parameters on their way into torch, where no graph can be inspected afterwards."""

    def __init__(self, substitute: Replace) -> None:
        super().__init__()
        self.substitute = substitute

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if torch.is_grad_enabled() or _library.is_transformed():
            args, kwargs = replace_in_arguments(args, kwargs or {}, self.substitute)
        return function(*args, **(kwargs or {}))
