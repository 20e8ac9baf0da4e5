"""The public names, as the reference and the tests find them."""

import enum
import importlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch

MODULES = (
    "torchops",
    "torchops.caffe",
    "torchops.compat.mxnet",
    "torchops.compat.pydensecrf.densecrf",
    "torchops.compat.pydensecrf.utils",
    "torchops.compat.rloss",
    "torchops.compat.transformers",
)


def exports(module_name: str) -> dict[str, Any]:
    module = importlib.import_module(module_name)
    return {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}


def callables(module_name: str) -> dict[str, Any]:
    return {name: value for name, value in exports(module_name).items() if callable(value)}


def members(value: Any) -> dict[str, Any]:
    """The public methods and properties that torchops gives a class. A Function has `apply`."""
    if not inspect.isclass(value) or issubclass(value, torch.autograd.Function):
        return {}
    own = [base for base in reversed(value.__mro__) if base.__module__.startswith("torchops")]
    return {
        name: member
        for base in own
        for name, member in vars(base).items()
        if (inspect.isfunction(member) or isinstance(member, property))
        and not name.startswith("_")
        and (name == "forward" or not hasattr(torch.nn.Module, name))
    }


def call(name: str, value: Any) -> str:
    """How it is called, without annotations."""
    if inspect.isclass(value) and issubclass(value, torch.autograd.Function):
        name, value = f"{name}.apply", value.forward
    if not callable(value) or (inspect.isclass(value) and issubclass(value, Exception | enum.Enum)):
        return name
    parameters = [
        parameter.replace(annotation=parameter.empty, default=_plain(parameter.default))
        for parameter in inspect.signature(value).parameters.values()
        if parameter.name != "self"
    ]
    return f"{name}{inspect.Signature(parameters)}"


def _plain(default: Any) -> Any:
    return default.value if isinstance(default, enum.Enum) else default


def signatures() -> Iterator[str]:
    for module in MODULES:
        for name, value in exports(module).items():
            yield call(f"{module}.{name}", value)
            for member_name, member in members(value).items():
                yield call(f"{module}.{name}.{member_name}", member)
