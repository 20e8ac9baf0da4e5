"""Layers that divide by a statistic: LRN, MVN, SSD's Normalize, and Softmax."""

import torch
from torch import Tensor
from torch.nn import functional as F

from torchops._harness import modes
from torchops.caffe._fields import enum, positive, table
from torchops.caffe._fillers import filler
from torchops.caffe._layers.base import Blob, Layer, Shape, Shapes, Tensors
from torchops.caffe._layers.dtypes import widened
from torchops.logits import softmax


class LRN(Layer):
    lrn_param = table(
        table(local_size=positive(5), alpha=1.0, beta=0.75, k=1.0),
        norm_region=enum("ACROSS_CHANNELS WITHIN_CHANNEL", "ACROSS_CHANNELS"),
    )
    keeps_grid = True

    def setup(self) -> None:
        size = self.options.local_size
        self.require(size % 2, f"local_size must be odd, got {size}")

    def top_shapes(self, shapes: Shapes) -> list[Shape]:
        self.require_image(shapes[0])
        return [shapes[0]]

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        options, x = self.options, widened(bottoms[0])
        size, squares = options.local_size, x * x
        if options.norm_region == "WITHIN_CHANNEL":
            base = F.avg_pool2d(squares, size, 1, size // 2) * options.alpha + 1  # k is not used
        else:
            channels = x.shape[1]
            reach = size // 2 if modes.is_jit_traced() else min(size // 2, channels)
            padded = F.pad(squares, (0, 0, 0, 0, reach, reach))
            total = padded[:, :channels]
            for shift in range(1, 2 * reach + 1):
                total = total + padded[:, shift : shift + channels]
            base = total * (options.alpha / size) + options.k
        if options.beta == 0.75:  # nearly every net's, and two roots cost far less than a power
            root = base.rsqrt()
            return [(x * root * root.sqrt()).to(bottoms[0].dtype)]
        return [(x * base.pow(-options.beta)).to(bottoms[0].dtype)]


class MVN(Layer):
    mvn_param = table(normalize_variance=True, across_channels=False, eps=1e-09)
    keeps_grid = True

    def top_shapes(self, shapes: Shapes) -> list[Shape]:
        return [shapes[0] + (1,) * (4 - len(shapes[0]))]

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        x = bottoms[0][(..., *[None] * (4 - bottoms[0].dim()))]  # Caffe's top has four axes
        rows = widened(x).flatten(1 if self.options.across_channels else 2)
        rows = rows - rows.mean(-1, keepdim=True)
        if self.options.normalize_variance:
            rows = rows / (safe_sqrt((rows * rows).mean(-1, keepdim=True)) + self.options.eps)
        return [rows.reshape(x.shape).to(x.dtype)]


def safe_sqrt(x: Tensor) -> Tensor:
    """Its gradient at 0 is 0, not infinite."""
    zero = x == 0
    return x.masked_fill(zero, 1).sqrt().masked_fill(zero, 0)


class Normalize(Layer):
    flags = table(across_spatial=True, channel_shared=True)
    norm_param = table(flags, scale_filler=filler(1.0), eps=1e-10)
    blob_names = ("weight",)
    keeps_grid = True
    least_axes = 2

    def blobs(self, shapes: Shapes) -> list[Blob]:
        shape = () if self.options.channel_shared else shapes[0][1:2]
        return [(shape, self.options.scale_filler)]

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        x = widened(bottoms[0])
        if not self.options.channel_shared:
            self.forbid_broadcast(blobs[0].shape, x.shape[1:2])
        axes = list(range(1, x.dim())) if self.options.across_spatial else [1]
        unit = x * ((x * x).sum(axes, keepdim=True) + self.options.eps).rsqrt()
        return [(unit * blobs[0].view(-1, *[1] * (x.dim() - 2))).to(bottoms[0].dtype)]


def portable_softmax(input: Tensor, axis: int) -> Tensor:
    """An exported net needs none of our kernels."""
    return torch.softmax(input, axis) if modes.is_exported() else softmax(input, axis)


class Softmax(Layer):
    softmax_param = table(axis=1)
    keeps_grid = refuses_misfits = True

    def top_shapes(self, shapes: Shapes) -> list[Shape]:
        self.axis(self.options.axis, shapes[0])
        return [shapes[0]]

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        return [portable_softmax(bottoms[0], self.options.axis)]
