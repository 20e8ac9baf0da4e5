"""Layers that resize an image: DeepLab's Interp, and Upsample."""

from collections.abc import Sequence

from torch.nn import functional as F

from torchops.caffe._fields import count, each, flag, integer, positive, table
from torchops.caffe._layers.base import Layer, Shape, Shapes, Tensors


class Interp(Layer, bottoms=(1, 2)):
    """Bilinear resizing that keeps the corners in place. A second bottom lends its size."""

    interp_param = table(
        each("height width", count(0)),
        each("zoom_factor shrink_factor", positive()),
        each("pad_beg pad_end", integer(0, most=0)),
    )

    def setup(self) -> None:
        options = self.options
        factors = (options.zoom_factor is not None) + (options.shrink_factor is not None)
        has_size = options.height > 0 and options.width > 0
        if self.num_bottoms == 2:
            self.require(not (factors or has_size), "takes a second bottom or a size, not both")
        else:
            self.require(factors or has_size, "needs height and width, or a factor")
        # In DeepLab one factor overrides a size, but two do not.
        self.uses_size = has_size and factors != 1

    def sizes(self, shapes: Sequence[Sequence[int]]) -> list[int]:
        options = self.options
        if len(shapes) == 2:
            return list(shapes[1][2:])
        if self.uses_size:
            return [options.height, options.width]
        gaps = [size + options.pad_beg + options.pad_end - 1 for size in shapes[0][2:]]
        return [n // (options.shrink_factor or 1) * (options.zoom_factor or 1) + 1 for n in gaps]

    def top_shapes(self, shapes: Shapes) -> list[Shape]:
        for shape in shapes:
            self.require_image(shape)
        left = min(shapes[0][2:]) + self.options.pad_beg + self.options.pad_end
        self.require(left > 0, f"the pads leave nothing of a bottom of shape {shapes[0]}")
        return [(*shapes[0][:2], *self.sizes(shapes))]

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        x, sizes = bottoms[0], self.sizes([bottom.shape for bottom in bottoms])
        if self.options.pad_beg or self.options.pad_end:
            kept = slice(-self.options.pad_beg, self.options.pad_end or None)
            x = x[:, :, kept, kept]
        return [F.interpolate(x, sizes, mode="bilinear", align_corners=True)]


class Upsample(Layer, bottoms=(1, 2)):
    """With one bottom YOLO's, which repeats pixels; with a pooling's mask, SegNet's unpooling."""

    upsample_param = table(
        each("scale scale_h scale_w upsample_h upsample_w", positive()),
        each("pad_out_h pad_out_w", flag(False)),
    )
    integer_bottoms = (1,)

    def setup(self) -> None:
        given = [name for name, value in vars(self.options).items() if value]
        is_clear = self.num_bottoms == 2 or given == ["scale"]
        self.require(is_clear, f"without a mask as its second bottom it takes scale, got {given}")
        self.size = self.options.upsample_h, self.options.upsample_w
        self.require(all(self.size) or not any(self.size), "needs both upsample_h and upsample_w")
        self.scales = self.pair("scale", "scale") or (2, 2)

    def sizes(self, bottom: Sequence[int]) -> Shape:
        cuts = self.options.pad_out_h, self.options.pad_out_w
        return tuple(self.size[i] or bottom[2 + i] * self.scales[i] - int(cuts[i]) for i in (0, 1))

    def top_shapes(self, shapes: Shapes) -> list[Shape]:
        self.require_equal(shapes)
        self.require_image(shapes[0])
        return [(*shapes[0][:2], *self.sizes(shapes[0]))]

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        x, (height, width) = bottoms[0], self.sizes(bottoms[0].shape)
        if len(bottoms) == 1:
            top = x[:, :, :, None, :, None].expand(-1, -1, -1, self.scales[0], -1, self.scales[1])
        else:
            self.forbid_broadcast(x.shape, bottoms[1].shape)
            places = self.indices(bottoms[1].flatten(2), height * width, "the mask's index")
            top = x.new_zeros(*x.shape[:2], height * width).scatter(2, places, x.flatten(2))
        return [top.reshape(*x.shape[:2], height, width).contiguous()]
