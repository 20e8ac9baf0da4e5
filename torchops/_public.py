"""Gives public classes and functions their public module, which is what a pickle stores."""

from typing import Any


def publish(namespace: dict[str, Any]) -> None:
    """`namespace` is the `globals()` of a module that has `__all__`."""
    for name in namespace["__all__"]:
        if callable(namespace[name]):
            namespace[name].__module__ = namespace["__name__"]
