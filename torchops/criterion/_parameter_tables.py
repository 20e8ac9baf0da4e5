"""Lets one thread see substitutes for a Module's parameters, while the others see the real ones.

A Module keeps its parameters in a dict. For the length of a call, that dict gives way to one that
asks who is reading. Substitutes are made when they are read, so a parameter that a hook puts there
in the meantime, as FSDP's do, gets one too.
"""

import threading
from collections.abc import Iterable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from torchops import _library

_lock = threading.Lock()


class Reader(Protocol):
    parameters: dict[int, Tensor]  # by id, all that have been in the tables

    def substitute(self, parameter: Tensor) -> Tensor: ...


class _Table(dict[str, Any]):
    original: dict[str, Any]
    readers: tuple[tuple[int, Reader], ...] = ()  # with their threads, the outermost call first

    def __getitem__(self, name: str) -> Any:
        parameter = dict.__getitem__(self, name)
        if parameter is not None and not torch.compiler.is_compiling():
            for thread, reader in self.readers:
                if thread == threading.get_ident():
                    parameter = reader.substitute(parameter)
        return parameter

    def __setitem__(self, name: str, parameter: Any) -> None:
        super().__setitem__(name, parameter)
        if parameter is not None and not torch.compiler.is_compiling():
            for _, reader in self.readers:
                reader.parameters[id(parameter)] = parameter

    def items(self) -> Any:
        return {name: self[name] for name in self}.items()

    def values(self) -> Any:
        return {name: self[name] for name in self}.values()

    def __reduce__(self) -> Any:  # a Module that is copied or pickled meanwhile is an ordinary one
        return dict, (dict(self),)


def attach(reader: Reader, modules: Iterable[nn.Module]) -> list[nn.Module]:
    """Returns the modules to `detach` from, on the same thread."""
    entry, attached = (threading.get_ident(), reader), []
    with _lock:
        for module in modules:
            table = _library.parameter_table(module)
            if not isinstance(table, dict):  # TorchScript reads its parameters in C++
                reader.parameters.update((id(p), p) for p in module.parameters(recurse=False))
            elif table:
                if not isinstance(table, _Table):
                    original, table = table, _Table(table)
                    table.original = original
                    _library.set_parameter_table(module, table)
                table.readers += (entry,)
                for parameter in dict.values(table):
                    if parameter is not None:
                        reader.parameters[id(parameter)] = parameter
                attached.append(module)
    return attached


def detach(reader: Reader, modules: Iterable[nn.Module]) -> None:
    entry = (threading.get_ident(), reader)
    with _lock:
        for module in modules:
            table = _library.parameter_table(module)
            place = table.readers.index(entry)
            table.readers = table.readers[:place] + table.readers[place + 1 :]
            if not table.readers:
                table.original.update(dict.items(table))
                if len(table.original) != len(table):
                    for name in table.original.keys() - table.keys():
                        del table.original[name]
                _library.set_parameter_table(module, table.original)
