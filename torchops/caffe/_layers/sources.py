"""Layers without bottoms: a net's inputs, constants and Parameter."""

from typing import Any

import torch

from torchops.caffe._errors import oversize
from torchops.caffe._fields import count, each, positive, repeated, shape, table
from torchops.caffe._fillers import constant, filler
from torchops.caffe._layers.base import MANY, Blob, Layer, Shape, Shapes, Tensors

_LEGACY_AXES = "num channels height width"


class _Source(Layer, bottoms=0, tops=(1, MANY)):
    def per_top(self, name: str) -> list[Any]:
        values = list(getattr(self.options, name))
        fits = len(values) in (0, 1, self.num_tops)
        self.require(fits, f"has {len(values)} values of {name} for {self.num_tops} tops")
        return values * self.num_tops if len(values) == 1 else values


class Input(_Source):
    """Its tops are the net's inputs, so it never runs. It may declare no shapes."""

    input_param = table(shape=repeated(shape()))

    def top_shapes(self, shapes: Shapes) -> list[Shape]:
        return self.per_top("shape")


class MemoryData(Input, tops=2, required="batch_size channels height width"):
    memory_data_param = table(each("batch_size channels height width", positive()))

    def top_shapes(self, shapes: Shapes) -> list[Shape]:
        shape = tuple(getattr(self.options, name) for name in self.required_fields)
        return [shape, shape[:1]]


class _Generator(_Source):
    shapes: list[Shape]

    def constants(self) -> dict[str, torch.Tensor]:
        for reason in filter(None, map(oversize, self.shapes)):
            raise self.spec.error(f"a top {reason}")
        # It holds nothing, but follows `.to()`, and so tells the tops' device and dtype.
        return {"template": torch.empty(0)}

    def top_shapes(self, shapes: Shapes) -> list[Shape]:
        return self.shapes


class ContinuationIndicator(_Generator, tops=1, required="time_step batch_size"):
    """An LSTM's `cont` for whole sequences: 0 at the first step, and 1 at the others."""

    continuation_indicator_param = each("time_step batch_size", positive())

    def setup(self) -> None:
        self.shapes = [(self.options.time_step, self.options.batch_size)]

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        steps, streams = self.shapes[0]
        return [torch.cat([blobs[0].new_zeros(1, streams), blobs[0].new_ones(steps - 1, streams)])]


class DummyData(_Generator):
    shapings = table(each(_LEGACY_AXES, repeated(count())), shape=repeated(shape()))
    dummy_data_param = table(shapings, data_filler=repeated(filler()))

    def setup(self) -> None:
        legacy = [self.per_top(name) for name in _LEGACY_AXES.split()]
        self.shapes = self.per_top("shape")
        one_way = not any(legacy) if self.shapes else all(legacy)
        self.require(one_way, "takes either shape, or num, channels, height and width")
        self.shapes = self.shapes or list(zip(*legacy, strict=True))
        self.fillers = self.per_top("data_filler") or [constant(0.0)] * self.num_tops

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        tops = [blobs[0].new_empty(shape) for shape in self.shapes]
        for top, fill in zip(tops, self.fillers, strict=True):
            fill(top)
        return tops


class Parameter(_Source, tops=1):
    parameter_param = table(shape=shape()._replace(default=()))
    blob_names = ("weight",)

    def top_shapes(self, shapes: Shapes) -> list[Shape]:
        return [self.options.shape]

    def blobs(self, shapes: Shapes) -> list[Blob]:
        return [(self.options.shape, constant(0.0))]

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        return [blobs[0].clone()]
