"""Batch normalisation: Caffe's, NVCaffe's, and the two layers that forks call BN."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torchops._harness import modes
from torchops.caffe._fields import each, enum, flag, table
from torchops.caffe._fillers import constant, filler
from torchops.caffe._layers.arithmetic import Scale
from torchops.caffe._layers.base import Blob, Layer, Shapes, Tensors
from torchops.caffe._layers.dtypes import widened


def _normalized(x: Tensor, moments: Tensors, affine: Tensors, eps: float, measures: bool) -> Tensor:
    """By the mean and variance in `moments`. If it `measures`, the batch's own replace them."""
    if not affine and (measures or modes.is_jit_traced()):
        # ONNX needs both, and the tracing exporter cannot always size them.
        affine = torch.ones_like(moments[0]), torch.zeros_like(moments[0])
    (weight, bias), (mean, variance) = affine or (None, None), moments
    cudnn = x.is_cuda and torch.backends.cudnn.enabled
    return torch.batch_norm(x, weight, bias, mean, variance, measures, float(measures), eps, cudnn)


def _by_batch(x: Tensor, like: Tensor, affine: Tensors, eps: float) -> Tensors:
    """The top, and the batch's mean and unbiased variance, which are shaped as `like`."""
    mean, variance = torch.zeros_like(like), torch.zeros_like(like)
    if x.numel() == x.shape[1]:  # one value a channel, whose variance torch takes for NaN
        return _normalized(x - x, (mean, variance), affine, eps, False), x.flatten(), variance
    return _normalized(x, (mean, variance), affine, eps, True), mean, variance


def _by_averages(x: Tensor, blobs: Tensors, eps: float, kept: Tensor | float | None) -> Tensor:
    """From mean, variance, weight and bias. With `kept`, the averages' share, by the batch."""
    mean, variance, *affine = (widened(blob).view(-1) for blob in blobs)
    if kept is None:
        return _normalized(x, (mean, variance), affine, eps, False)
    top, batch_mean, unbiased = _by_batch(x, mean, affine, eps)
    if x.numel() > 0:
        with torch.no_grad():
            mean.mul_(kept).add_(batch_mean * (1 - kept))
            variance.mul_(kept).add_(unbiased * (1 - x.shape[1] / x.numel()) * (1 - kept))
    return top


def _true_count(mean_sum: Tensor, variance_sum: Tensor, count: Tensor) -> Tensor:
    """1 in place of NVCaffe's 0, by which mainline Caffe would make the statistics 0."""
    has_statistics = (mean_sum != 0).any() | (variance_sum != 0).any()
    return count.masked_fill((count == 0) & has_statistics, 1)


class BatchNorm(Layer):
    """Its blobs are decaying sums of the batches' means, of their variances, and of 1.

    NVCaffe stores the statistics themselves, and may leave the count at 0. With `scale_bias` or
    a filler the layer is surely NVCaffe's: it has a weight and a bias too, and reads no count.
    """

    batch_norm_param = table(
        each("scale_filler bias_filler", filler(None)),
        table(use_global_stats=flag(), moving_average_fraction=0.999, eps=1e-5, scale_bias=False),
    )
    statistics = ("mean_sum", "variance_sum", "count")
    least_axes = 1
    keeps_grid = refuses_misfits = top_is_scratch = True

    def setup(self) -> None:
        options = self.options
        self.is_nvidias = bool(options.scale_bias or options.scale_filler or options.bias_filler)
        self.blob_names = self.statistics + ("weight", "bias") * self.is_nvidias
        self.strict_dim = not self.is_nvidias
        if self.is_nvidias:  # which overrides the text's multipliers
            self.spec.params = [p._replace(lr_mult=None, decay_mult=None) for p in self.spec.params]

    def blobs(self, shapes: Shapes) -> list[Blob]:
        channels, zeros = shapes[0][1:2] or (1,), constant(0.0)
        self.require(channels[0] or not self.is_nvidias, "the bottom has no channels")
        fillers = self.options.scale_filler or constant(1.0), self.options.bias_filler or zeros
        sums = [(channels, zeros), (channels, zeros), ((1,), constant(self.is_nvidias))]
        return sums + [(channels, fill) for fill in fillers]

    def stored_order(self, shapes: Shapes) -> Sequence[int]:
        """NVCaffe's older files start with the weight and bias, and end with the count."""
        is_older = len(shapes) == 5 and math.prod(shapes[4]) == 1 and shapes[2] != (1,)
        return (2, 3, 4, 0, 1) if is_older else range(len(shapes))

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        x, (mean_sum, variance_sum, count, *affine), options = bottoms[0], blobs, self.options
        if x.dim() == 1:
            return [self.forward([x[:, None]], blobs, training)[0][:, 0]]
        if self.is_nvidias:
            kept = None
            if training and not options.use_global_stats:  # The first batch replaces the zeros.
                kept = variance_sum.any().to(count) * options.moving_average_fraction
            return [_by_averages(x, [*blobs[:2], *affine], max(options.eps, 1e-5), kept)]
        # Looking is cheaper than masking, where it is free.
        is_counted = count.is_cpu and modes.is_concrete(count) and count.item()
        if not training if options.use_global_stats is None else options.use_global_stats:
            divisor = count if is_counted else count.masked_fill(count == 0, 1)
            moments = mean_sum / divisor, variance_sum / divisor
            return [_normalized(x, moments, affine, options.eps, False)]
        top, mean, variance = _by_batch(x, mean_sum, affine, options.eps)
        if x.numel() > 0:
            with torch.no_grad():
                if not is_counted:
                    count.copy_(_true_count(*blobs[:3]))
                mean_sum.mul_(options.moving_average_fraction).add_(mean)
                variance_sum.mul_(options.moving_average_fraction).add_(variance)
                count.mul_(options.moving_average_fraction).add_(1)
        return [top]

    def absorbs(self, reader: Layer | None) -> bool:
        return type(reader) is Scale and reader.is_affine and not self.is_nvidias

    def saved_blobs(self, blobs: Tensors) -> Tensors:
        return [*blobs[:2], _true_count(*blobs[:3]), *blobs[3:]]


class BN(Layer):
    """SegNet's keeps no statistics: they are the batch's, or folded into its weight and bias.

    PSPNet's and ICNet's keeps moving averages after those two. Their fields tell them apart.
    """

    segnets = table(each("scale_filler shift_filler", filler()), bn_mode=enum("LEARN INFERENCE"))
    fillers = each("slope_filler bias_filler", filler())
    bn_param = table(segnets, fillers, momentum=0.9, eps=1e-5, frozen=False)
    least_axes = 2
    keeps_grid = top_is_scratch = True
    strict_dim = False

    def setup(self) -> None:
        written = set(self.spec.as_mapping().get("bn_param", ())) - {"engine"}
        is_segnets, is_pspnets = written <= set(self.segnets), written.isdisjoint(self.segnets)
        cause = "is SegNet's (2 blobs; say so with bn_mode) or PSPNet's (4 blobs; with frozen)"
        self.require(is_segnets != is_pspnets, f"{cause}, but its bn_param has {sorted(written)}")
        self.statistics = ("mean", "variance") * is_pspnets
        self.blob_names = ("weight", "bias", *self.statistics)

    def blobs(self, shapes: Shapes) -> list[Blob]:
        self.require(shapes[0][1], "the bottom has no channels")
        options = self.options
        pspnets = options.slope_filler, options.bias_filler, constant(0.0), constant(options.frozen)
        fillers = pspnets if self.statistics else (options.scale_filler, options.shift_filler)
        return [((1, shapes[0][1], 1, 1), fill) for fill in fillers]

    def learns(self, index: int) -> bool:
        return super().learns(index) and not self.options.frozen

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        x, options = bottoms[0], self.options
        self.forbid_broadcast(x.shape[1:2], blobs[0].shape[1:2])
        if self.statistics:
            kept = options.momentum if training and not options.frozen else None
            return [_by_averages(x, [*blobs[2:], *blobs[:2]], options.eps, kept)]
        if options.bn_mode == "INFERENCE":
            weight, bias = (blob.view(-1, *[1] * (x.dim() - 2)) for blob in blobs)
            return [torch.addcmul(bias, x, weight)]
        weight, bias = (widened(blob).view(-1) for blob in blobs)
        return _by_batch(x, weight, (weight, bias), 1e-9)[:1]  # the fork's fixed eps
