"""Layers that pick values or items by their rank or index."""

import math

import torch
from torch import Tensor

from torchops._harness import modes
from torchops.caffe._fields import integer, positive, table
from torchops.caffe._layers.base import ALL, MANY, Layer, Shape, Shapes, Tensors
from torchops.caffe._layers.dtypes import as_floats


class ArgMax(Layer):
    argmax_param = table(out_max_val=False, top_k=positive(1), axis=integer())
    least_axes = 1

    def top_shapes(self, shapes: Shapes) -> list[Shape]:
        shape, top_k = shapes[0], self.options.top_k
        if self.options.axis is None:
            candidates = math.prod(shape[1:])
            top = (shape[0], 1 + self.options.out_max_val, top_k, *[1] * (len(shape) - 3))
        else:
            axis = self.axis(self.options.axis, shape)
            candidates, top = shape[axis], (*shape[:axis], top_k, *shape[axis + 1 :])
        self.require(top_k <= candidates, f"top_k is {top_k}, but there are {candidates} values")
        return [top]

    def largest(self, x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
        """Values and indices. Of equal values the last comes first, hence the flip."""
        flipped, top_k = x.flip(axis), self.options.top_k
        if top_k == 1:
            values, places = flipped.max(axis, keepdim=True)
        elif modes.is_onnx():
            # ONNX has no stable sort, but its TopK, unlike torch's, is stable.
            values, places = flipped.topk(top_k, axis)
        else:
            values, places = flipped.sort(dim=axis, descending=True, stable=True)
            values, places = values.narrow(axis, 0, top_k), places.narrow(axis, 0, top_k)
        return values, as_floats(x.shape[axis] - 1 - places, x.shape[axis], x.dtype)

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        x = bottoms[0].detach()
        if self.options.axis is not None:
            values, indices = self.largest(x, self.options.axis)
            return [values if self.options.out_max_val else indices]
        values, indices = self.largest(x[..., None].flatten(1), 1)
        top = torch.stack([indices, values] if self.options.out_max_val else [indices], 1)
        return [top[(..., *[None] * (x.dim() - 3))]]


class BatchReindex(Layer, bottoms=2):
    least_axes = 1
    integer_bottoms = ALL

    def top_shapes(self, shapes: Shapes) -> list[Shape]:
        self.require_axes(shapes[1], 1, 1)
        return [shapes[1] + shapes[0][1:]]

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        x, order = bottoms
        return [x.index_select(0, self.indices(order, x.shape[0], "index"))]


class Filter(Layer, bottoms=(2, MANY)):
    """Keeps the items whose value in the last bottom is not 0. Its stated shapes keep them all."""

    integer_bottoms = ALL

    def setup(self) -> None:
        self.top_counts = (self.num_bottoms - 1, self.num_bottoms - 1)

    def top_shapes(self, shapes: Shapes) -> list[Shape]:
        self.require_axes(shapes[-1], 1)
        items = shapes[-1][0]
        self.require_count("selector values", shapes[-1], items)
        alike = all(shape[:1] == (items,) for shape in shapes)
        self.require(alike, f"needs bottoms of {items} items each, got {list(shapes)}")
        return list(shapes[:-1])

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        if bottoms[-1].is_meta:
            return bottoms[:-1]
        kept = bottoms[-1].flatten().nonzero()[:, 0]
        return [bottom.index_select(0, kept) for bottom in bottoms[:-1]]
