"""Blobs' shapes and first values, whether from a filler, the text or a caffemodel."""

import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchops.caffe._errors import MAX_BLOB_VALUES, MAX_GROWTH, MAX_WEIGHTS, Shape, oversize
from torchops.caffe._fields import Options
from torchops.caffe._fillers import Filler
from torchops.caffe._layers.base import Layer
from torchops.caffe._spec import LayerSpec


class InferredShapes(NamedTuple):
    blobs: list[Shape]
    tops: list[Shape]


def shapes_of(layer: Layer, bottoms: Sequence[Shape]) -> InferredShapes:
    if bottoms:
        layer.require_axes(bottoms[0], layer.least_axes)
    tops = layer.top_shapes(bottoms)
    blobs = layer.blobs(bottoms)[: len(layer.blob_names)]
    return InferredShapes([shape for shape, _ in blobs], tops)


def checked_shape(name: str, shape: Any) -> Shape:
    is_sequence = isinstance(shape, Iterable) and not isinstance(shape, (Tensor, str))
    sizes: tuple[Any, ...] = tuple(shape) if is_sequence else (None,)
    if not all(isinstance(size, numbers.Integral) and not isinstance(size, bool) for size in sizes):
        got = "a Tensor" if isinstance(shape, Tensor) else repr(shape)
        raise TypeError(f"{name} must be a sequence of integers, got {got}")
    if min(sizes, default=0) < 0:
        raise ValueError(f"{name} must have no negative size, got {sizes}")
    return tuple(map(int, sizes))


def check_limits(spec: LayerSpec, shapes: Sequence[Shape], earlier: int = 0) -> int:
    """Refuses weights beyond the limits. Returns their count, with `earlier` ones."""
    for index, shape in enumerate(shapes):
        if reason := oversize(shape):
            raise spec.error(f"blob {index} {reason}")
    total = earlier + sum(map(math.prod, shapes))
    if total > MAX_WEIGHTS:
        raise spec.error(f"brings the weights to {total} values, over the limit of {MAX_WEIGHTS}")
    return total


def check_growth(spec: LayerSpec, bottoms: Sequence[Shape], tops: Sequence[Shape]) -> None:
    """Refuses a top that the text, and not the bottoms, makes enormous."""
    for top in tops:
        values = math.prod(top)
        if values > MAX_BLOB_VALUES and values > MAX_GROWTH * sum(map(math.prod, bottoms)):
            raise spec.error(f"for bottoms of shape {list(bottoms)}, a top {oversize(top)}")


def misfit(stored: Sequence[Shape], wanted: Sequence[Shape], is_strict: bool) -> str | None:
    """Why stored blobs cannot be the layer's, if so."""
    if len(stored) != len(wanted):
        return f"has {len(stored)} blob(s), but the layer takes {len(wanted)}"
    for index, (have, need) in enumerate(zip(stored, wanted, strict=True)):
        legacy = (1,) * (4 - len(need)) + need  # V1 gave every blob four axes
        any_shape = not is_strict or math.prod(need) == 1
        if have not in (need, legacy) and not (any_shape and math.prod(have) == math.prod(need)):
            return f"has blob {index} of shape {have}, but the layer takes {need}"
    return None


def _shape_in_text(blob: Options) -> Shape:
    legacy = blob.num, blob.channels, blob.height, blob.width
    return (blob.shape or ()) if set(legacy) == {None} else tuple(size or 0 for size in legacy)


def fillers_in_text(spec: LayerSpec, wanted: Sequence[Shape]) -> list[Filler]:
    """For a layer that spells out its `blobs { }`."""

    def copying(values: list[float]) -> Filler:
        return lambda blob: blob.copy_(torch.tensor(values, dtype=torch.float64).view(blob.shape))

    shapes = [_shape_in_text(blob) for blob in spec.common.blobs]
    if shapes and (reason := misfit(shapes, wanted, spec.common.strict_dim)):
        raise spec.error(f"the text {reason}")
    contents = [blob.double_data or blob.data for blob in spec.common.blobs]
    for shape, values in zip(shapes, contents, strict=True):
        if len(values) != math.prod(shape):
            raise spec.error(f"a blob of shape {shape} holds {len(values)} values")
    return [copying(values) for values in contents]
