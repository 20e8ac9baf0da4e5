"""Sums, products and maxima: between blobs, with learned factors, or over trailing axes."""

import functools
import math

import torch
from torch import Tensor

from torchops.caffe._fields import enum, integer, real, repeated, table
from torchops.caffe._fillers import filler
from torchops.caffe._layers.base import MANY, Blob, Layer, Shape, Shapes, Tensors
from torchops.caffe._layers.dtypes import widened


class Eltwise(Layer, bottoms=(2, MANY)):
    operations = enum("PROD SUM MAX", "SUM")
    eltwise_param = table(operation=operations, coeff=repeated(real()), stable_prod_grad=True)
    keeps_grid = top_is_scratch = True

    def setup(self) -> None:
        given, needed = self.options.coeff, self.num_bottoms
        self.require(len(given) in (0, needed), f"needs a coeff for each of {needed} bottoms")
        self.require(not given or self.options.operation != "PROD", "PROD takes no coeff")

    def top_shapes(self, shapes: Shapes) -> list[Shape]:
        self.require_equal(shapes)
        return [shapes[0]]

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        first, second, *rest = bottoms
        for bottom in bottoms[1:]:
            self.forbid_broadcast(first.shape, bottom.shape)
        if self.options.operation == "PROD":
            return [functools.reduce(torch.mul, bottoms)]
        if self.options.operation == "MAX":
            # Of the first two the second wins a tie, and after that the earlier.
            return [functools.reduce(lambda a, b: torch.where(b > a, b, a), [second, first, *rest])]
        coeffs = self.options.coeff or [1] * len(bottoms)
        top = first if coeffs[0] == 1 else first * coeffs[0]
        for bottom, coeff in zip(bottoms[1:], coeffs[1:], strict=True):
            top = top + (bottom if coeff == 1 else bottom * coeff)
        return [top]


class Axpy(Layer, bottoms=3):
    """SENet's a x + y, where `a` has a value for each item and channel."""

    top_is_scratch = True

    def top_shapes(self, shapes: Shapes) -> list[Shape]:
        a, x, _ = shapes
        self.require_axes(x, 2)
        self.require_equal(shapes[1:])
        fits = a[:2] == x[:2] and math.prod(a[2:]) == 1
        self.require(fits, f"needs a first bottom of shape {x[:2]}, got {a}")
        return [x]

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        a, x, y = bottoms
        self.forbid_broadcast(x.shape, y.shape)
        return [torch.addcmul(y, a.reshape(*x.shape[:2], *[1] * (x.dim() - 2)), x)]


class _Broadcast(Layer, bottoms=(1, 2)):
    """The operand, a blob or a second bottom, has the shape of some of the first bottom's axes."""

    keeps_grid = top_is_scratch = True

    def operand_shape(self, shapes: Shapes) -> Shape:
        shape, length = shapes[0], len(shapes[1]) if len(shapes) == 2 else self.options.num_axes
        if length == 0:
            return ()
        axis = self.axis(self.options.axis, shape)
        covered = shape[axis:] if length == -1 else shape[axis : axis + length]
        self.require(len(covered) >= length, f"needs {length} axes from {axis} on, got {shape}")
        return covered

    def top_shapes(self, shapes: Shapes) -> list[Shape]:
        expected = self.operand_shape(shapes)
        fits = len(shapes) == 1 or shapes[1] == expected
        self.require(fits, f"needs a second bottom of shape {expected}, got {shapes[-1]}")
        return [shapes[0]]

    def aligned(self, operand: Tensor, x: Tensor) -> Tensor:
        if operand.dim() == 0:
            return operand
        axis = self.options.axis + (x.dim() if self.options.axis < 0 else 0)
        self.forbid_broadcast(operand.shape, x.shape[axis : axis + operand.dim()])
        trailing = x.dim() - axis - operand.dim()
        return operand.reshape(*operand.shape, *[1] * trailing)


_SPAN = table(axis=1, num_axes=integer(1, least=-1))


class Scale(_Broadcast):
    scale_param = table(_SPAN, filler=filler(1.0), bias_term=False, bias_filler=filler())

    def setup(self) -> None:
        learns_scale = self.num_bottoms == 1
        self.blob_names = ("weight",) * learns_scale + ("bias",) * self.options.bias_term
        self.refuses_misfits = learns_scale and self.options.axis == self.options.num_axes == 1
        self.is_affine = self.refuses_misfits and self.options.bias_term

    def blobs(self, shapes: Shapes) -> list[Blob]:
        fillers = {"weight": self.options.filler, "bias": self.options.bias_filler}
        return [(self.operand_shape(shapes), fillers[name]) for name in self.blob_names]

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        x, *operands = *bottoms, *blobs
        scale, *bias = (self.aligned(operand, x) for operand in operands)
        return [torch.addcmul(bias[0], x, scale) if bias else x * scale]


class Bias(_Broadcast):
    bias_param = table(_SPAN, filler=filler())

    def setup(self) -> None:
        self.blob_names = ("bias",) * (self.num_bottoms == 1)

    def blobs(self, shapes: Shapes) -> list[Blob]:
        return [(self.operand_shape(shapes), self.options.filler)]

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        x, bias = *bottoms, *blobs
        return [x + self.aligned(bias, x)]


class Reduction(Layer):
    operations = enum("SUM ASUM SUMSQ MEAN", "SUM", first=1)
    reduction_param = table(operation=operations, axis=0, coeff=1.0)

    def top_shapes(self, shapes: Shapes) -> list[Shape]:
        return [shapes[0][: self.axis(self.options.axis, shapes[0])]]

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        operation = self.options.operation
        terms = widened(bottoms[0]).flatten(self.options.axis)
        if operation in ("ASUM", "SUMSQ"):
            terms = terms.abs() if operation == "ASUM" else terms * terms
        total = terms.mean(-1) if operation == "MEAN" else terms.sum(-1)
        return [(total * self.options.coeff).to(bottoms[0].dtype)]
