"""Layers that divide by a statistic: BatchNorm, LRN, MVN, SSD's Normalize, and Softmax."""

# ruff: noqa: RUF012

import torch
from torch import Tensor
from torch.nn import functional as F

from torchops._harness import modes
from torchops.caffe._errors import Shape
from torchops.caffe._fields import ENGINE, enum, flag, integer, positive, real
from torchops.caffe._fillers import constant, filler
from torchops.caffe._layers.base import (
    Blob,
    Layer,
    Shapes,
    Tensors,
    built_in,
    portable_softmax,
    widened,
)

SOFTMAX_FIELDS = {"axis": integer(1), **ENGINE}


@built_in("BatchNorm")
class BatchNorm(Layer):
    """Its blobs are decaying sums of the batches' means, of their variances, and of 1.

    NVCaffe stores the statistics themselves, and may leave the count at 0.
    """

    blocks = {
        "batch_norm_param": {
            "use_global_stats": flag(),
            "moving_average_fraction": real(0.999),
            "eps": real(1e-5),
            **ENGINE,
        }
    }
    blob_names = ("mean_sum", "variance_sum", "count")
    keeps_statistics = True
    keeps_grid = True
    top_is_scratch = True

    def top_shapes(self, shapes: Shapes) -> list[Shape]:
        self.require_axes(shapes[0], 1)
        return [shapes[0]]

    def blobs(self, shapes: Shapes) -> list[Blob]:
        channels = shapes[0][1:2] or (1,)
        return [Blob(shape, constant(0.0)) for shape in (channels, channels, (1,))]

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        if bottoms[0].dim() == 1:
            return [self.normalize(bottoms[0][:, None], blobs, training)[:, 0]]
        return [self.normalize(bottoms[0], blobs, training)]

    def normalize(
        self,
        x: Tensor,
        blobs: Tensors,
        training: bool,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> Tensor:
        """With `weight` and `bias` it does the work of a following Scale in the same pass."""
        mean_sum, variance_sum, count = blobs
        options, cudnn = self.options, x.is_cuda and torch.backends.cudnn.enabled
        if weight is None and modes.is_jit_traced():
            # ONNX needs both, and the tracing exporter cannot always size them.
            weight, bias = torch.ones_like(mean_sum), torch.zeros_like(mean_sum)
        # Looking is cheaper than masking, where it is free.
        is_counted = count.is_cpu and modes.is_concrete(count) and count.item()
        if not training if options.use_global_stats is None else options.use_global_stats:
            divisor = count if is_counted else count.masked_fill(count == 0, 1)
            mean, variance = mean_sum / divisor, variance_sum / divisor
            return torch.batch_norm(x, weight, bias, mean, variance, False, 0.0, options.eps, cudnn)

        mean, variance = torch.zeros_like(mean_sum), torch.zeros_like(variance_sum)
        if x.numel() == x.shape[1]:  # one value a channel, whose variance torch takes for NaN
            top = torch.batch_norm(
                x - x, weight, bias, mean, variance, False, 0.0, options.eps, cudnn
            )
            mean = x.flatten()
        else:  # with a momentum of 1 they become the batch's mean and unbiased variance
            top = torch.batch_norm(x, weight, bias, mean, variance, True, 1.0, options.eps, cudnn)
        if x.numel() > 0:
            with torch.no_grad():
                if not is_counted:
                    count.copy_(_true_count(*blobs))
                mean_sum.mul_(options.moving_average_fraction).add_(mean)
                variance_sum.mul_(options.moving_average_fraction).add_(variance)
                count.mul_(options.moving_average_fraction).add_(1)
        return top

    def saved_blobs(self, blobs: Tensors) -> Tensors:
        return [*blobs[:2], _true_count(*blobs)]


def _true_count(mean_sum: Tensor, variance_sum: Tensor, count: Tensor) -> Tensor:
    """1 in place of NVCaffe's 0, by which mainline Caffe would make the statistics 0."""
    has_statistics = (mean_sum != 0).any() | (variance_sum != 0).any()
    return count.masked_fill((count == 0) & has_statistics, 1)


@built_in("LRN")
class LRN(Layer):
    blocks = {
        "lrn_param": {
            "local_size": positive(5),
            "alpha": real(1.0),
            "beta": real(0.75),
            "k": real(1.0),
            "norm_region": enum("ACROSS_CHANNELS WITHIN_CHANNEL", "ACROSS_CHANNELS"),
            **ENGINE,
        }
    }
    keeps_grid = True

    def setup(self) -> None:
        size = self.options.local_size
        self.require(size % 2, f"local_size must be odd, got {size}")

    def top_shapes(self, shapes: Shapes) -> list[Shape]:
        self.require_axes(shapes[0], 4, 4)
        self.require(min(shapes[0][1:]) > 0, f"the bottom is empty: {shapes[0]}")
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


@built_in("MVN")
class MVN(Layer):
    blocks = {
        "mvn_param": {
            "normalize_variance": flag(True),
            "across_channels": flag(False),
            "eps": real(1e-9),
        }
    }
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


@built_in("Normalize")
class Normalize(Layer):
    blocks = {
        "norm_param": {
            "across_spatial": flag(True),
            "channel_shared": flag(True),
            "scale_filler": filler(1.0),
            "eps": real(1e-10),
        }
    }
    blob_names = ("weight",)
    keeps_grid = True

    def top_shapes(self, shapes: Shapes) -> list[Shape]:
        self.require_axes(shapes[0], 2)
        return [shapes[0]]

    def blobs(self, shapes: Shapes) -> list[Blob]:
        shape = () if self.options.channel_shared else shapes[0][1:2]
        return [Blob(shape, self.options.scale_filler)]

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        x = widened(bottoms[0])
        if not self.options.channel_shared:
            self.forbid_broadcast(blobs[0].shape, x.shape[1:2])
        axes = list(range(1, x.dim())) if self.options.across_spatial else [1]
        unit = x * ((x * x).sum(axes, keepdim=True) + self.options.eps).rsqrt()
        return [(unit * blobs[0].view(-1, *[1] * (x.dim() - 2))).to(bottoms[0].dtype)]


@built_in("Softmax")
class Softmax(Layer):
    blocks = {"softmax_param": SOFTMAX_FIELDS}
    keeps_grid = True

    def top_shapes(self, shapes: Shapes) -> list[Shape]:
        self.axis(self.options.axis, shapes[0])
        return [shapes[0]]

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        return [portable_softmax(bottoms[0], self.options.axis)]
