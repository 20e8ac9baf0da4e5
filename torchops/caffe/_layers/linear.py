"""InnerProduct and Embed."""

# ruff: noqa: RUF012

import math

from torch.nn import functional as F

from torchops.caffe._errors import Shape
from torchops.caffe._fields import ENGINE, flag, integer, positive
from torchops.caffe._fillers import filler
from torchops.caffe._layers.base import Blob, Layer, Shapes, Tensors, built_in

_FIELDS = {
    "num_output": positive(),
    "bias_term": flag(True),
    "weight_filler": filler(),
    "bias_filler": filler(),
}


class _Linear(Layer):
    top_is_scratch = True

    def setup(self) -> None:
        self.required("num_output")
        self.blob_names = ("weight", "bias") if self.options.bias_term else ("weight",)

    def with_bias(self, weight: Shape) -> list[Blob]:
        bias = Blob((self.options.num_output,), self.options.bias_filler)
        return [Blob(weight, self.options.weight_filler), bias]


@built_in("InnerProduct")
class InnerProduct(_Linear):
    blocks = {
        "inner_product_param": {**_FIELDS, "axis": integer(1), "transpose": flag(False), **ENGINE}
    }

    def top_shapes(self, shapes: Shapes) -> list[Shape]:
        return [(*shapes[0][: self.axis(self.options.axis, shapes[0])], self.options.num_output)]

    def blobs(self, shapes: Shapes) -> list[Blob]:
        weight = self.options.num_output, math.prod(shapes[0][self.options.axis :])
        return self.with_bias(weight[::-1] if self.options.transpose else weight)

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        weight = blobs[0].t() if self.options.transpose else blobs[0]
        return [F.linear(bottoms[0].flatten(self.options.axis), weight, *blobs[1:])]


@built_in("Embed")
class Embed(_Linear):
    blocks = {"embed_param": {**_FIELDS, "input_dim": positive()}}
    integer_bottoms = (0,)

    def setup(self) -> None:
        super().setup()
        self.required("input_dim")

    def top_shapes(self, shapes: Shapes) -> list[Shape]:
        return [(*shapes[0], self.options.num_output)]

    def blobs(self, shapes: Shapes) -> list[Blob]:
        return self.with_bias((self.options.input_dim, self.options.num_output))

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        top = F.embedding(self.indices(bottoms[0], self.options.input_dim, "index"), blobs[0])
        return [top + blobs[1] if self.options.bias_term else top]
