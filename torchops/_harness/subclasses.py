"""Lets a tensor subclass, such as MONAI's MetaTensor, see a function as one of torch's own.

It is handed the whole call, and wraps the result. The steps inside run on plain tensors, so they
meet none of its overrides and cannot mislay its attributes.
"""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function

from torchops._harness import modes

Result = TypeVar("Result")

_USUAL = (Tensor, nn.Parameter, type(None), float, int)


def has_subclass(*values: Any) -> bool:
    """Whether `call_on_subclasses` should take the call. Lists and tuples are searched too."""
    for value in values:
        if type(value) not in _USUAL:
            return not modes.is_compiled() and next(_subclassed(values), None) is not None
    return False


def call_on_subclasses(function: Callable[..., Result], arguments: dict[str, Any]) -> Result:
    """`arguments` are the function's `locals()` at its start."""
    (_, first), *others = arguments.items()
    subclassed = tuple(_subclassed(list(arguments.values())))
    if has_torch_function(subclassed):  # It calls the function again, with this check turned off.
        result: Result = handle_torch_function(function, subclassed, first, **dict(others))
        return result
    return function(plain(first), **{name: plain(value) for name, value in others})


def plain(value: Any) -> Any:
    """With differentiable aliases in place of subclassed tensors."""
    if type(value) in (list, tuple):
        return type(value)(map(plain, value))
    return value.as_subclass(Tensor) if _overrides_functions(value) else value


def is_plain_tensor(tensor: Tensor) -> bool:
    """Whether it is dense, and of no class that may change what operators do, as DTensor does."""
    kind = type(tensor)
    if kind is nn.Parameter or kind is Tensor:
        return tensor.layout == torch.strided
    return kind.__module__.startswith("torch._subclasses.")  # stand-ins, while torch traces


def _subclassed(values: Any) -> Iterator[Tensor]:
    for value in values:
        if type(value) in (list, tuple):
            yield from _subclassed(value)
        elif _overrides_functions(value):
            yield value


def _overrides_functions(value: Any) -> bool:
    """One that also overrides the dispatcher may hold no data, and gets our operators from it."""
    kind = type(value)
    if kind in _USUAL or not isinstance(value, Tensor):
        return False
    has_own = kind.__torch_function__ is not nn.Parameter.__torch_function__
    return has_own and kind.__torch_dispatch__ is Tensor.__torch_dispatch__
