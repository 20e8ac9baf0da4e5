"""Losses, and Accuracy. Labels are floats in Caffe, and here may be integers too."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from torchops._harness import modes
from torchops.caffe._binary import load_blob
from torchops.caffe._fields import enum, flag, integer, positive, repeated, string, table
from torchops.caffe._fillers import filler
from torchops.caffe._layers.base import Blob, Layer, Shape, Shapes, Tensors
from torchops.caffe._layers.dtypes import wide, widened
from torchops.caffe._layers.normalization import Softmax, portable_softmax, safe_sqrt
from torchops.logits import cross_entropy, log_softmax

_NORMALIZATIONS = enum("FULL VALID BATCH_SIZE NONE")
_LOSS_FIELDS = table(ignore_label=integer(), normalization=_NORMALIZATIONS, normalize=flag())
# Caffe's floors under a probability whose logarithm it takes.
_FLT_MIN = torch.finfo(torch.float32).tiny
_LOG_THRESHOLD = 1e-20
_NO_LABEL = 1 << 40  # beyond any label of Caffe's


def _floored(value: Tensor, floor: float) -> Tensor:
    """As in Caffe, the floor changes the value but not the gradient."""
    value = value.clamp(min=torch.finfo(value.dtype).min)
    return value.detach().clamp(min=floor) + (value - value.detach())


def _mean_per_item(values: Tensor) -> Tensor:
    """The sum over the number of items, or 0 for none."""
    return values.sum() / (values.shape[0] or 1)


def _by_class(scores: Tensor, axis: int) -> Tensor:
    """(outer, classes, inner)."""
    axis %= scores.dim()
    return scores[None, ..., None].flatten(axis + 2).flatten(0, axis)


class _Scoring(Layer, bottoms=2):
    integer_bottoms = (1,)

    def require_labels(self, shapes: Shapes, axis: int) -> int:
        """Checks that there is one for each prediction, and returns the number of classes."""
        axis = self.axis(axis, shapes[0])
        self.require(shapes[0][axis] > 0, f"the scores have no classes: {shapes[0]}")
        self.require_count("labels", shapes[1], math.prod(shapes[0]) // shapes[0][axis])
        return shapes[0][axis]

    def labels(self, values: Tensor, scores: Tensor, ignored: int | None) -> tuple[Tensor, Tensor]:
        """Indices, 0 where ignored, and whether each counts. Both are (outer, 1, inner)."""
        values = values.reshape(scores.shape[0], 1, scores.shape[2])
        counted = values.long() != (_NO_LABEL if ignored is None else ignored)
        return self.indices(values.masked_fill(~counted, 0), scores.shape[1], "label"), counted


class _Loss(_Scoring):
    is_loss = True
    # From the bottoms and the blobs.
    loss: Callable[..., Tensor]

    def top_shapes(self, shapes: Shapes) -> list[Shape]:
        alike = shapes[0][:1] == shapes[1][:1] != ()
        self.require(alike, f"needs bottoms with equally many items, got {list(shapes[:2])}")
        self.check(shapes)
        return [(), shapes[0]][: self.num_tops]

    def check(self, shapes: Shapes) -> None:
        for shape in shapes[1:]:
            self.require_count("targets", shape, math.prod(shapes[0]))

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        x, loss = bottoms[0], self.loss(bottoms, blobs)
        probabilities = [portable_softmax(x, self.options.axis)] if self.num_tops == 2 else []
        return [loss if modes.autocasts(x) else loss.to(x.dtype), *probabilities]

    def normalized(self, total: Tensor, items: int, counted: Tensor, default: str) -> Tensor:
        fields = self.given.loss_param
        legacy = {None: default, True: "VALID", False: "BATCH_SIZE"}[fields.normalize]
        mode = fields.normalization or legacy
        if mode == "VALID":
            return total / counted.sum().clamp(min=1)
        return total / ({"FULL": counted.numel(), "BATCH_SIZE": items, "NONE": 1}[mode] or 1)


class SoftmaxWithLoss(_Loss, tops=(1, 2)):
    softmax_param = Softmax.softmax_param
    loss_param = _LOSS_FIELDS
    softmaxloss_param = table(ignore_label=repeated(integer()))  # DeepLab's

    def setup(self) -> None:
        labels = [self.given.loss_param.ignore_label, *self.given.softmaxloss_param.ignore_label]
        self.ignored = [label for label in labels if label is not None] or [_NO_LABEL]

    def check(self, shapes: Shapes) -> None:
        self.require_labels(shapes, self.options.axis)

    def loss(self, bottoms: Tensors, blobs: Tensors) -> Tensor:
        scores, ignored = _by_class(bottoms[0], self.options.axis), self.ignored[0]
        labels = bottoms[1].detach().long().reshape(scores.shape[0], scores.shape[2])
        for other in self.ignored[1:]:
            labels = labels.masked_fill(labels == other, ignored)
        per_label = F.cross_entropy if modes.is_exported() else cross_entropy
        try:
            losses = per_label(scores, labels, ignore_index=ignored, reduction="none")
        except IndexError:
            stray = (labels != ignored) & ((labels < 0) | (labels >= scores.shape[1]))
            values = bottoms[1].reshape(labels.shape)[stray]
            raise self.out_of_range(values, scores.shape[1], "label") from None
        total = -_floored(-widened(losses), math.log(_FLT_MIN)).sum()
        return self.normalized(total, scores.shape[0], labels != ignored, "VALID")


class InfogainLoss(_Loss, bottoms=(2, 3), tops=(1, 2)):
    """The matrix is a third bottom, or is read from the file `source`."""

    infogain_loss_param = table(source=string(), axis=1)
    loss_param = _LOSS_FIELDS

    def constants(self) -> dict[str, Tensor]:
        if self.num_bottoms == 3:
            return {}
        self.required("source")
        return {"infogain": load_blob(self.spec.file("source", self.options.source))}

    def check(self, shapes: Shapes) -> None:
        classes = self.require_labels(shapes, self.options.axis)
        if self.num_bottoms == 3:
            self.require_count("infogain values", shapes[2], classes * classes)

    def loss(self, bottoms: Tensors, blobs: Tensors) -> Tensor:
        scores = widened(_by_class(bottoms[0], self.options.axis))
        classes, matrix = scores.shape[1], [*bottoms, *blobs][2]
        if matrix.numel() != classes * classes:
            raise self.spec.error(f"its source has {matrix.numel()} values for {classes} classes")
        labels, counted = self.labels(bottoms[1], scores, self.given.loss_param.ignore_label)
        gains = matrix.detach().reshape(classes, classes)[labels[:, 0]].transpose(1, 2)
        scores = scores.masked_fill(~counted, 0)
        logs = scores.log_softmax(1) if modes.is_exported() else log_softmax(scores, 1)
        total = -(gains * counted * _floored(logs, math.log(_LOG_THRESHOLD))).sum()
        return self.normalized(total, scores.shape[0], counted, "VALID")


class SigmoidCrossEntropyLoss(_Loss):
    loss_param = _LOSS_FIELDS

    def loss(self, bottoms: Tensors, blobs: Tensors) -> Tensor:
        logits, ignored = widened(bottoms[0]), self.options.ignore_label
        targets = bottoms[1].reshape(logits.shape).to(logits.dtype)
        counted = targets.long() != (_NO_LABEL if ignored is None else ignored)
        logits = logits.masked_fill(~counted, 0)
        losses = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
        return self.normalized((losses * counted).sum(), logits.shape[0], counted, "BATCH_SIZE")


class EuclideanLoss(_Loss):
    def loss(self, bottoms: Tensors, blobs: Tensors) -> Tensor:
        values = widened(bottoms[0])
        errors = values - bottoms[1].reshape(values.shape).to(values.dtype)
        return _mean_per_item(errors * errors) / 2


class SmoothL1Loss(_Loss, bottoms=(2, 4)):
    """Fast R-CNN's. A third bottom weighs the errors, and a fourth their losses."""

    smooth_l1_loss_param = table(sigma=1.0)
    loss_param = _LOSS_FIELDS

    def setup(self) -> None:
        self.require(1e-9 < self.options.sigma < 1e9, "sigma must be from 1e-9 to 1e9")
        is_clear = self.given.loss_param.normalization is self.given.loss_param.normalize is None
        self.require(is_clear, "R-CNN's forks ignore a normalization, but R-FCN's applies it")

    def loss(self, bottoms: Tensors, blobs: Tensors) -> Tensor:
        values = widened(bottoms[0])
        others: list[Any] = [bottom.reshape(values.shape).to(values) for bottom in bottoms[1:]]
        targets, inside, outside = [*others, 1, 1][:3]
        errors, square = ((values - targets) * inside).abs(), self.options.sigma**2
        near = errors.clamp(max=1 / square)
        return _mean_per_item((near * near * (square / 2) + (errors - near)) * outside)


class _OneLabelAnItem(_Loss):
    def check(self, shapes: Shapes) -> None:
        self.require_count("labels", shapes[1], shapes[0][0])

    def scores_and_labels(self, bottoms: Tensors) -> tuple[Tensor, Tensor]:
        scores = widened(bottoms[0])[..., None].flatten(1)
        labels = bottoms[1].reshape(scores.shape[0], 1)
        return scores, self.indices(labels, scores.shape[1], "label")


class HingeLoss(_OneLabelAnItem):
    hinge_loss_param = table(norm=enum("L1 L2", "L1", first=1))

    def loss(self, bottoms: Tensors, blobs: Tensors) -> Tensor:
        scores, labels = self.scores_and_labels(bottoms)
        margins = torch.relu(1 + scores.scatter(1, labels, -scores.gather(1, labels)))
        return _mean_per_item(margins if self.options.norm == "L1" else margins * margins)


class MultinomialLogisticLoss(_OneLabelAnItem):
    def loss(self, bottoms: Tensors, blobs: Tensors) -> Tensor:
        probabilities, labels = self.scores_and_labels(bottoms)
        return _mean_per_item(-_floored(probabilities.gather(1, labels), _LOG_THRESHOLD).log())


class CenterLoss(_OneLabelAnItem, required="num_output"):
    """Half the squared distance to the class's centre (Wen et al., 2016)."""

    center_loss_param = table(num_output=positive(), center_filler=filler(), axis=positive(1, 1))
    blob_names = ("centers",)

    def blobs(self, shapes: Shapes) -> list[Blob]:
        return [((self.options.num_output, math.prod(shapes[0][1:])), self.options.center_filler)]

    def loss(self, bottoms: Tensors, blobs: Tensors) -> Tensor:
        features, items = widened(bottoms[0])[..., None].flatten(1), bottoms[0].shape[0]
        labels = self.indices(bottoms[1].reshape(items), self.options.num_output, "label")
        centres = widened(blobs[0].index_select(0, labels))
        self.forbid_broadcast(features.shape, centres.shape)
        # A centre's gradient in the objective is the paper's update, not the derivative: the sum
        # of its items' differences over one more than their number, whatever the loss's weight.
        counts = labels.new_ones(blobs[0].shape[0]).scatter_add(0, labels, torch.ones_like(labels))
        weight = next(iter(self.spec.common.loss_weight), 1.0) or 1.0
        rates = items / weight / counts[labels, None].to(centres)
        errors = features - centres.detach() - (centres - centres.detach()) * rates
        return _mean_per_item(errors * errors) / 2


class ContrastiveLoss(_Loss, bottoms=3):
    contrastive_loss_param = table(margin=1.0, legacy_version=False)
    integer_bottoms = (2,)

    def check(self, shapes: Shapes) -> None:
        self.require_count("features", shapes[1], math.prod(shapes[0]))
        self.require_count("similarity labels", shapes[2], shapes[0][0])

    def loss(self, bottoms: Tensors, blobs: Tensors) -> Tensor:
        first, second = (widened(bottom)[..., None].flatten(1) for bottom in bottoms[:2])
        similar = bottoms[2].reshape(first.shape[0]).long() != 0
        self.forbid_broadcast(first.shape, second.shape)
        squares = (first - second).square().sum(1)
        if self.options.legacy_version:
            apart = torch.relu(self.options.margin - squares)
        else:
            apart = torch.relu(self.options.margin - safe_sqrt(squares)).square()
        return _mean_per_item(torch.where(similar, squares, apart)) / 2


class Accuracy(_Scoring, tops=(1, 2)):
    """A class that ties with the label counts against it. A second top is per class."""

    accuracy_param = table(top_k=positive(1), axis=1, ignore_label=integer())

    def top_shapes(self, shapes: Shapes) -> list[Shape]:
        classes, top_k = self.require_labels(shapes, self.options.axis), self.options.top_k
        self.require(top_k <= classes, f"top_k is {top_k}, but there are {classes} classes")
        return [(), (classes,)][: self.num_tops]

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        scores = _by_class(bottoms[0].detach(), self.options.axis)
        labels, counted = self.labels(bottoms[1], scores, self.options.ignore_label)
        rank = (scores >= scores.gather(1, labels)).sum(1, keepdim=True)
        hits = counted & (rank >= 1) & (rank <= self.options.top_k)  # NaN has rank 0
        tallies = [(hits.sum(), counted.sum())]
        if self.num_tops == 2:
            zeros, classes = labels.new_zeros(scores.shape[1]), labels.flatten()
            right, seen = (zeros.index_add(0, classes, n.flatten().long()) for n in (hits, counted))
            tallies.append((right, seen))
        dtype = scores.dtype
        return [(n.to(wide(dtype)) / total.clamp(min=1)).to(dtype) for n, total in tallies]
