"""Gives public classes and functions their public module, which is what a pickle stores."""

from typing import Any

import torch


def publish(namespace: dict[str, Any]) -> None:
    """`namespace` is the `globals()` of a module that has `__all__`."""
    for name in namespace["__all__"]:
        value = namespace[name]
        # No pickle holds a Function, and `inspect` finds a class's source by its module.
        if callable(value) and not isinstance(value, torch.autograd.function.FunctionMeta):
            value.__module__ = namespace["__name__"]
