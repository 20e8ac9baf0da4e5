"""Convolution, Deconvolution and Im2col, over any number of spatial axes."""

# ruff: noqa: RUF012

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from torchops._harness import modes
from torchops.caffe._errors import Shape
from torchops.caffe._fields import ENGINE, count, flag, ignored, integer, positive, repeated
from torchops.caffe._fillers import filler
from torchops.caffe._layers import sparse_windows
from torchops.caffe._layers.base import MANY, Blob, Layer, Shapes, Tensors, Window, built_in
from torchops.caffe._layers.sparse_windows import Taps

_convolve_by_columns = torch.ops.aten.thnn_conv2d.default  # im2col and a matrix product
_MAX_PRODUCTS_BY_COLUMNS = 1 << 22
_MAX_ITEMS_BY_COLUMNS = 4  # each is a matrix product of its own
_LEAST_COUNTED_OUTPUTS = 32  # with fewer, copying the windows costs more than multiplying them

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

    def inner(self) -> "Geometry":
        return Geometry(self.kernel[1:], self.stride[1:], self.pad[1:], self.dilation[1:])


class _Sliding(Layer):
    blocks = {
        "convolution_param": {
            "num_output": positive(),
            "bias_term": flag(True),
            "kernel_size": repeated(positive()),
            "stride": repeated(positive()),
            "pad": repeated(count()),
            "dilation": repeated(positive()),
            **dict.fromkeys(("kernel_h", "kernel_w", "stride_h", "stride_w"), positive()),
            **dict.fromkeys(("pad_h", "pad_w"), count()),
            # DeepLab's first name for dilation.
            "hole": repeated(positive()),
            **dict.fromkeys(("hole_h", "hole_w"), positive()),
            "group": positive(1),
            "axis": integer(1),
            "weight_filler": filler(),
            "bias_filler": filler(),
            "force_nd_im2col": flag(False),  # picks a kernel in Caffe, not a result
            **ignored("cudnn_math_override conv_algos_override"),
            **ENGINE,
        }
    }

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
        # Caffe's size rounds towards zero, so a kernel may overhang by less than a stride.
        self.may_overhang = max(self.written.stride) > 1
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

    def top_sizes(self, shapes: Shapes) -> tuple[int, Shape]:
        """Checks the bottoms. Returns their axis of channels, and the tops' spatial sizes."""
        self.require_equal(shapes)
        axis = self.axis(self.options.axis, shapes[0])
        sizes = shapes[0][axis + 1 :]
        geometry = self.geometry(len(sizes))
        for name, values in zip(Geometry._fields, geometry, strict=True):
            cause = f"has {len(values)} {name} values for the {len(sizes)} spatial axes"
            self.require(len(values) == len(sizes), f"{cause} of {shapes[0]}")
        steps = zip(sizes, geometry.extents(), geometry.stride, geometry.pad, strict=True)
        result = tuple(self.top_size(*step) for step in steps)
        cause = f"a bottom of shape {shapes[0]} is too small for kernel {tuple(geometry.kernel)}"
        self.require(min(result + sizes, default=1) > 0, cause)
        return axis, result

    def top_size(self, size: int, extent: int, stride: int, pad: int) -> int:
        room = size + 2 * pad - extent
        return room // stride + 1 if room >= 0 else int(room > -stride)

    def fitted(self, x: Tensor, geometry: Geometry) -> Tensor:
        """`x` is (N, C, *S). Adds the zeros that an overhanging kernel reads."""
        if not self.may_overhang or modes.is_jit_traced():
            return x
        widths: list[int] = []
        for size, extent, pad in zip(x.shape[2:], geometry.extents(), geometry.pad, strict=True):
            widths = [0, extent - size - 2 * pad if size + 2 * pad < extent else 0, *widths]
        return F.pad(x, widths) if any(widths) else x

    def slide(self, x: Tensor, blobs: Tensors, geometry: Geometry) -> Tensor:
        raise NotImplementedError

    def taps(self, bottom: Sequence[int], top: Sequence[int], geometry: Geometry) -> list[Taps]:
        return [Taps(*axis) for axis in zip(bottom, top, *geometry, strict=True)]

    def look_up(self, x: Tensor, blobs: Tensors, taps: Sequence[Taps]) -> Tensor:
        """Does what `slide` does, without padding."""
        columns = sparse_windows.to_columns(x, taps)
        return torch.unflatten(columns, 2, [axis.windows for axis in taps])

    def top(self, x: Tensor, blobs: Tensors, geometry: Geometry) -> Tensor:
        sizes = x.shape[2:]
        # Over many axes even short pads multiply the image.
        if (self.reaches_far or len(sizes) > 2) and sparse_windows.are_known(sizes):
            steps = zip(sizes, geometry.extents(), geometry.stride, geometry.pad, strict=True)
            taps = self.taps(sizes, [self.top_size(*step) for step in steps], geometry)
            if sparse_windows.is_mostly_padding(taps):
                return self.look_up(x, blobs, taps)
        return self.slide(x, blobs, geometry)

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        tops = []
        for x in bottoms:
            axis = self.options.axis % x.dim()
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


def _suits_columns(x: Tensor, blobs: Tensors) -> bool:
    """Whether oneDNN, which torch would choose, takes longer to prepare than this to finish."""
    if not (x.is_cpu and x.dtype == torch.float32 and modes.has_plain_sizes(x)):
        return False
    outputs, _, rows, columns = blobs[0].shape
    products = x.numel() * rows * columns * max(outputs, _LEAST_COUNTED_OUTPUTS)
    if not 0 < products <= _MAX_PRODUCTS_BY_COLUMNS or x.shape[0] > _MAX_ITEMS_BY_COLUMNS:
        return False
    return x.is_contiguous() and not (modes.needs_gradient(x, *blobs) or modes.autocasts(x))


@built_in("Convolution")
class Convolution(_Sliding):
    bottom_counts = (1, MANY)
    top_is_scratch = True

    def setup(self) -> None:
        super().setup()
        self.required("num_output")
        outputs, group = self.options.num_output, self.options.group
        self.require(outputs % group == 0, f"group {group} must divide num_output, {outputs}")
        self.top_counts = (self.num_bottoms, self.num_bottoms)
        self.blob_names = ("weight", "bias") if self.options.bias_term else ("weight",)
        is_plain = type(self) is Convolution and not self.reaches_far
        self.is_ordinary = is_plain and self.num_bottoms == self.options.axis == 1
        self.is_dense = group == max(self.written.dilation) == 1

    def top_shapes(self, shapes: Shapes) -> list[Shape]:
        axis, sizes = self.top_sizes(shapes)
        inputs, outputs, group = shapes[0][axis], self.options.num_output, self.options.group
        cause = f"group {group} must divide the {inputs} channels"
        self.require(inputs > 0 and inputs % group == 0, cause)
        return [(*shapes[0][:axis], outputs, *sizes)] * len(shapes)

    def weight_channels(self, inputs: int) -> Shape:
        return self.options.num_output, inputs // self.options.group

    def blobs(self, shapes: Shapes) -> list[Blob]:
        inputs, *sizes = shapes[0][self.options.axis :]
        weight = (*self.weight_channels(inputs), *self.geometry(len(sizes)).kernel)
        bias = Blob((self.options.num_output,), self.options.bias_filler)
        return [Blob(weight, self.options.weight_filler), bias]

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        x = bottoms[0]
        if self.is_ordinary and x.dim() == 4:  # the general way costs a small net a tenth
            kernel, stride, pad, dilation = self.planar
            x = self.fitted(x, self.planar) if self.may_overhang else x
            bias = blobs[1] if len(blobs) > 1 else None
            if self.is_dense and _suits_columns(x, blobs):
                return [_convolve_by_columns(x, blobs[0], kernel, bias, stride, pad)]
            return [F.conv2d(x, blobs[0], bias, stride, pad, dilation, self.options.group)]
        return super().forward(bottoms, blobs, training)

    def slide(self, x: Tensor, blobs: Tensors, geometry: Geometry) -> Tensor:
        bias = blobs[1] if len(blobs) > 1 else None
        return _convolve(self.fitted(x, geometry), blobs[0], bias, geometry, self.options.group)

    def look_up(self, x: Tensor, blobs: Tensors, taps: Sequence[Taps]) -> Tensor:
        columns, weight = sparse_windows.to_columns(x, taps), blobs[0].flatten(1)[..., None]
        bias = blobs[1] if len(blobs) > 1 else None
        top = F.conv1d(columns, weight, bias, groups=self.options.group)
        return torch.unflatten(top, 2, [axis.windows for axis in taps])


@built_in("Deconvolution")
class Deconvolution(Convolution):
    def top_size(self, size: int, extent: int, stride: int, pad: int) -> int:
        return stride * (size - 1) + extent - 2 * pad

    def weight_channels(self, inputs: int) -> Shape:
        return inputs, self.options.num_output // self.options.group

    def slide(self, x: Tensor, blobs: Tensors, geometry: Geometry) -> Tensor:
        bias = blobs[1] if len(blobs) > 1 else None
        return _deconvolve(x, blobs[0], bias, geometry, self.options.group)

    def taps(self, bottom: Sequence[int], top: Sequence[int], geometry: Geometry) -> list[Taps]:
        return super().taps(top, bottom, geometry)

    def look_up(self, x: Tensor, blobs: Tensors, taps: Sequence[Taps]) -> Tensor:
        weight = blobs[0].flatten(1)[..., None]
        columns = F.conv_transpose1d(x.flatten(2), weight, groups=self.options.group)
        top = sparse_windows.from_columns(columns, taps)
        return top + blobs[1].view(-1, *[1] * len(taps)) if len(blobs) > 1 else top.contiguous()

    def windows(self) -> Sequence[Window] | None:
        forward = super().windows()
        return forward and [Window(1 / stride, -centre / stride) for stride, centre in forward]


@built_in("Im2col")
class Im2col(_Sliding):
    def top_shapes(self, shapes: Shapes) -> list[Shape]:
        axis, sizes = self.top_sizes(shapes)
        taps = math.prod(self.geometry(len(sizes)).kernel)
        return [(*shapes[0][:axis], shapes[0][axis] * taps, *sizes)]

    def slide(self, x: Tensor, blobs: Tensors, geometry: Geometry) -> Tensor:
        axes = x.dim() - 2
        x = F.pad(self.fitted(x, geometry), [pad for pad in geometry.pad[::-1] for _ in "lr"])
        for axis, extent in enumerate(geometry.extents()):
            x = x.unfold(2 + axis, extent, geometry.stride[axis])[..., :: geometry.dilation[axis]]
        taps_first = x.permute(0, 1, *range(2 + axes, 2 + 2 * axes), *range(2, 2 + axes))
        return taps_first.flatten(1, 1 + axes)


_POINT = Geometry([1], [1], [0], [1])


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, g: Geometry, group: int) -> Tensor:
    axes = len(g.kernel)
    if axes in _CONVOLUTIONS:
        return _CONVOLUTIONS[axes](x, weight, bias, g.stride, g.pad, g.dilation, group)
    if axes == 0:
        return _convolve(x[..., None], weight[..., None], bias, _POINT, group)[..., 0]
    # Torch stops at three axes. The first's positions join the batch, and its taps the channels.
    x = F.pad(x, [0, 0] * (axes - 1) + [g.pad[0]] * 2)
    taps = x.unfold(2, g.extents()[0], g.stride[0])[..., :: g.dilation[0]]
    folded = taps.movedim((2, -1), (1, 3)).flatten(2, 3).flatten(0, 1)
    top = _convolve(folded, weight.flatten(1, 2), bias, g.inner(), group)
    return torch.unflatten(top, 0, (x.shape[0], taps.shape[2])).transpose(1, 2).contiguous()


def _deconvolve(x: Tensor, weight: Tensor, bias: Tensor | None, g: Geometry, group: int) -> Tensor:
    axes = len(g.kernel)
    if axes in _TRANSPOSES:
        return _TRANSPOSES[axes](x, weight, bias, g.stride, g.pad, 0, group, g.dilation)
    if axes == 0:
        return _deconvolve(x[..., None], weight[..., None], bias, _POINT, group)[..., 0]
    # The adjoint of the above: each position's taps come out as channels, and are added in place.
    items, length, taps = x.shape[0], x.shape[2], g.kernel[0]
    parts = _deconvolve(
        x.transpose(1, 2).flatten(0, 1), weight.flatten(1, 2), None, g.inner(), group
    )
    parts = parts.reshape(items, length, parts.shape[1] // taps, taps, *parts.shape[2:]).transpose(
        1, 2
    )
    starts = torch.arange(length, device=x.device)[:, None] * g.stride[0]
    places = starts + torch.arange(taps, device=x.device) * g.dilation[0]
    size = g.stride[0] * (length - 1) + g.extents()[0]
    top = parts.new_zeros(*parts.shape[:2], size, *parts.shape[4:])
    top = top.index_add(2, places.flatten(), parts.flatten(2, 3))[:, :, g.pad[0] : size - g.pad[0]]
    return top.contiguous() if bias is None else top + bias.view(-1, *[1] * axes)
