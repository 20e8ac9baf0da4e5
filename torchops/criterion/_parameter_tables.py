"""Tells a call of the parameters that are put in its Module meanwhile, as FSDP's hooks do.

A Module keeps its parameters in a dict. For the length of a call, that dict gives way to one that
reports what is stored in it.
"""

import inspect
import threading
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from torchops._harness import modes, private

_lock = threading.Lock()

Listener = Callable[[Tensor], None]


class _Table(dict[str, Any]):
    original: dict[str, Any]
    listeners: tuple[Listener, ...] = ()

    def __setitem__(self, name: str, parameter: Any) -> None:
        super().__setitem__(name, parameter)
        if parameter is not None and not modes.is_compiled():
            frame: Any = inspect.currentframe()
            caller, frame = frame.f_back.f_globals.get("__name__", ""), None
            # What `functional_call` lends to a Module is not its own.
            for listener in () if caller.startswith("torch.nn.utils.") else self.listeners:
                listener(parameter)

    def __reduce__(self) -> Any:  # a Module that is copied or pickled meanwhile is an ordinary one
        return dict, (dict(self),)


def attach(listener: Listener, modules: Iterable[nn.Module]) -> list[nn.Module]:
    """Returns the modules to `detach` from."""
    attached = []
    with _lock:
        for module in modules:
            table = private.parameter_table(module)
            if isinstance(table, dict) and table:  # TorchScript keeps its parameters in C++
                if not isinstance(table, _Table):
                    original, table = table, _Table(table)
                    table.original = original
                    private.set_parameter_table(module, table)
                table.listeners += (listener,)
                attached.append(module)
    return attached


def detach(listener: Listener, modules: Iterable[nn.Module]) -> None:
    with _lock:
        for module in modules:
            table = private.parameter_table(module)
            table.listeners = tuple(other for other in table.listeners if other != listener)
            if not table.listeners:
                table.original.update(table)
                for name in table.original.keys() - table.keys():
                    del table.original[name]
                private.set_parameter_table(module, table.original)
