"""Layers without bottoms: a net's inputs, DummyData and Parameter."""

# ruff: noqa: RUF012

from typing import Any

import torch

from torchops.caffe._errors import Shape, oversize
from torchops.caffe._fields import count, positive, repeated, shape
from torchops.caffe._fillers import constant, filler
from torchops.caffe._layers.base import MANY, Blob, Layer, Shapes, Tensors, built_in

_LEGACY_AXES = ("num", "channels", "height", "width")


class _Source(Layer):
    bottom_counts = (0, 0)
    top_counts = (1, MANY)

    def per_top(self, name: str) -> list[Any]:
        values = list(getattr(self.options, name))
        fits = len(values) in (0, 1, self.num_tops)
        self.require(fits, f"has {len(values)} values of {name} for {self.num_tops} tops")
        return values * self.num_tops if len(values) == 1 else values


@built_in("Input")
class Input(_Source):
    """Its tops are the net's inputs, so it never runs. It may declare no shapes."""

    blocks = {"input_param": {"shape": repeated(shape())}}

    def top_shapes(self, shapes: Shapes) -> list[Shape]:
        return self.per_top("shape")


@built_in("MemoryData")
class MemoryData(Input):
    blocks = {"memory_data_param": dict.fromkeys(("batch_size", *_LEGACY_AXES[1:]), positive())}
    top_counts = (2, 2)

    def top_shapes(self, shapes: Shapes) -> list[Shape]:
        self.required("batch_size", *_LEGACY_AXES[1:])
        options = self.options
        items = options.batch_size
        return [(items, options.channels, options.height, options.width), (items,)]


@built_in("DummyData")
class DummyData(_Source):
    blocks = {
        "dummy_data_param": {
            "data_filler": repeated(filler()),
            "shape": repeated(shape()),
            **dict.fromkeys(_LEGACY_AXES, repeated(count())),
        }
    }

    def setup(self) -> None:
        legacy = [self.per_top(name) for name in _LEGACY_AXES]
        self.shapes: list[Shape] = self.per_top("shape")
        one_way = not any(legacy) if self.shapes else all(legacy)
        self.require(one_way, "takes either shape, or num, channels, height and width")
        self.shapes = self.shapes or list(zip(*legacy, strict=True))
        for reason in filter(None, map(oversize, self.shapes)):
            raise self.spec.error(f"a top {reason}")
        self.fillers = self.per_top("data_filler") or [constant(0.0)] * self.num_tops

    def constants(self) -> dict[str, torch.Tensor]:
        # It holds nothing, but follows `.to()`, and so tells the tops' device and dtype.
        return {"template": torch.empty(0)}

    def top_shapes(self, shapes: Shapes) -> list[Shape]:
        return self.shapes

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        tops = [blobs[0].new_empty(shape) for shape in self.shapes]
        for top, fill in zip(tops, self.fillers, strict=True):
            fill(top)
        return tops


@built_in("Parameter")
class Parameter(_Source):
    blocks = {"parameter_param": {"shape": shape()._replace(default=())}}
    top_counts = (1, 1)
    blob_names = ("weight",)

    def top_shapes(self, shapes: Shapes) -> list[Shape]:
        return [self.options.shape]

    def blobs(self, shapes: Shapes) -> list[Blob]:
        return [Blob(self.options.shape, constant(0.0))]

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        return [blobs[0].clone()]
