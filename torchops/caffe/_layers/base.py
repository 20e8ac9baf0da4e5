"""What a built-in layer type is: a table of fields, a rule for shapes, and a function.

A `Layer` holds no weights. `CaffeOp` keeps those, and calls `top_shapes`, which checks the bottoms,
before `blobs` or `forward` see them.
"""

import math
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor

from torchops._harness import modes
from torchops.caffe._errors import Shape
from torchops.caffe._fields import Options, Table, block, ignored, read
from torchops.caffe._fillers import Filler
from torchops.caffe._spec import COMMON, LayerSpec
from torchops.logits import softmax

Shapes = Sequence[Shape]
Tensors = Sequence[Tensor]
LayerClass = TypeVar("LayerClass", bound="type[Layer]")

MANY = 1 << 16
ALL = range(MANY)

BUILT_IN: dict[str, "type[Layer]"] = {}
# Caffe lets any layer carry any type's block, so one table holds them all.
_BLOCKS = dict(
    ignored(
        """transform_param data_param image_data_param hdf5_data_param hdf5_output_param
        window_data_param annotated_data_param python_param"""
    )
)


class Blob(NamedTuple):
    shape: Shape
    filler: Filler


class Window(NamedTuple):
    """Along one axis, pixel i of a top lies at `stride * i + centre` in the first bottom."""

    stride: float
    centre: float


class Layer:
    # Each block that the type reads, with its table. The first becomes `options`.
    blocks: ClassVar[Mapping[str, Table]] = {}
    # The least and the most that it takes.
    bottom_counts: tuple[int, int] = (1, 1)
    top_counts: tuple[int, int] = (1, 1)
    # They are the `state_dict`'s keys, so they never change.
    blob_names: tuple[str, ...] = ()
    # Whether its blobs are statistics, which are buffers of at least float32.
    keeps_statistics = False
    # The bottoms that may stay integers. Others are cast to float, as all are in Caffe.
    integer_bottoms: Container[int] = ()
    # Whether its tops lie on the first bottom's grid of pixels.
    keeps_grid = False
    # Whether its top is new memory that its backward does not read, so a ReLU may overwrite it.
    top_is_scratch = False
    # Whether `top_shapes` is only a stand-in, so that later layers must check every call.
    shapes_follow_values = False
    is_loss = False
    # What one call leaves for the next, apart from the blobs.
    carried: Tensors = ()

    def __init__(self, spec: LayerSpec, num_bottoms: int, num_tops: int) -> None:
        self.spec = spec
        self.num_bottoms = num_bottoms
        self.num_tops = num_tops
        # The common fields are in the table only to be suggested for a misspelt one.
        self.given = read(spec.blocks, {**COMMON, **_BLOCKS}, str(spec), self.blocks)
        self.options: Options = getattr(self.given, next(iter(self.blocks), ""), Options({}))
        self.setup()
        for kind, got, (least, most) in (
            ("bottom", num_bottoms, self.bottom_counts),
            ("top", num_tops, self.top_counts),
        ):
            expected = f"{least} to {most}" if least < most else str(least)
            expected = f"at least {least}" if most == MANY and got < least else expected
            self.require(least <= got <= most, f"takes {expected} {kind}(s), got {got}")

    def setup(self) -> None:
        """Checks the options, and sets the attributes above that depend on them."""

    def constants(self) -> dict[str, Tensor]:
        """Tensors from other files, which `forward` gets after the blobs."""
        return {}

    def top_shapes(self, shapes: Shapes) -> list[Shape]:
        return [shapes[0]]

    def blobs(self, shapes: Shapes) -> list[Blob]:
        """At least one for each of `blob_names`; those beyond are dropped."""
        return []

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        raise NotImplementedError

    def saved_blobs(self, blobs: Tensors) -> Tensors:
        """What a caffemodel must hold for Caffe to compute what `forward` does."""
        return blobs

    def windows(self) -> Sequence[Window] | None:
        """For height and width; None where a top's pixels have no place in the bottom."""
        return [Window(1, 0)] * 2 if self.keeps_grid else None

    def require(self, condition: object, cause: str) -> None:
        if not condition:
            raise self.spec.error(cause)

    def required(self, *names: str) -> None:
        for name in names:
            given = getattr(self.options, name) not in (None, [])
            self.require(given, f"needs {name} in {next(iter(self.blocks))}")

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

    def require_equal(self, shapes: Shapes) -> None:
        self.require(len(set(shapes)) == 1, f"needs bottoms of one shape, got {list(shapes)}")

    def forbid_broadcast(self, sizes: Sequence[int], others: Sequence[int]) -> None:
        """For `forward`: compiled code skips `top_shapes`, and torch would stretch a size of 1."""
        if modes.is_compiled() and tuple(sizes) != tuple(others):
            raise self.spec.error("its bottoms do not fit each other, or its blobs")

    def require_count(self, what: str, shape: Shape, expected: int) -> None:
        fits = math.prod(shape) == expected
        self.require(fits, f"needs {expected} {what}, got a bottom of shape {shape}")

    def indices(self, values: Tensor, size: int, what: str) -> Tensor:
        """Caffe's indices are floats, which it truncates."""
        indices = values.detach().long()
        if indices.is_cpu and modes.is_concrete(indices):
            stray = (indices < 0) | (indices >= size)
            if stray.any():
                raise self.out_of_range(values[stray], size, what)
            return indices
        # Unseen, they are left to the kernels' checks, some of which count -1 from the end.
        return indices.masked_fill(indices < 0, size)

    def out_of_range(self, strays: Tensor, size: int, what: str) -> IndexError:
        return IndexError(f"{self.spec}: {what} {strays[0].item():.10g} is out of range for {size}")


def built_in(name: str) -> Callable[[LayerClass], LayerClass]:
    def enter(layer: LayerClass) -> LayerClass:
        BUILT_IN[name] = layer
        _BLOCKS.update({key: block(table) for key, table in layer.blocks.items()})
        return layer

    return enter


def portable_softmax(input: Tensor, axis: int) -> Tensor:
    """An exported net needs none of our kernels."""
    return torch.softmax(input, axis) if modes.is_exported() else softmax(input, axis)


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def widened(tensor: Tensor) -> Tensor:
    """For sums and squares, which overflow or stall in the half types."""
    return tensor.to(wide(tensor.dtype))


def as_floats(indices: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    """Indices below `size` in `dtype`, or in float32 where a half type would round them."""
    exact = dtype == wide(dtype) or size <= 2 / torch.finfo(dtype).eps
    return indices.to(dtype if exact else torch.float32)
