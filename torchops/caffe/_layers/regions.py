"""Faster R-CNN's proposals (Ren et al., 2015), and pooling over such regions.

A region is a row (item, x1, y1, x2, y2) in the image's pixels, with both ends inside it.
"""

import math
import re
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from torchops._harness import Operator
from torchops._numerics import widest_dtype
from torchops.caffe import _fields, _text
from torchops.caffe._fields import each, positive, real, repeated, table
from torchops.caffe._layers.base import Layer, Shape, Shapes, Tensors
from torchops.caffe._layers.detection import MAX_BOXES_A_CELL, detections
from torchops.caffe._layers.dtypes import widened


class Proposal(Layer, bottoms=3, tops=(1, 2)):
    """Its bottoms are the anchors' scores and offsets, and each image's (height, width, scale)."""

    proposal_param = table(
        each("ratio scale", repeated(real())),
        each("feat_stride base_size", positive(16)),
        table(min_size=16.0, pre_nms_topn=positive(6000), post_nms_topn=positive(300)),
        nms_thresh=0.7,
    )
    # The original, in Python, rounds halves to even, has one scale, and gives a column of scores.
    is_python = False

    def setup(self) -> None:
        ratios, scales = self.options.ratio or [0.5, 1, 2], self.options.scale or [8, 16, 32]
        self.require(all(0 < n < math.inf for n in ratios + scales), "anchors must be positive")
        few_enough = len(ratios) * len(scales) <= MAX_BOXES_A_CELL
        self.require(few_enough, f"is limited to {MAX_BOXES_A_CELL} anchors")
        rounded = round if self.is_python else lambda size: math.floor(size + 0.5)
        widths = [(rounded(self.options.base_size / math.sqrt(r)), r) for r in ratios]
        self.anchors = [(w * s, rounded(w * r) * s) for w, r in widths for s in map(float, scales)]

    def top_shapes(self, shapes: Shapes) -> list[Shape]:
        self.require_image(shapes[0])
        (items, _, *grid), anchors, info = shapes[0], len(self.anchors), shapes[2]
        expected = [(items, 2 * anchors, *grid), (items, 4 * anchors, *grid)]
        self.require(list(shapes[:2]) == expected, f"its {anchors} anchors need shapes {expected}")
        fits = info[:1] == (items,) and math.prod(info[1:]) >= 3
        self.require(fits, f"needs a third bottom of shape {(items, 3)}, got {info}")
        tops: list[Shape] = [(1, 5), (1, 1) if self.is_python else (1,)]  # until it has run
        return tops[: self.num_tops]

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        options, (scores, offsets, info) = self.options, (widened(b.detach()) for b in bottoms)
        if scores.is_meta:
            return [scores.new_empty(s) for s in self.top_shapes([tuple(b.shape) for b in bottoms])]
        info, sizes = info.flatten(1)[:, None].to(scores), scores.new_tensor(self.anchors)
        rows, columns = (torch.arange(n, device=scores.device) for n in scores.shape[2:])
        cells = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1)[:, :, None]
        offsets = torch.unflatten(offsets.movedim(1, 3), 3, (len(self.anchors), 4))
        centres = offsets[..., :2] * sizes + (cells * options.feat_stride + options.base_size / 2)
        halves = offsets[..., 2:].exp() * sizes / 2
        boxes = torch.cat([centres - halves, centres + halves], -1).flatten(1, 3)
        last_pixel = scores.new_tensor([0, 0, 1, 1])
        boxes = torch.minimum(boxes, info[..., [1, 0, 1, 0]] - 1).clamp(min=0) + last_pixel
        scales = info[..., [2 if self.is_python or info.shape[2] == 3 else 3, 2]]
        is_small = (boxes[..., 2:] - boxes[..., :2] < options.min_size * scales).any(2)
        scores = scores[:, len(self.anchors) :].movedim(1, 3).flatten(1)
        scores = scores.masked_fill(is_small, -math.inf)[..., None]
        # The original takes these from its configuration, which has more for training.
        usual = options.pre_nms_topn, options.post_nms_topn
        before, after = (12000, 2000) if self.is_python and training else usual
        suppression = before, options.nms_thresh, 1.0, after
        found = detections(boxes[:, :, None], scores, -1, -math.inf, *suppression)
        found = found[found[:, 1] == 0]  # not the rows that stand for no detection
        regions = torch.cat([found[:, :1], found[:, 3:] - last_pixel], 1)
        return [regions, found[:, 2:3] if self.is_python else found[:, 2]][: self.num_tops]


class _PythonProposal(Proposal):
    python_param = table(module="", layer="", param_str="", share_in_parallel=False)
    is_python = True

    def setup(self) -> None:
        # Its YAML is names with numbers or lists. Less this punctuation, that is a prototxt.
        text = re.sub(r"!!python/(tuple|list)|['\"{}]", " ", self.options.param_str)
        source = f"{self.spec.place.source}, the param_str of {self.spec}"
        message = _text.parse(text.replace("(", "[").replace(")", "]"), source)
        fields = table(each("ratios scales", repeated(real())), feat_stride=positive(16))
        given = _fields.read(message, fields, "param_str")
        self.options = _fields.read([], Proposal.proposal_param, "")
        self.options.ratio, self.options.scale = given.ratios, given.scales
        self.options.feat_stride = given.feat_stride
        super().setup()


# By module and class. Their code is never imported.
PYTHON_LAYERS: dict[str, type[Layer]] = {"rpn.proposal_layer.ProposalLayer": _PythonProposal}


def _rounded(values: Tensor) -> Tensor:
    """As C does, with halves away from zero."""
    return values.trunc() + (values.frac() * 2).trunc()


class _RegionPooling(Layer, bottoms=2):
    """Its bottoms are the features and the regions, each of which it divides into bins."""

    integer_bottoms = (1,)
    counts: tuple[int, int]
    # Along one axis, the bins' starts and ends, from the region's and the steps 0 to their number.
    edges: Callable[..., Tensors]

    def top_shapes(self, shapes: Shapes) -> list[Shape]:
        self.require_image(shapes[0])
        regions = shapes[1]
        self.require(math.prod(regions[1:]) == 5, f"needs regions of shape (R, 5), got {regions}")
        return [(regions[0], shapes[0][1], *self.counts)]

    def bins(self, bottoms: Tensors) -> Tensors:
        """Each region's item, and its bins' rows and columns, as (regions, start and end, bins)."""
        # Always in float32, whose rounding moves some edges by a pixel in the forks too.
        x, regions = bottoms[0], bottoms[1].detach().flatten(1).float()
        found = [self.indices(regions[:, 0], x.shape[0], "a region's item")]
        for number, size, column in zip(self.counts, x.shape[2:], (2, 1), strict=True):
            steps = torch.arange(number + 1, dtype=torch.float32, device=x.device)
            edges = self.edges(regions[:, column, None], regions[:, column + 2, None], steps)
            found.append(torch.stack(list(edges), 1).long().clamp(min=0).clamp(max=size))
        return found


def _areas(rows: Tensor, columns: Tensor) -> Tensor:
    return rows.diff(dim=1)[..., None] * columns.diff(dim=1)[:, :, None]


class ROIPooling(_RegionPooling, required="pooled_h pooled_w"):
    """Each bin's maximum, or 0 where it is outside the image."""

    roi_pooling_param = table(each("pooled_h pooled_w", positive()), spatial_scale=1.0)

    def setup(self) -> None:
        self.counts = self.options.pooled_h, self.options.pooled_w

    def edges(self, low: Tensor, high: Tensor, steps: Tensor) -> Tensors:
        first, last = (_rounded(end * self.options.spatial_scale) for end in (low, high))
        cuts = steps * ((last - first + 1).clamp(min=1) / steps[-1])
        return cuts[:, :-1].floor() + first, cuts[:, 1:].ceil() + first

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        x, (items, rows, columns) = bottoms[0], self.bins(bottoms)
        channels = torch.arange(x.shape[1], device=x.device)[:, None, None]
        places = _maxima(x.detach(), items, rows, columns)
        top = x.flatten(2)[items[:, None, None, None], channels, places]
        return [top.masked_fill(_areas(rows, columns) == 0, 0)]


class PSROIPooling(_RegionPooling, required="output_dim group_size spatial_scale"):
    """R-FCN's (Dai et al., 2016): each bin's mean, from channels of its own."""

    psroi_pooling_param = table(each("output_dim group_size", positive()), spatial_scale=real())

    def setup(self) -> None:
        self.counts = self.options.group_size, self.options.group_size

    def top_shapes(self, shapes: Shapes) -> list[Shape]:
        (regions, channels, *_), outputs = super().top_shapes(shapes)[0], self.options.output_dim
        needed = outputs * math.prod(self.counts)
        self.require(channels == needed, f"needs {needed} channels, got {channels}")
        return [(regions, outputs, *self.counts)]

    def edges(self, low: Tensor, high: Tensor, steps: Tensor) -> Tensors:
        first, end = (n * self.options.spatial_scale for n in (_rounded(low), _rounded(high) + 1))
        cuts = steps * ((end - first).clamp(min=0.1) / steps[-1]) + first
        return cuts[:, :-1].floor(), cuts[:, 1:].ceil()

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        x, (items, rows, columns) = bottoms[0], self.bins(bottoms)
        channels = torch.arange(x.shape[1], device=x.device)
        planes = items[:, None, None, None], channels.view(self.options.output_dim, *self.counts)
        # A bin's sum comes from the running sums at its four corners.
        sums = F.pad(x.to(widest_dtype(x)).cumsum(2).cumsum(3), (1, 0, 1, 0))
        above, below = rows[:, :, None, :, None].unbind(1)
        left, right = columns[:, :, None, None].unbind(1)
        strips = [sums[(*planes, y, right)] - sums[(*planes, y, left)] for y in (above, below)]
        return [((strips[1] - strips[0]) / _areas(rows, columns).clamp(min=1)).to(x.dtype)]


def _pixels(edges: Tensor, size: int) -> Tensor:
    """(bins, the longest's length), in which a shorter bin repeats its last pixel."""
    starts, ends = edges[..., None]
    steps = torch.arange(max(int((ends - starts).max()), 1), device=edges.device)
    return torch.minimum(starts + steps, ends - 1).clamp(0, size - 1)


class Maxima(Operator):
    """Where in its plane each bin's first maximum is. An operator, as the work follows the data."""

    name = "caffe_region_maxima"
    has_kernels = False
    waits = True

    class Inputs(NamedTuple):
        features: Tensor
        items: Tensor
        rows: Tensor
        columns: Tensor

    def reference(self, inputs: Inputs) -> Tensor:
        features, places = inputs.features.movedim(1, 3).contiguous(), self.shapes(inputs)
        height, width = features.shape[1:3]
        for place, item, rows, columns in zip(places, *inputs[1:], strict=True):
            ys, xs = _pixels(rows, height), _pixels(columns, width)
            pixels = ys.view(-1, 1) * width + xs.view(-1)
            patch = F.embedding(pixels, features[item].flatten(0, 1))[None].movedim(3, 1)
            _, best = F.max_pool2d(patch, (ys.shape[1], xs.shape[1]), return_indices=True)
            place.copy_(pixels.take(best[0]))
        return places

    def shapes(self, inputs: Inputs) -> Tensor:
        features, items, rows, columns = inputs
        return items.new_empty(items.shape[0], features.shape[1], rows.shape[2], columns.shape[2])


_maxima = Maxima()
