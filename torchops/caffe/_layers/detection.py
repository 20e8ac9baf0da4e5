"""SSD's PriorBox and DetectionOutput (Liu et al., 2016)."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchops._harness import Operator
from torchops.caffe._fields import block, each, enum, ignored, positive, real, repeated, table
from torchops.caffe._layers.base import Layer, Shape, Shapes, Tensors
from torchops.caffe._layers.dtypes import as_floats, wide, widened

MAX_BOXES_A_CELL = 1024


class PriorBox(Layer, bottoms=2, required="min_size"):
    """Its bottoms are a feature map and the image, of which it reads only the sizes."""

    prior_box_param = table(
        each("min_size max_size aspect_ratio variance", repeated(real())),
        each("img_size img_h img_w", positive()),
        each("step step_h step_w", real()),
        table(flip=True, clip=False, offset=0.5),
    )

    def setup(self) -> None:
        options = self.options
        for name in ("min_size", "max_size", "aspect_ratio", "variance"):
            usable = all(0 < value < math.inf for value in getattr(options, name))
            self.require(usable, f"{name} must be positive")
        most = len(options.min_size) * (2 + 2 * len(options.aspect_ratio))
        self.require(most <= MAX_BOXES_A_CELL, f"is limited to {MAX_BOXES_A_CELL} boxes a cell")
        self.require(len(options.variance) in (0, 1, 4), "takes 1 or 4 values of variance")
        paired = len(options.max_size) in (0, len(options.min_size))
        paired = paired and all(map(float.__lt__, options.min_size, options.max_size))
        self.require(paired, "needs a larger max_size for each min_size, or none")
        self.image_size, self.steps = self.pair("img_size", "img"), self.pair("step", "step")
        self.require(all(step > 0 for step in self.steps or ()), "step must be positive each way")

        ratios = [1.0]
        for ratio in options.aspect_ratio:
            if all(abs(ratio - known) >= 1e-6 for known in ratios):
                ratios += [ratio, 1 / ratio] if options.flip else [ratio]
        self.corners = []
        # SSD truncates the sizes to whole pixels.
        for index, size in enumerate(map(int, options.min_size)):
            sides = [size] + [math.sqrt(size * int(n)) for n in options.max_size[index : index + 1]]
            boxes = [(side, side) for side in sides]
            boxes += [(size * math.sqrt(r), size / math.sqrt(r)) for r in ratios[1:]]
            self.corners += [[-w / 2, -h / 2, w / 2, h / 2] for w, h in boxes]

    def top_shapes(self, shapes: Shapes) -> list[Shape]:
        for shape in shapes:
            self.require_axes(shape, 4, 4)
            self.require(min(shape[2:]) > 0, f"a bottom is empty: {shape}")
        return [(1, 2, shapes[0][2] * shapes[0][3] * len(self.corners) * 4)]

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        features, options = bottoms[0], self.options
        like: dict[str, Any] = {"dtype": wide(features.dtype), "device": features.device}
        image = self.image_size or bottoms[1].shape[2:]
        corners = torch.tensor(self.corners, **like)
        edges = []
        for axis in (1, 0):
            cells = features.shape[2 + axis]
            centres = torch.arange(cells, **like) + options.offset
            centres = centres * self.steps[axis] if self.steps else centres * image[axis] / cells
            edges.append((centres[:, None, None] + corners[:, 1 - axis :: 2]) / image[axis])
        boxes = torch.stack(torch.broadcast_tensors(edges[0][None], edges[1][:, None]), -1)
        boxes = (boxes.clamp(0, 1) if options.clip else boxes).reshape(-1, 4)
        variances = torch.tensor(options.variance or [0.1], **like).expand_as(boxes)
        return [torch.stack([boxes, variances]).reshape(1, 2, -1).to(features.dtype)]


class DetectionOutput(Layer, required="num_classes"):
    """Its bottoms are the boxes' offsets, the classes' scores, and the priors. OpenCV has clip."""

    detection_output_param = table(
        ignored("save_output_param visualize visualize_threshold save_file"),
        table(num_classes=positive(), share_location=True, background_label_id=0, keep_top_k=-1),
        table(variance_encoded_in_target=False, confidence_threshold=-math.inf, clip=False),
        nms_param=block(table(nms_threshold=0.3, top_k=-1, eta=1.0)),
        code_type=enum("CORNER CENTER_SIZE CORNER_SIZE", "CORNER", first=1),
    )
    bottom_counts = (3, 4)  # a fourth is the image to draw on

    def setup(self) -> None:
        nms = self.options.nms_param
        self.require(nms.nms_threshold >= 0, "nms_threshold must not be negative")
        self.require(0 < nms.eta <= 1, "eta must be above 0 and at most 1")
        self.box_sets = 1 if self.options.share_location else self.options.num_classes

    def top_shapes(self, shapes: Shapes) -> list[Shape]:
        offsets, scores, priors = shapes[:3]
        self.require_axes(offsets, 2)
        fits = len(priors) >= 3 and priors[0] > 0 and priors[1] == 2 and priors[2] % 4 == 0
        fits = fits and math.prod(priors[3:]) == 1
        self.require(fits, f"needs priors of shape (1, 2, 4 * boxes), got {priors}")
        boxes = offsets[0] * priors[2] // 4
        if 0 < 2 * boxes * self.box_sets * 4 == math.prod(offsets):
            cause = f"its offsets are for twice its {priors[2] // 4} priors. TextBoxes' fork makes"
            raise self.spec.error(f"{cause} that many; supply its PriorBox with register_layer")
        self.require_count("offsets", offsets, boxes * self.box_sets * 4)
        self.require_count("scores", scores, boxes * self.options.num_classes)
        return [(1, 1, 1, 7)]  # Caffe's stand-in until it has run

    def decoded(self, offsets: Tensor, priors: Tensor, variances: Tensor) -> Tensor:
        if not self.options.variance_encoded_in_target:
            offsets = offsets * variances
        if self.options.code_type == "CORNER":
            return priors + offsets
        sizes = priors[..., 2:] - priors[..., :2]
        if self.options.code_type == "CORNER_SIZE":
            return priors + offsets * torch.cat([sizes, sizes], -1)
        centres = (priors[..., :2] + priors[..., 2:]) / 2 + offsets[..., :2] * sizes
        halves = offsets[..., 2:].exp() * sizes / 2
        return torch.cat([centres - halves, centres + halves], -1)

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        options, nms = self.options, self.options.nms_param
        offsets, scores, priors = (widened(bottom.detach()) for bottom in bottoms[:3])
        if offsets.is_meta:
            return [bottoms[0].new_empty(1, 1, 1, 7)]
        priors, variances = priors[0].reshape(2, -1, 1, 4).unbind()
        grid = offsets.shape[0], priors.shape[0]
        boxes = self.decoded(offsets.reshape(*grid, self.box_sets, 4), priors, variances)
        boxes = boxes.clamp(0, 1) if options.clip else boxes
        scores = scores.reshape(*grid, options.num_classes)
        eligible = options.background_label_id, options.confidence_threshold
        suppression = nms.top_k, nms.nms_threshold, nms.eta, options.keep_top_k
        rows = detections(boxes, scores, *eligible, *suppression)
        return [as_floats(rows[None, None], max(grid[0], options.num_classes), bottoms[0].dtype)]


def _overlaps(boxes: Tensor, others: Tensor) -> Tensor:
    """Intersection over union; 0 for boxes that do not meet or are inside out."""
    sides = torch.minimum(boxes[..., 2:], others[..., 2:])
    shared = (sides - torch.maximum(boxes[..., :2], others[..., :2])).clamp(min=0).prod(-1)
    areas = [(box[..., 2:] - box[..., :2]).prod(-1) for box in (boxes, others)]
    return torch.where(shared > 0, shared / (areas[0] + areas[1] - shared), 0)


def _survivors(boxes: Tensor, waiting: Tensor, threshold: float, eta: float, most: int) -> Tensor:
    """Greedy suppression in all groups at once: boxes are (groups, K, 4), the best first."""
    kept = torch.zeros_like(waiting)
    groups = torch.arange(len(boxes), device=boxes.device)
    # Each round keeps one more box of every group, so all share the shrinking threshold.
    worst = boxes.new_zeros(waiting.shape)
    while most != 0 and waiting.any():
        found, best = waiting.max(1)
        kept[groups, best] |= found
        if threshold > 0.5:
            threshold *= eta
        worst = torch.maximum(worst, _overlaps(boxes, boxes[groups, best, None]))
        waiting = waiting & ~kept & (worst <= threshold)
        most -= 1
    return kept


def _detect(inputs: "Detections.Inputs") -> Tensor:
    boxes, scores, background, least_score, top_k, threshold, eta, keep_top_k = inputs
    images, _, classes = scores.shape
    scores = scores.transpose(1, 2).flatten(0, 1)
    labels = torch.arange(images * classes, device=scores.device) % classes
    eligible = (scores > least_score) & (labels != background)[:, None]
    groups = eligible.any(1).nonzero()[:, 0]
    rows = boxes.new_empty(0, 7)
    if len(groups):
        width = int(eligible.sum(1).max())
        scores = scores[groups].masked_fill(~eligible[groups], -math.inf)
        scores, order = scores.sort(dim=1, descending=True, stable=True)
        best = slice(width if top_k < 0 else min(width, top_k))
        scores, order = scores[:, best], order[:, best]
        image, label = (n[:, None].expand_as(order) for n in (groups // classes, labels[groups]))
        candidates = boxes.expand(-1, -1, classes, -1)[image, order, label]
        kept = _survivors(candidates, scores > -math.inf, threshold, eta, keep_top_k)
        heads = [column[kept].to(boxes.dtype) for column in (image, label, scores)]
        rows = torch.cat([torch.stack(heads, 1), candidates[kept]], 1)
    if keep_top_k >= 0 and len(rows) > keep_top_k:
        ranking = rows[:, 2].argsort(descending=True, stable=True)
        chosen = [ranking[rows[ranking, 0] == image][:keep_top_k] for image in range(images)]
        rows = rows[torch.cat(chosen).sort().values]
    if len(rows) == 0:  # SSD then gives each image a row of -1
        rows = boxes.new_full((images, 7), -1)
        rows[:, 0] = torch.arange(images)
    return rows


class Detections(Operator):
    """An operator, so that compiled code can hold a loop that depends on the data."""

    name = "caffe_detections"
    has_kernels = False
    waits = True

    class Inputs(NamedTuple):
        boxes: Tensor  # (images, priors, 1 or classes, 4)
        scores: Tensor  # (images, priors, classes)
        background: int
        least_score: float
        top_k: int
        threshold: float
        eta: float
        keep_top_k: int

    reference = staticmethod(_detect)

    def shapes(self, inputs: Inputs) -> Tensor:
        return inputs.boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), 7)


detections = Detections()
