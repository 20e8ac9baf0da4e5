"""One call of a criterion, outside compiled code."""

from collections.abc import Generator
from contextlib import ExitStack
from types import GeneratorType
from typing import Any

from torch import Tensor, nn

from torchops._harness import modes, private
from torchops.criterion import _parameter_tables
from torchops.criterion._attention import inference_paths_kept
from torchops.criterion._containers import computed_attributes, replace_in_arguments
from torchops.criterion._parameter_edges import Edges
from torchops.criterion._scale_grad import Scale, Scaled, view_maker
from torchops.criterion._watch import Watch, follow


class EagerCall:
    """`start`, call the criterion, `stop` whatever happens, then `finish`. Scales are snapshots."""

    def __init__(self, module: nn.Module | None, input_scale: Scale, scale: Scale) -> None:
        self.module = None if isinstance(scale, float) and scale == 1 else module
        self.scale, self.inputs = scale, Scaled(input_scale, view_maker())
        self.watch: Watch | None = None
        self.undo = ExitStack()

    def start(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """Returns the arguments for the criterion."""
        parameters = [] if self.module is None else list(self.module.parameters())
        if any(parameter.requires_grad or modes.is_transformed() for parameter in parameters):
            self.watch = Watch(Edges(parameters, self.scale, follow))
        arguments = replace_in_arguments(args, kwargs, self._scaled_input)
        self._enter()
        return arguments

    def stop(self) -> None:
        self.undo.close()

    def finish(self, result: Any) -> Any:
        if self.module is None:
            return result
        known = {} if self.watch is None else self.watch.edges.parameters
        if self.watch is not None:
            result = _finished(self.watch, result, self.module)
        # A Module may make its parameters in its first call.
        late = [p for p in self.module.parameters() if p.requires_grad and id(p) not in known]
        if late:
            edges = Edges(late, self.scale, follow)
            for input in self.inputs.made.values():
                edges.end_at(input)
            result = _finished(Watch(edges), result, self.module)
        if self.watch is not None and isinstance(result, (GeneratorType, map)):
            return self._stepwise(self.watch, result)
        return result

    def _scaled_input(self, tensor: Tensor) -> Tensor:
        scaled = self.inputs.of(tensor)
        if self.watch is not None and scaled is not tensor:
            self.watch.edges.end_at(scaled)
        return scaled

    def _enter(self) -> None:
        if self.module is None or self.watch is None:
            return
        edges, modules = self.watch.edges, list(self.module.modules())
        if modes.is_transformed():
            self._replace_lent_tensors(edges, modules)
        attached = _parameter_tables.attach(edges.adopt, modules)
        self.undo.callback(_parameter_tables.detach, edges.adopt, attached)
        self.undo.enter_context(inference_paths_kept(modules))
        self.undo.enter_context(self.watch)

    def _replace_lent_tensors(self, edges: Edges, modules: list[nn.Module]) -> None:
        """Those that `functional_call` has put there may have tangents, which leave no graph."""
        views = Scaled(self.scale, view_maker())
        for table in map(private.parameter_table, modules):
            for name, tensor in list(table.items()) if isinstance(table, dict) else ():
                is_lent = tensor is not None and not isinstance(tensor, nn.Parameter)
                if is_lent and (view := views.of(tensor)) is not tensor:
                    edges.end_at(view)
                    self.undo.callback(dict.__setitem__, table, name, tensor)
                    dict.__setitem__(table, name, view)

    def _stepwise(self, watch: Watch, steps: Any) -> Generator[Any, Any, Any]:
        """A generator does its work as it is read."""
        sent = None
        while True:
            try:
                self._enter()
                step = next(steps) if sent is None else steps.send(sent)
            except StopIteration as end:
                return end.value
            finally:
                self.stop()
            sent = yield watch.finish(step)


def _finished(watch: Watch, result: Any, module: nn.Module) -> Any:
    result = watch.finish(result, computed_attributes(module))
    watch.edges.span.close()
    return result
