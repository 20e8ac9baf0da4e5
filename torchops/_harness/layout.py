"""Named values, and the flat lists of them that torch's dispatcher and autograd take."""

from collections.abc import Callable, Sequence
from typing import Any, get_args, get_type_hints

import torch
from torch import Tensor

_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    int: "int",
    float: "float",
    bool: "bool",
    str: "str",
    torch.dtype: "ScalarType",
    list[Tensor]: "Tensor[]",
    list[float]: "float[]",
}


class Layout:
    """That of a NamedTuple. Its fields may be NamedTuples too, or None in place of one.

    Its conversions run several times in every call. So, like a dataclass's methods, each is written
    out as one expression and compiled: `flatten` may be `lambda value: (value.a, value.b.c,)`.
    """

    def __init__(self, kind: Any) -> None:
        self.paths: list[str] = []  # such as "options.z_loss"
        self.types: list[str] = []  # as a schema writes them
        self._reads: list[str] = []  # the expression for each
        self._scope: dict[str, Any] = {"new": tuple.__new__}
        maker = self._visit(kind, "", [])
        self.flatten = self.getter(self.paths)
        places = [f"flat[{place}]" for place in range(len(self.paths))]
        self.unflatten = self._function("flat", maker.format(*places))

        # The same with the tensors apart, as autograd saves them.
        pairs = zip(self.paths, self.types, strict=True)
        tensors = [path for path, type in pairs if type in ("Tensor", "Tensor?")]
        others = [path for path in self.paths if path not in tensors]
        self.split = self._function("value", f"{self._tuple_of(tensors)}, {self._tuple_of(others)}")
        parts = {path: f"tensors[{place}]" for place, path in enumerate(tensors)}
        parts |= {path: f"others[{place}]" for place, path in enumerate(others)}
        self.join = self._function("tensors, others", maker.format(*map(parts.get, self.paths)))

    def getter(self, paths: Sequence[str]) -> Callable[[Any], tuple[Any, ...]]:
        return self._function("value", self._tuple_of(paths))

    def names(self) -> list[str]:
        """Each field's own name, or its whole path where two are alike."""
        own = [path.rpartition(".")[2] for path in self.paths]
        pairs = zip(own, self.paths, strict=True)
        return [name if own.count(name) == 1 else path.replace(".", "_") for name, path in pairs]

    def _visit(self, kind: Any, prefix: str, optional: list[str]) -> str:
        """Notes the fields. Returns the expression that makes one, with `{n}` for each place.

        `optional` are the paths of the values around it that may be None.
        """
        parts = []
        for name, hint in get_type_hints(kind).items():
            path, first, may_be_none = prefix + name, len(self.paths), type(None) in get_args(hint)
            hint = get_args(hint)[0] if may_be_none else hint
            if hint in _SCHEMA_TYPES:
                self.paths.append(path)
                self.types.append(_SCHEMA_TYPES[hint] + ("?" if may_be_none or optional else ""))
                self._reads.append(" and ".join(f"value.{step}" for step in [*optional, path]))
                parts.append(f"{{{first}}}")
            elif may_be_none:
                inner = self._visit(hint, f"{path}.", [*optional, path])
                is_absent = " and ".join(f"{{{n}}} is None" for n in range(first, len(self.paths)))
                parts.append(f"None if {is_absent} else {inner}")
            else:
                parts.append(self._visit(hint, f"{path}.", optional))
        self._scope[name := f"kind{len(self._scope)}"] = kind
        return f"new({name}, ({', '.join(parts)},))"

    def _tuple_of(self, paths: Sequence[str]) -> str:
        return "(" + "".join(f"{self._reads[self.paths.index(path)]}, " for path in paths) + ")"

    def _function(self, parameters: str, expression: str) -> Callable[..., Any]:
        function: Callable[..., Any] = eval(f"lambda {parameters}: ({expression})", self._scope)
        return function
