"""A layer's checks of its fields and bottoms, whose errors name the layer and its line."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torchops._harness import modes
from torchops.caffe._errors import Shape
from torchops.caffe._fields import Options
from torchops.caffe._spec import LayerSpec

Shapes = Sequence[Shape]
MANY = 1 << 16


class Checks:
    spec: LayerSpec
    # The type's own block: its name, and its fields.
    block_name: str
    options: Options

    def require(self, condition: object, cause: str) -> None:
        if not condition:
            raise self.spec.error(cause)

    def required(self, *names: str) -> None:
        for name in names:
            given = getattr(self.options, name) not in (None, [])
            self.require(given, f"needs {name} in {self.block_name}")

    def require_between(self, kind: str, got: int, least: int, most: int) -> None:
        expected = f"{least} to {most}" if least < most else str(least)
        expected = f"at least {least}" if most == MANY and got < least else expected
        self.require(least <= got <= most, f"takes {expected} {kind}(s), got {got}")

    def pair(self, name: str, stem: str) -> Any:
        """Height and width, from one field or from `<stem>_h` and `<stem>_w`; None without."""
        both = getattr(self.options, name)
        pair = getattr(self.options, f"{stem}_h"), getattr(self.options, f"{stem}_w")
        if pair == (None, None):
            return None if both is None else (both, both)
        self.require(both is None, f"takes {name}, or {stem}_h and {stem}_w, but not both")
        self.require(None not in pair, f"needs both {stem}_h and {stem}_w")
        return pair

    def axis(self, axis: int, shape: Shape) -> int:
        fits = -len(shape) <= axis < len(shape)
        self.require(fits, f"axis {axis} is out of range for a bottom of shape {shape}")
        return axis % len(shape)

    def require_axes(self, shape: Shape, least: int, most: int = MANY) -> None:
        expected = least if least == most else f"at least {least}"
        self.require(least <= len(shape) <= most, f"needs {expected} axes, got shape {shape}")

    def require_image(self, shape: Shape) -> None:
        self.require_axes(shape, 4, 4)
        self.require(min(shape[1:]) > 0, f"a bottom is empty: {shape}")

    def require_equal(self, shapes: Shapes) -> None:
        self.require(len(set(shapes)) == 1, f"needs bottoms of one shape, got {list(shapes)}")

    def forbid_broadcast(self, sizes: Shape, others: Shape) -> None:
        """For `forward`: a call may skip `top_shapes`, and torch would stretch a size of 1."""
        if not modes.is_jit_traced() and sizes != others:
            raise self.spec.error("its bottoms do not fit each other, or its blobs")

    def require_count(self, what: str, shape: Shape, expected: int) -> None:
        fits = math.prod(shape) == expected
        self.require(fits, f"needs {expected} {what}, got a bottom of shape {shape}")

    def indices(self, values: Tensor, size: int, what: str) -> Tensor:
        """Caffe's indices are floats, which it truncates."""
        indices = values.detach().long()
        if indices.is_cpu and modes.is_concrete(indices):
            if (stray := (indices < 0) | (indices >= size)).any():
                raise self.out_of_range(values[stray], size, what)
            return indices
        # Unseen, they are left to the kernels' checks, some of which count -1 from the end.
        return indices.masked_fill(indices < 0, size)

    def out_of_range(self, strays: Tensor, size: int, what: str) -> IndexError:
        return IndexError(f"{self.spec}: {what} {strays[0].item():.10g} is out of range for {size}")
