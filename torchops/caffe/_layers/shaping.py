"""Layers that move values without changing them."""

import math
from collections.abc import Sequence

import torch

from torchops.caffe._fields import count, integer, positive, repeated, shape, table
from torchops.caffe._layers.base import ALL, MANY, Layer, Shape, Shapes, Tensors, Window


def _replaced(shape: Shape, axis: int, size: int) -> Shape:
    return *shape[:axis], size, *shape[axis + 1 :]


class _Shaping(Layer):
    integer_bottoms = ALL

    def choose_axis(self, legacy_name: str) -> None:
        axis, legacy = self.options.axis, getattr(self.options, legacy_name)
        self.require(axis is None or legacy is None, f"takes axis or {legacy_name}, but not both")
        self.along: int = next(value for value in (axis, legacy, 1) if value is not None)
        self.keeps_grid = self.along in (0, 1)


class Concat(_Shaping, bottoms=(1, MANY)):
    concat_param = table(axis=integer(), concat_dim=count())

    def setup(self) -> None:
        self.choose_axis("concat_dim")

    def top_shapes(self, shapes: Shapes) -> list[Shape]:
        axis = self.axis(self.along, shapes[0])
        alike = len({(len(shape), _replaced(shape, axis, 0)) for shape in shapes}) == 1
        self.require(alike, f"bottoms may differ only along axis {axis}, got {list(shapes)}")
        return [_replaced(shapes[0], axis, sum(shape[axis] for shape in shapes))]

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        return [torch.cat(list(bottoms), self.along)]


class Slice(_Shaping, tops=(1, MANY)):
    slice_param = table(axis=integer(), slice_dim=count(), slice_point=repeated(count()))

    def setup(self) -> None:
        self.choose_axis("slice_dim")
        points = self.options.slice_point
        rising = [0, *points] == sorted({0, *points})
        self.require(rising, f"slice points must rise from above 0, got {points}")
        if points:
            self.top_counts = (len(points) + 1, len(points) + 1)

    def lengths(self, size: int) -> list[int]:
        points = self.options.slice_point
        if not points:
            return [size // self.num_tops] * self.num_tops
        return [end - start for start, end in zip([0, *points], [*points, size], strict=True)]

    def top_shapes(self, shapes: Shapes) -> list[Shape]:
        axis = self.axis(self.along, shapes[0])
        lengths = self.lengths(shapes[0][axis])
        fits = sum(lengths) == shapes[0][axis] and lengths[-1] >= 0
        how = f"at {self.options.slice_point}" if self.options.slice_point else f"in {len(lengths)}"
        self.require(fits, f"cannot slice axis {axis} of {shapes[0]} {how}")
        return [_replaced(shapes[0], axis, length) for length in lengths]

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        return torch.split(bottoms[0], self.lengths(bottoms[0].shape[self.along]), self.along)


class Split(_Shaping, tops=(1, MANY)):
    split_param = table()
    keeps_grid = True

    def top_shapes(self, shapes: Shapes) -> list[Shape]:
        return [shapes[0]] * self.num_tops

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        return [bottoms[0]] * self.num_tops


class Silence(Split, bottoms=(1, MANY), tops=0):
    """It only reads its bottoms, so that they are no outputs."""


class Flatten(_Shaping):
    flatten_param = table(axis=1, end_axis=-1)

    def top_shapes(self, shapes: Shapes) -> list[Shape]:
        shape = shapes[0]
        first, last = self.axis(self.options.axis, shape), self.axis(self.options.end_axis, shape)
        self.require(first <= last + 1, f"end_axis comes before axis in a bottom of shape {shape}")
        return [(*shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :])]

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        x = bottoms[0]
        first, last = self.options.axis % x.dim(), self.options.end_axis % x.dim()
        return [x.flatten(first, last) if first <= last else x.unsqueeze(first)]


class Reshape(_Shaping):
    dims = shape(least=-1)._replace(default=())
    reshape_param = table(shape=dims, axis=0, num_axes=integer(-1, least=-1))

    def setup(self) -> None:
        self.require(self.options.shape.count(-1) <= 1, "at most one dim may be -1")

    def span(self, axes: int) -> tuple[int, int]:
        start = self.options.axis + (axes + 1 if self.options.axis < 0 else 0)
        return start, axes if self.options.num_axes == -1 else start + self.options.num_axes

    def target(self, bottom: Sequence[int]) -> list[int]:
        start, end = self.span(len(bottom))
        dims = [dim or bottom[start + i] for i, dim in enumerate(self.options.shape)]
        return [*bottom[:start], *dims, *bottom[end:]]

    def top_shapes(self, shapes: Shapes) -> list[Shape]:
        bottom, dims = shapes[0], self.options.shape
        start, end = self.span(len(bottom))
        last_copied = max((i for i, dim in enumerate(dims) if dim == 0), default=-1)
        fits = 0 <= start <= end <= len(bottom) and start + last_copied < len(bottom)
        self.require(fits, f"reshape_param names an axis that a bottom of shape {bottom} lacks")
        target = self.target(bottom)
        known = math.prod(dim for dim in target if dim != -1)
        top = tuple(math.prod(bottom) // max(known, 1) if dim == -1 else dim for dim in target)
        fits = math.prod(top) == math.prod(bottom) and (known > 0 or -1 not in target)
        self.require(fits, f"cannot reshape {bottom} to {tuple(target)}")
        return [top]

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        return [bottoms[0].reshape(self.target(bottoms[0].shape))]


class Permute(_Shaping):
    permute_param = table(order=repeated(count()))

    def setup(self) -> None:
        order = self.options.order
        self.require(len(set(order)) == len(order), f"order repeats an axis: {order}")

    def order(self, axes: int) -> list[int]:
        return [*self.options.order, *(i for i in range(axes) if i not in self.options.order)]

    def top_shapes(self, shapes: Shapes) -> list[Shape]:
        return [tuple(shapes[0][self.axis(i, shapes[0])] for i in self.order(len(shapes[0])))]

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        return [bottoms[0].permute(self.order(bottoms[0].dim())).contiguous()]


class Tile(_Shaping, required="tiles"):
    tile_param = table(axis=1, tiles=positive())

    def setup(self) -> None:
        self.keeps_grid = self.options.axis in (0, 1)

    def top_shapes(self, shapes: Shapes) -> list[Shape]:
        axis = self.axis(self.options.axis, shapes[0])
        return [_replaced(shapes[0], axis, shapes[0][axis] * self.options.tiles)]

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        repeats = [1] * bottoms[0].dim()
        repeats[self.options.axis] = self.options.tiles
        return [bottoms[0].repeat(repeats)]


class Crop(_Shaping, bottoms=2):
    crop_param = table(axis=2, offset=repeated(count()))

    def offsets(self, axes: int) -> list[int]:
        """For the axes from `axis` on."""
        given: list[int] = self.options.offset
        return given if len(given) > 1 else (given or [0]) * (axes - self.options.axis % axes)

    def top_shapes(self, shapes: Shapes) -> list[Shape]:
        bottom, reference = shapes
        axis = self.axis(self.options.axis, bottom)
        self.require_axes(reference, len(bottom), len(bottom))
        offsets, cropped = self.offsets(len(bottom)), len(bottom) - axis
        self.require(len(offsets) == cropped, f"has {len(offsets)} offsets for {cropped} axes")
        fits = all(n + reference[i] <= bottom[i] for i, n in enumerate(offsets, axis))
        self.require(fits, f"cannot crop {bottom} to {reference} at offsets {offsets}")
        return [bottom[:axis] + reference[axis:]]

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        x, reference = bottoms
        for axis, offset in enumerate(self.offsets(x.dim()), self.options.axis % x.dim()):
            x = x.narrow(axis, offset, reference.shape[axis])
        return [x.clone()]  # dense, and in the bottom's memory format

    def windows(self) -> Sequence[Window] | None:
        return [Window(1, offset) for offset in [0, *self.offsets(4)][-2:]]


class CropCenter(_Shaping):
    """waifu2x's. It cuts `crop_size` from both ends of each axis."""

    crop_center_param = table(crop_size=repeated(count()))

    def top_shapes(self, shapes: Shapes) -> list[Shape]:
        margins = self.options.crop_size
        self.require_axes(shapes[0], len(margins), len(margins))
        top = tuple(size - 2 * margin for size, margin in zip(shapes[0], margins, strict=True))
        self.require(min(top, default=1) > 0, f"crop_size {margins} leaves nothing of {shapes[0]}")
        return [top]

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        return [bottoms[0][tuple(slice(n, -n or None) for n in self.options.crop_size)].clone()]


class ShuffleChannel(_Shaping):
    shuffle_channel_param = table(group=positive(1))
    least_axes = 2
    keeps_grid = True

    def top_shapes(self, shapes: Shapes) -> list[Shape]:
        group, channels = self.options.group, shapes[0][1]
        self.require(channels % group == 0, f"group {group} must divide the {channels} channels")
        return [shapes[0]]

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        x, group = bottoms[0], self.options.group
        grouped = x.reshape(x.shape[0], group, x.shape[1] // group, *x.shape[2:])
        return [grouped.transpose(1, 2).flatten(1, 2)]


class Reorg(_Shaping, required="stride"):
    """YOLOv2's. It is not space-to-depth: Darknet reads the bottom's memory in another shape."""

    reorg_param = table(stride=positive(), reverse=False)

    def top_shape(self, bottom: Sequence[int]) -> Shape:
        (items, channels, height, width), s = bottom, self.options.stride
        if self.options.reverse:
            return items, channels // (s * s), height * s, width * s
        return items, channels * s * s, height // s, width // s

    def top_shapes(self, shapes: Shapes) -> list[Shape]:
        self.require_image(shapes[0])
        top, s = self.top_shape(shapes[0]), self.options.stride
        fits = shapes[0][1] % (s * s) == 0 and math.prod(top[1:]) == math.prod(shapes[0][1:])
        self.require(fits, f"stride {s} must divide the sizes of {shapes[0]}, its channels twice")
        return [top]

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        x, s = bottoms[0], self.options.stride
        items, planes, height, width = x.shape[0], x.shape[1] // (s * s), x.shape[2], x.shape[3]
        if self.options.reverse:
            moved = x.reshape(items, s, s, planes, height, width).permute(0, 3, 4, 1, 5, 2)
        else:
            moved = x.reshape(items, planes, height, s, width, s).permute(0, 3, 5, 1, 2, 4)
        return [moved.reshape(self.top_shape(x.shape))]
