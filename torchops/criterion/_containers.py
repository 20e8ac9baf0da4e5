"""Finds and replaces the tensors in nested containers, which are copied and never changed."""

import copy
import dataclasses
from collections import OrderedDict, UserList, defaultdict, deque
from collections.abc import Callable, ItemsView, KeysView, Mapping, MappingView
from functools import partial
from typing import Any

from torch import Tensor, nn

from torchops._harness import modes
from torchops.criterion._mappings import (
    attributes_of,
    computes_its_values,
    with_reads_replaced,
)

_SEQUENCES = (list, deque)
_DICT_VIEWS: tuple[Any, ...] = (type({}.keys()), type({}.values()), type({}.items()))
_BUILT_WHOLE: tuple[Any, ...] = (tuple, set, frozenset, *_DICT_VIEWS)
_KEPT_IN_ATTRIBUTES = (Mapping, MappingView, UserList, nn.ParameterDict, nn.ParameterList)
_LEAVES = (Tensor, int, float, str, type(None))
# Attributes can lead to the whole program.
_DEEPEST_OBJECT = 4
# Compiled code has no `id` for containers, so there it cannot tell a cycle from great depth.
_DEEPEST_WHEN_COMPILED = 32

Replace = Callable[[Tensor], Tensor]


class _Container:
    """One that was met, with what it holds by index, key or attribute name."""

    def __init__(self, original: Any, parts: dict[Any, Any], has_attributes: bool) -> None:
        self.original, self.parts, self.has_attributes = original, parts, has_attributes
        # Places in the list of all containers. References would keep tensors alive in a cycle.
        self.inner: dict[Any, int] = {}
        self.outer: list[int] = []
        self.depth = 0
        self.is_changed = self.is_lazy = False
        self.copy: Any = None


def tensors_in(value: Any, in_objects: bool = False) -> list[Tensor]:
    """With `in_objects`, also those in the attributes of any object, such as a Distribution."""
    if isinstance(value, Tensor):
        return [value]
    containers = _containers_in([value], in_objects)
    return [part for one in containers for part in one.parts.values() if isinstance(part, Tensor)]


def computed_attributes(module: nn.Module) -> list[Tensor]:
    """The tensors with a graph that it and its children keep, as in `self.auxiliary_loss = ...`."""
    values = [value for part in module.modules() for value in part.__dict__.values()]
    return [value for value in values if isinstance(value, Tensor) and value.requires_grad]


def replace_in_arguments(args: Any, kwargs: dict[str, Any], replace: Replace) -> tuple[Any, Any]:
    values = _replace_in([*args, *kwargs.values()], replace, in_objects=False)
    return values[: len(args)], dict(zip(kwargs, values[len(args) :], strict=True))


def replace_in_result(result: Any, replace: Replace) -> Any:
    return _replace_in([result], replace, in_objects=True)[0]


def _replace_in(values: list[Any], replace: Replace, in_objects: bool) -> list[Any]:
    """Containers in which `replace` changes nothing are handed on as they are."""
    if all(isinstance(value, _LEAVES) for value in values):
        return [replace(value) if isinstance(value, Tensor) else value for value in values]
    containers = _containers_in(values, in_objects)
    pending = [container for container in containers if _replace_parts(container, replace)]
    pending += [container for container in containers if container.is_lazy]
    changed = []
    while pending:
        container = pending.pop()
        if not container.is_changed:
            container.is_changed = True
            changed.append(container)
            pending.extend([containers[place] for place in container.outer])
    # Every copy exists before any is filled, so that a cycle leads back to the copy.
    mutable = [one for one in changed if not isinstance(one.original, _BUILT_WHOLE)]
    for container in mutable:
        if container.is_lazy:
            container.copy = with_reads_replaced(container.original, partial(_replace_one, replace))
        else:
            container.copy = _shallow_copy(container)
    for container in mutable:
        _fill(container, _final_parts(container, containers))
    return containers[0].copy if changed else values


def _replace_one(replace: Replace, value: Any) -> Any:
    return _replace_in([value], replace, in_objects=False)[0]


def _containers_in(values: list[Any], in_objects: bool) -> list[_Container]:
    is_compiling = modes.is_compiled()
    containers = [_Container(values, dict(enumerate(values)), False)]
    known: dict[int, int] = {}
    opened = 0
    while opened < len(containers):
        outer = containers[opened]
        if is_compiling and outer.depth > _DEEPEST_WHEN_COMPILED:
            raise RecursionError("compiled code cannot take containers that hold themselves")
        for key, part in outer.parts.items():
            if isinstance(part, _LEAVES):
                continue
            place = None if is_compiling else known.get(id(part))
            if place is None:
                inner = _opened(part, in_objects and outer.depth < _DEEPEST_OBJECT)
                if inner is None:
                    continue
                inner.depth, place = outer.depth + 1, len(containers)
                containers.append(inner)
                if not is_compiling:
                    known[id(part)] = place
            outer.inner[key] = place
            containers[place].outer.append(opened)
        opened += 1
    return containers


def _opened(value: Any, any_object: bool) -> _Container | None:
    if isinstance(value, _SEQUENCES + _BUILT_WHOLE):
        return _Container(value, dict(enumerate(value)), False)
    if isinstance(value, dict):
        return _Container(value, dict(value.items()), False)
    if hasattr(type(value), "__dataclass_fields__"):
        names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        return _Container(value, {name: getattr(value, name) for name in names}, True)
    if isinstance(value, Mapping) and computes_its_values(value):
        # Compiled code can make no class, and one that is written in C may allow no subclass.
        if modes.is_compiled() or type(value).__new__ is not object.__new__:
            return _Container(value, dict(value.items()), False)
        if not any_object:
            lazy = _Container(value, {}, True)
            lazy.is_lazy = True
            return lazy
    if isinstance(value, _KEPT_IN_ATTRIBUTES):
        # Setting an item on a shallow copy could write to a dict that the original shares.
        return _Container(value, attributes_of(value), True)
    if (
        any_object
        and (hasattr(value, "__dict__") or hasattr(value, "__slots__"))
        and not callable(value)
    ):
        return _Container(value, attributes_of(value), True)
    return None


def _replace_parts(container: _Container, replace: Replace) -> bool:
    tensors = [(key, part) for key, part in container.parts.items() if isinstance(part, Tensor)]
    for key, tensor in tensors:
        container.parts[key] = replace(tensor)
    return any(container.parts[key] is not tensor for key, tensor in tensors)


def _shallow_copy(container: _Container) -> Any:
    original = container.original
    if type(original) is list:
        return list(original)
    if container.has_attributes:
        try:
            return copy.copy(original)
        except AttributeError:  # a frozen dataclass with slots, one of them unset
            return object.__new__(type(original))
    if type(original) is not dict and isinstance(original, (dict, *_SEQUENCES)):
        try:
            duplicate = copy.copy(original)
        except TypeError:  # it is read-only
            duplicate = original
        if duplicate is not original:
            return duplicate
    return list(original) if isinstance(original, _SEQUENCES) else {}


def _fill(container: _Container, parts: dict[Any, Any]) -> None:
    for key, part in parts.items():
        if container.has_attributes:
            object.__setattr__(container.copy, key, part)  # a dataclass may be frozen
        else:
            container.copy[key] = part
    original = container.original
    if isinstance(original, dict) and type(container.copy) not in (dict, OrderedDict, defaultdict):
        # Such a dict may offer its items as attributes too.
        attributes = getattr(original, "__dict__", {})
        if attributes is original:
            container.copy.__dict__ = container.copy
        for name, value in attributes.items():
            if name in parts and value is original[name]:
                container.copy.__dict__[name] = parts[name]


def _final_parts(container: _Container, containers: list[_Container]) -> dict[Any, Any]:
    for key, place in container.inner.items():
        inner = containers[place]
        if inner.is_changed:
            if inner.copy is None:
                parts = list(_final_parts(inner, containers).values())
                inner.copy = _built_whole(inner.original, parts)
            container.parts[key] = inner.copy
    return container.parts


def _built_whole(original: Any, parts: list[Any]) -> Any:
    if isinstance(original, _DICT_VIEWS):
        if isinstance(original, ItemsView):
            return dict(parts).items()
        is_keys = isinstance(original, KeysView)
        return dict.fromkeys(parts).keys() if is_keys else dict(enumerate(parts)).values()
    is_named_tuple = hasattr(original, "_fields")
    return type(original)(*parts) if is_named_tuple else type(original)(parts)
