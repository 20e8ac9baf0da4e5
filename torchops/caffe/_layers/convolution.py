"""Convolution, Deconvolution and Im2col, over any number of spatial axes."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional as F

from torchops._harness import modes
from torchops.caffe._errors import MAX_GROWTH
from torchops.caffe._fields import Options, count, each, ignored, positive, repeated, shape, table
from torchops.caffe._fillers import filler
from torchops.caffe._layers import sparse_windows
from torchops.caffe._layers.base import MANY, Blob, Layer, Shape, Shapes, Tensors, Window
from torchops.caffe._layers.sparse_windows import Taps

SHAPES = table(kernel_shape=shape(1), stride_shape=shape(1), pad_shape=shape())
_Bias = Tensor | None
_ByAxes = dict[int, Callable[..., Tensor]]
_CONVOLUTIONS: _ByAxes = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}
_TRANSPOSES: _ByAxes = {1: F.conv_transpose1d, 2: F.conv_transpose2d, 3: F.conv_transpose3d}


class Geometry(NamedTuple):
    """A value for each spatial axis."""

    kernel: Sequence[int]
    stride: Sequence[int]
    pad: Sequence[int]
    dilation: Sequence[int]

    def extents(self) -> list[int]:
        return [d * (k - 1) + 1 for k, d in zip(self.kernel, self.dilation, strict=True)]


class _Sliding(Layer):
    convolution_param = table(
        each("kernel_size stride dilation hole", repeated(positive())),  # hole is DeepLab's
        each("num_output kernel_h kernel_w stride_h stride_w hole_h hole_w", positive()),
        each("pad_h pad_w", count()),
        each("weight_filler bias_filler", filler()),
        ignored("force_nd_im2col cudnn_math_override conv_algos_override"),
        table(pad=repeated(count()), bias_term=True, group=positive(1), axis=1),
    )

    def setup(self) -> None:
        holes = self.per_axis("hole", "hole")
        self.require(not (holes and self.options.dilation), "has both hole and dilation")
        self.written = Geometry(
            self.per_axis("kernel_size", "kernel"),
            self.per_axis("stride", "stride") or [1],
            self.per_axis("pad", "pad") or [0],
            self.options.dilation or holes or [1],
        )
        self.require(self.written.kernel, "needs kernel_size, or kernel_h and kernel_w")
        lengths = sorted({len(values) for values in self.written} - {1})
        self.require(len(lengths) <= 1, f"its lists disagree on the spatial axes: {lengths}")
        self.planar = self.geometry(2)
        kernel, stride, pad, dilation = map(max, self.written)
        self.reaches_far = max(stride, pad, dilation * (kernel - 1)) > sparse_windows.SHORT_REACH

    def per_axis(self, name: str, stem: str) -> list[int]:
        values: list[int] = getattr(self.options, name)
        pair = [getattr(self.options, f"{stem}_{axis}") for axis in "hw"]
        if pair == [None, None]:
            return values
        self.require(not values, f"takes {name}, or {stem}_h and {stem}_w, but not both")
        self.require(stem == "pad" or None not in pair, f"needs both {stem}_h and {stem}_w")
        return [value or 0 for value in pair]

    def geometry(self, axes: int) -> Geometry:
        return Geometry(*[list(v) * axes if len(v) == 1 else v for v in self.written])

    def top_shapes(self, shapes: Shapes) -> list[Shape]:
        self.require_equal(shapes)
        axis = self.axis(self.options.axis, shapes[0])
        channels, *sizes = shapes[0][axis:]
        geometry = self.geometry(len(sizes))
        for name, values in zip(Geometry._fields, geometry, strict=True):
            cause = f"has {len(values)} {name} values for the {len(sizes)} spatial axes"
            self.require(len(values) == len(sizes), f"{cause} of {shapes[0]}")
        result = self.top_sizes(sizes, geometry)
        cause = f"a bottom of shape {shapes[0]} is too small for kernel {tuple(geometry.kernel)}"
        self.require(min(result + sizes, default=1) > 0, cause)
        return [(*shapes[0][:axis], self.top_channels(channels, geometry), *result)] * len(shapes)

    def top_channels(self, channels: int, geometry: Geometry) -> int:
        return channels * math.prod(geometry.kernel)

    def top_sizes(self, sizes: Sequence[int], g: Geometry) -> list[int]:
        """Caffe rounds towards zero, so a kernel may overhang by less than a stride."""
        rooms = [n + 2 * pad - e for n, pad, e in zip(sizes, g.pad, g.extents(), strict=True)]
        pairs = zip(rooms, g.stride, strict=True)
        return [(room + (room < 0) * (stride - 1)) // stride + 1 for room, stride in pairs]

    def taps(self, sizes: Sequence[int], g: Geometry) -> list[Taps]:
        return [Taps(*axis) for axis in zip(sizes, self.top_sizes(sizes, g), *g, strict=True)]

    def top(self, x: Tensor, blobs: Tensors, geometry: Geometry) -> Tensor:
        """`x` is (N, C, *S)."""
        return sparse_windows.to_columns(x, self.taps(x.shape[2:], geometry))

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        tops = []
        for x in bottoms:
            axis = self.options.axis + (x.dim() if self.options.axis < 0 else 0)
            axes = x.dim() - axis - 1
            geometry = self.planar if axes == 2 else self.geometry(axes)
            if axis == 1:
                tops.append(self.top(x, blobs, geometry))
            else:
                top = self.top(x[None].flatten(0, axis), blobs, geometry)
                tops.append(top.reshape(*x.shape[:axis], *top.shape[1:]))
        return tops

    def windows(self) -> Sequence[Window] | None:
        if self.options.axis != 1 or any(len(values) != 2 for values in self.planar):
            return None
        steps = zip(self.planar.stride, self.planar.extents(), self.planar.pad, strict=True)
        return [Window(stride, (extent - 1) / 2 - pad) for stride, extent, pad in steps]


class Im2col(_Sliding):
    """The windows' values as channels."""


class Convolution(_Sliding, bottoms=(1, MANY)):
    top_is_scratch = True

    def setup(self) -> None:
        super().setup()
        self.required("num_output")
        outputs, group = self.options.num_output, self.options.group
        self.require(outputs % group == 0, f"group {group} must divide num_output, {outputs}")
        self.top_counts = (self.num_bottoms, self.num_bottoms)
        self.blob_names = ("weight", "bias") if self.options.bias_term else ("weight",)
        # Where a top could be enormous, the limit on it must be checked first.
        is_modest = 2 * max(self.written.pad) < min(self.written.kernel) and outputs <= MAX_GROWTH
        self.refuses_misfits = is_modest and not (self.reaches_far or type(self) is Deconvolution)

    def top_channels(self, channels: int, geometry: Geometry) -> int:
        cause = f"group {self.options.group} must divide the {channels} channels"
        self.require(channels > 0 and channels % self.options.group == 0, cause)
        return int(self.options.num_output)

    def weight_channels(self, inputs: int) -> Shape:
        return self.options.num_output, inputs // self.options.group

    def blobs(self, shapes: Shapes) -> list[Blob]:
        inputs, *sizes = shapes[0][self.options.axis :]
        geometry = self.geometry(len(sizes))
        weight = (*self.weight_channels(inputs), *geometry.kernel)
        bias = (self.top_channels(inputs, geometry),)
        return [(weight, self.options.weight_filler), (bias, self.options.bias_filler)]

    def top(self, x: Tensor, blobs: Tensors, geometry: Geometry) -> Tensor:
        weight, bias, axes = blobs[0], blobs[1] if len(blobs) > 1 else None, x.dim() - 2
        slides, group = axes in _CONVOLUTIONS, self.options.group or int(weight.shape[0])
        # Over three axes even short pads multiply the image.
        if (self.reaches_far or axes == 3) and slides and sparse_windows.are_known(x.shape[2:]):
            slides = not sparse_windows.is_mostly_padding(self.taps(x.shape[2:], geometry))
        if slides:
            return self.slide(x, weight, bias, geometry, group)
        self.forbid_broadcast(weight.shape[2:], tuple(geometry.kernel))
        return self.look_up(x, weight, bias, self.taps(x.shape[2:], geometry), group)

    def slide(self, x: Tensor, w: Tensor, bias: _Bias, g: Geometry, group: int) -> Tensor:
        if max(g.stride) > 1 and not modes.is_jit_traced():
            widths: list[int] = []  # the zeros that an overhanging kernel reads
            for size, extent, stride, pad in zip(x.shape[2:], g.extents(), *g[1:3], strict=True):
                overhang = extent - size - 2 * pad
                widths = [0, overhang if 0 < overhang < stride and size > 0 else 0, *widths]
            x = F.pad(x, widths) if any(widths) else x
        return _CONVOLUTIONS[x.dim() - 2](x, w, bias, g.stride, g.pad, g.dilation, group)

    def look_up(self, x: Tensor, w: Tensor, bias: _Bias, taps: list[Taps], group: int) -> Tensor:
        """Does what `slide` does, without padding, and over any number of axes."""
        columns = sparse_windows.to_columns(x, taps)
        top = F.conv1d(columns[..., None].flatten(2), w.flatten(1)[..., None], bias, groups=group)
        return top.reshape(*top.shape[:2], *columns.shape[2:])


class ConvolutionDepthwise(Convolution):
    """A kernel for each channel. Its fork reads neither `num_output` nor `group`."""

    def setup(self) -> None:
        self.options = Options(**vars(self.options) | {"num_output": 1, "group": 1})
        super().setup()
        self.options.group = None

    def top_channels(self, channels: int, geometry: Geometry) -> int:
        self.require(channels, "the bottom has no channels")
        return channels

    def weight_channels(self, inputs: int) -> Shape:
        return inputs, 1


class DepthwiseConvolution(Convolution):
    """Its fork has Convolution's code for the CPU, and for the GPU assumes a group a channel."""

    def top_channels(self, channels: int, geometry: Geometry) -> int:
        self.require(self.options.group == channels, f"needs group: {channels}, one a channel")
        return super().top_channels(channels, geometry)


class NdConvolution(Convolution):
    """video-caffe's, which writes its lists as shapes."""

    convolution_param = table(_Sliding.convolution_param, SHAPES)

    def per_axis(self, name: str, stem: str) -> list[int]:
        listed, shaped = super().per_axis(name, stem), getattr(self.options, f"{stem}_shape", None)
        self.require(not (listed and shaped), f"takes {name} or {stem}_shape, but not both")
        return listed or list(shaped or ())


class Deconvolution(Convolution):
    def top_sizes(self, sizes: Sequence[int], g: Geometry) -> list[int]:
        steps = zip(sizes, g.extents(), g.stride, g.pad, strict=True)
        return [stride * (size - 1) + extent - 2 * pad for size, extent, stride, pad in steps]

    def weight_channels(self, inputs: int) -> Shape:
        return inputs, self.options.num_output // self.options.group

    def taps(self, sizes: Sequence[int], g: Geometry) -> list[Taps]:
        return [Taps(*axis) for axis in zip(self.top_sizes(sizes, g), sizes, *g, strict=True)]

    def slide(self, x: Tensor, w: Tensor, bias: _Bias, g: Geometry, group: int) -> Tensor:
        return _TRANSPOSES[x.dim() - 2](x, w, bias, g.stride, g.pad, 0, group, g.dilation)

    def look_up(self, x: Tensor, w: Tensor, bias: _Bias, taps: list[Taps], group: int) -> Tensor:
        columns = F.conv_transpose1d(x[..., None].flatten(2), w.flatten(1)[..., None], groups=group)
        top = sparse_windows.from_columns(columns, taps)
        return top.contiguous() if bias is None else top + bias.view(-1, *[1] * len(taps))

    def windows(self) -> Sequence[Window] | None:
        forward = super().windows()
        return forward and [Window(1 / stride, -centre / stride) for stride, centre in forward]
