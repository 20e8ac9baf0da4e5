"""Pooling and SPP, with Caffe's sizes and divisors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from torchops._harness import modes
from torchops.caffe._fields import count, each, enum, flag, positive, table
from torchops.caffe._layers import sparse_windows
from torchops.caffe._layers.base import Layer, Shape, Shapes, Tensors, Window
from torchops.caffe._layers.convolution import SHAPES
from torchops.caffe._layers.dtypes import as_floats, widened

_METHOD = enum("MAX AVE STOCHASTIC", "MAX")
_MAX_PYRAMID_HEIGHT = 16


class Pool(NamedTuple):
    method: str
    kernel: Shape
    stride: Shape
    pad: Shape
    ceil: bool = True

    def by_axis(self) -> list[tuple[int, int, int]]:
        return list(zip(self.kernel, self.stride, self.pad, strict=True))

    def sizes(self, bottom: Sequence[Any]) -> list[int]:
        """Under `torch.jit.trace` a size is a tensor."""
        sizes = []
        for size, (kernel, stride, pad) in zip(bottom, self.by_axis(), strict=True):
            steps = (size + 2 * pad - kernel + (stride - 1 if self.ceil else 0)) // stride
            if any(self.pad):  # only then must the last window start in the image
                smaller = torch.minimum if isinstance(size, Tensor) else torch.sym_min
                steps = smaller(steps, (size + pad - 1) // stride)
            sizes.append(steps + 1)
        return sizes

    def torch_agrees(self, exporting: bool) -> bool:
        """Whether torch's pooling is Caffe's for every size of input.

        Torch drops a last window that starts beyond the image. ONNX's runtimes differ on that, and
        on the divisor of a padded window that overhangs.
        """
        for kernel, stride, pad in self.by_axis():
            if 2 * pad > kernel or (self.ceil and stride > kernel - (pad if exporting else 0)):
                return False
            if exporting and self.ceil and self.method == "AVE" and any(self.pad) and stride > 1:
                return False
        return self.method != "STOCHASTIC"

    def padded(self, x: Tensor, value: float) -> Tensor:
        """Exactly the area that the windows cover."""
        widths: list[int] = []
        for axis, steps in enumerate(self.sizes(x.shape[2:])):
            covered = (steps - 1) * self.stride[axis] + self.kernel[axis]
            widths = [self.pad[axis], covered - self.pad[axis] - x.shape[2 + axis], *widths]
        return F.pad(x, widths, value=value)

    def run(self, x: Tensor, training: bool, with_mask: bool) -> Tensors:
        """A mask holds each maximum's index in its plane, or -1 for an empty window."""
        method, kernel, stride, pad, ceil = self
        # Torch's own pooling clips a long kernel, but steps through its pad.
        if self.torch_agrees(modes.is_exported()) and max(pad) <= sparse_windows.SHORT_REACH:
            if method == "AVE":
                return [F.avg_pool2d(x, kernel, stride, pad, ceil, count_include_pad=any(pad))]
            if with_mask:
                return F.max_pool2d(x, kernel, stride, pad, 1, ceil, return_indices=True)
            return [F.max_pool2d(x, kernel, stride, pad, 1, ceil)]
        if method == "MAX" and not (with_mask or self.outreaches(x.shape[2:])):
            return [F.max_pool2d(self.padded(x, torch.finfo(x.dtype).min), kernel, stride)]
        return self.look_up(x, training)[: 1 + with_mask]

    def outreaches(self, sizes: Sequence[int]) -> bool:
        steps = zip(sizes, self.by_axis(), strict=True) if sparse_windows.are_known(sizes) else ()
        return any(max(axis) > max(size, sparse_windows.SHORT_REACH) for size, axis in steps)

    def look_up(self, x: Tensor, training: bool) -> Tensors:
        """Without padding: within each row, then across the rows. MAX also gives its mask."""
        height, width = x.shape[2:]
        steps = zip((height, width), self.sizes((height, width)), self.by_axis(), strict=True)
        rows, columns = (sparse_windows.clipped(x, size, n, *axis) for size, n, axis in steps)
        if self.method == "STOCHASTIC":
            windows = rows.of(columns.of(x, 0.0).movedim(2, 4), 0.0)
            return [_stochastic(windows.permute(0, 1, 4, 2, 5, 3).flatten(4), training)]
        if self.method == "AVE":
            sums = rows.of(columns.of(widened(x), 0.0).sum(4).transpose(2, 3), 0.0).sum(4)
            areas = rows.lengths.clamp(min=1)[:, None] * columns.lengths.clamp(min=1)
            return [(sums.transpose(2, 3) / areas).to(x.dtype).contiguous()]
        lowest = torch.finfo(x.dtype).min
        pixels = torch.arange(height * width, device=x.device).view(height, width).expand_as(x)
        for axis in (columns, rows):
            x, best = axis.of(x, lowest).max(4, keepdim=True)
            pixels = axis.of(pixels, -1).gather(4, best)
            x, pixels = x[..., 0].transpose(2, 3), pixels[..., 0].transpose(2, 3)
        return [x.contiguous(), pixels.contiguous()]


def _stochastic(windows: Tensor, training: bool) -> Tensor:
    """Along the last axis: a value drawn in proportion to its size, or at test time their mean."""
    values = widened(windows)
    if not training:
        total = values.sum(-1) + torch.finfo(torch.float32).tiny
        return ((values * values).sum(-1) / total).to(windows.dtype)
    running = values.detach().cumsum(-1)
    reached = running >= (1 - torch.rand_like(running[..., -1:])) * running[..., -1:]
    return windows.gather(-1, reached.byte().argmax(-1, keepdim=True))[..., 0]


def _global_pool(x: Tensor, method: str, training: bool) -> Tensor:
    """By reductions, as an exported pooling's kernel could not follow the bottom's size."""
    values = x.flatten(2)
    if method == "STOCHASTIC":
        top = _stochastic(values, training)
    else:  # unlike amax, max gives a tie's whole gradient to the first
        top = values.mean(2) if method == "AVE" else values.max(2).values
    return top[(..., *[None] * (x.dim() - 2))]


class Pooling(Layer):
    pooling_param = table(
        each("kernel_size kernel_h kernel_w stride stride_h stride_w", positive()),
        each("pad pad_h pad_w", count()),
        table(pool=_METHOD, global_pooling=False, round_mode=enum("CEIL FLOOR")),
        ceil_mode=flag(),  # the DenseNet fork's name for it
    )

    def setup(self) -> None:
        options = self.options
        kernel = self.pair("kernel_size", "kernel") or (0, 0)
        stride, pad = self.pair("stride", "stride") or (1, 1), self.pair("pad", "pad") or (0, 0)
        if options.global_pooling:
            self.require(not any(kernel), "global_pooling takes no kernel size")
            self.require(stride + pad == (1, 1, 0, 0), "global_pooling takes no stride or pad")
        else:
            self.require(all(kernel), "needs kernel_size, or kernel_h and kernel_w")
            self.require(pad[0] < kernel[0] and pad[1] < kernel[1], "pad must be below the kernel")
        self.require(options.pool != "STOCHASTIC" or not any(pad), "STOCHASTIC takes no pad")
        both = options.round_mode is not None and options.ceil_mode is not None
        self.require(not both, "has both round_mode and ceil_mode")
        ceil = options.round_mode != "FLOOR" and options.ceil_mode is not False
        self.pool = Pool(options.pool, kernel, stride, pad, ceil)
        self.top_counts = (1, 2 if options.pool == "MAX" else 1)

    def top_shapes(self, shapes: Shapes) -> list[Shape]:
        shape = shapes[0]
        self.require_axes(shape, 4, 4)
        sizes = [1, 1] if self.options.global_pooling else self.pool.sizes(shape[2:])
        cause = f"a bottom of shape {shape} is too small for kernel {self.pool.kernel}"
        self.require(min(*sizes, *shape[1:]) > 0, cause)
        return [(*shape[:2], *sizes)] * self.num_tops

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        x = bottoms[0]
        if not self.options.global_pooling:
            top, *masks = self.pool.run(x, training, self.num_tops == 2)
        elif self.num_tops == 2:
            top, *masks = (result[..., None, None] for result in x.flatten(2).max(2))
        else:
            return [_global_pool(x, self.pool.method, training)]
        return [top, *[as_floats(mask, x.shape[2] * x.shape[3], x.dtype) for mask in masks]]

    def windows(self) -> Sequence[Window] | None:
        windows = [Window(s, (kernel - 1) / 2 - pad) for kernel, s, pad in self.pool.by_axis()]
        return None if self.options.global_pooling else windows


class NdPooling(Layer, required="kernel_shape"):
    """video-caffe's, over up to three axes. Its sizes round up, as Pooling's do."""

    pooling_param = table(SHAPES, pool=enum("MAX AVE", "MAX"), global_pooling=False)

    def setup(self) -> None:
        options, axes = self.options, len(self.options.kernel_shape)
        stride, pad = options.stride_shape or (1,) * axes, options.pad_shape or (0,) * axes
        self.pool = Pool(options.pool, options.kernel_shape, stride, pad)
        self.require(len(stride) == len(pad) == axes in (1, 2, 3), "needs 1 to 3 axes alike")
        self.require(all(p < k for k, _, p in self.pool.by_axis()), "pad must be below the kernel")

    def top_shapes(self, shapes: Shapes) -> list[Shape]:
        shape, pool, axes = shapes[0], self.pool, len(self.pool.kernel)
        self.require_axes(shape, 2 + axes, 2 + axes)
        sizes = [1] * axes if self.options.global_pooling else pool.sizes(shape[2:])
        fits = min(*sizes, *shape[1:]) > 0 and not pool.outreaches(shape[2:])
        self.require(fits, f"a bottom of shape {shape} is too small for its windows")
        if pool.method == "AVE" and not self.options.global_pooling:
            is_whole = sizes == pool._replace(ceil=False).sizes(shape[2:])
            self.require(is_whole, f"a window overhangs {shape}, and cuDNN alone knew its average")
        return [(*shape[:2], *sizes)]

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        x, (method, kernel, stride, _, _) = bottoms[0], self.pool
        if self.options.global_pooling:
            return [_global_pool(x, method, training)]
        if method == "MAX":
            pool = (F.max_pool1d, F.max_pool2d, F.max_pool3d)[len(kernel) - 1]
            return [pool(self.pool.padded(x, torch.finfo(x.dtype).min), kernel, stride)]
        average = (F.avg_pool1d, F.avg_pool2d, F.avg_pool3d)[len(kernel) - 1]
        return [average(self.pool.padded(widened(x), 0.0), kernel, stride).to(x.dtype)]


class SPP(Layer, required="pyramid_height"):
    spp_param = table(pyramid_height=positive(most=_MAX_PYRAMID_HEIGHT), pool=_METHOD)

    def top_shapes(self, shapes: Shapes) -> list[Shape]:
        shape, height = shapes[0], self.options.pyramid_height
        self.require_image(shape)
        cuts = [_cut(size, 1 << level) for size in shape[2:] for level in range(height)]
        fits = all(before < length for length, before, _ in cuts)
        self.require(fits, f"a bottom of shape {shape} is too small for the pyramid")
        bins = sum(4**level for level in range(height))
        return [(*shape[:2], 1, 1) if bins == 1 else (shape[0], shape[1] * bins)]

    def binned(self, x: Tensor, bins: int) -> Tensor:
        """Each of the `bins` by `bins` windows as a channel of its own."""
        (rows, *vertical), (columns, *horizontal) = (_cut(size, bins) for size in x.shape[2:])
        filling = torch.finfo(x.dtype).min if self.options.pool == "MAX" else 0.0
        x = F.pad(x, horizontal + vertical, value=filling)
        return x.reshape(*x.shape[:2], bins, rows, bins, columns).transpose(3, 4).flatten(1, 3)

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        x, height = bottoms[0], self.options.pyramid_height
        levels = [x, *(self.binned(x, 1 << level) for level in range(1, height))]
        tops = [_global_pool(level, self.options.pool, training) for level in levels]
        return tops if height == 1 else [torch.cat([top.flatten(1) for top in tops], 1)]


def _cut(size: int, bins: int) -> tuple[int, int, int]:
    """A bin's length, and the pads before and after that make the bins fit."""
    length = (size + bins - 1) // bins
    spare = length * bins - size
    return length, (spare + 1) // 2, spare // 2
