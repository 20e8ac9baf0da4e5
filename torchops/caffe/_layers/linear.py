"""InnerProduct and Embed."""

import math

from torch.nn import functional as F

from torchops.caffe._errors import MAX_GROWTH
from torchops.caffe._fields import each, positive, table
from torchops.caffe._fillers import filler
from torchops.caffe._layers.base import Blob, Layer, Shape, Shapes, Tensors

_FIELDS = table(each("weight_filler bias_filler", filler()), num_output=positive(), bias_term=True)


class _Linear(Layer, required="num_output"):
    top_is_scratch = True

    def setup(self) -> None:
        self.blob_names = ("weight", "bias") if self.options.bias_term else ("weight",)
        self.refuses_misfits = type(self) is InnerProduct and self.options.num_output <= MAX_GROWTH

    def with_bias(self, weight: Shape) -> list[Blob]:
        bias = ((self.options.num_output,), self.options.bias_filler)
        return [(weight, self.options.weight_filler), bias]


class InnerProduct(_Linear):
    inner_product_param = table(_FIELDS, axis=1, transpose=False)

    def top_shapes(self, shapes: Shapes) -> list[Shape]:
        return [(*shapes[0][: self.axis(self.options.axis, shapes[0])], self.options.num_output)]

    def blobs(self, shapes: Shapes) -> list[Blob]:
        weight = self.options.num_output, math.prod(shapes[0][self.options.axis :])
        return self.with_bias(weight[::-1] if self.options.transpose else weight)

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        weight = blobs[0].t() if self.options.transpose else blobs[0]
        return [F.linear(bottoms[0].flatten(self.options.axis), weight, *blobs[1:])]


class Embed(_Linear, required="num_output input_dim"):
    embed_param = table(_FIELDS, input_dim=positive())
    integer_bottoms = (0,)

    def top_shapes(self, shapes: Shapes) -> list[Shape]:
        return [(*shapes[0], self.options.num_output)]

    def blobs(self, shapes: Shapes) -> list[Blob]:
        return self.with_bias((self.options.input_dim, self.options.num_output))

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        top = F.embedding(self.indices(bottoms[0], self.options.input_dim, "index"), blobs[0])
        return [top + blobs[1] if self.options.bias_term else top]
