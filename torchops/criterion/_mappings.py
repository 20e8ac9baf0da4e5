"""Mappings that are no dict. Reading an item may be costly, so only the criterion reads any."""

import functools
from collections import ChainMap, UserDict
from collections.abc import Callable, Mapping
from types import MemberDescriptorType
from typing import Any

from torch import Tensor


def attributes_of(value: Any) -> dict[str, Any]:
    return {**getattr(value, "__dict__", {}), **_slots_of(value)}


def _slots_of(value: Any) -> dict[str, Any]:
    if not hasattr(value, "__slots__"):
        return {}
    return {
        name: getattr(value, name)
        for kind in type(value).__mro__
        if kind.__dict__.get("__slots__")
        for name, member in kind.__dict__.items()
        if isinstance(member, MemberDescriptorType) and hasattr(value, name)
    }


def computes_its_values(mapping: Mapping[Any, Any]) -> bool:
    """Whether they come from somewhere else than its attributes, as far as those show."""
    if isinstance(mapping, (UserDict, ChainMap)):
        return False
    for kept in attributes_of(mapping).values():
        is_collection = isinstance(kept, (dict, list, tuple))
        parts = list(kept.values()) if isinstance(kept, dict) else kept if is_collection else [kept]
        if any(isinstance(part, Tensor) and part.requires_grad for part in parts):
            return False
        # A list may be of keys. Weak references and deferred values are callable.
        if isinstance(kept, dict) and len(kept) == len(mapping) and not any(map(callable, parts)):
            return False
    return True


def with_reads_replaced(mapping: Any, replace: Callable[[Any], Any]) -> Any:
    """An instance of a subclass, with the same state, whose items pass through `replace`."""
    result: Any = object.__new__(_reading_class(type(mapping)))  # type: ignore[arg-type]
    if hasattr(mapping, "__dict__"):
        object.__setattr__(result, "__dict__", mapping.__dict__)
    for name, value in {**_slots_of(mapping), "_torchops_source": (mapping, replace)}.items():
        object.__setattr__(result, name, value)
    return result


def _read(self: Any, key: Any) -> Any:
    mapping, replace = self._torchops_source
    return replace(mapping[key])


@functools.lru_cache
def _reading_class(kind: type) -> type:
    members = {
        "__slots__": () if hasattr(kind, "_torchops_source") else ("_torchops_source",),
        "__getitem__": _read,
        "__del__": lambda self: None,  # an open file is still the original's
        **{name: getattr(Mapping, name) for name in ("get", "items", "values")},
    }
    return type(kind.__name__, (kind,), members)
