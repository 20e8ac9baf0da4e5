"""Batch normalisation."""

import torch
from torch import Tensor

from torchops._harness import modes
from torchops.caffe._fields import flag, table
from torchops.caffe._fillers import constant
from torchops.caffe._layers.arithmetic import Scale
from torchops.caffe._layers.base import Blob, Layer, Shapes, Tensors


def _by_statistics(
    x: Tensor, mean: Tensor, variance: Tensor, eps: float, *affine: Tensor
) -> Tensor:
    if not affine and modes.is_jit_traced():
        # ONNX needs both, and the tracing exporter cannot always size them.
        affine = torch.ones_like(mean), torch.zeros_like(mean)
    weight, bias = affine or (None, None)
    cudnn = x.is_cuda and torch.backends.cudnn.enabled
    return torch.batch_norm(x, weight, bias, mean, variance, False, 0.0, eps, cudnn)


def _by_batch(x: Tensor, like: Tensor, eps: float, *affine: Tensor) -> Tensors:
    """The top, and the batch's mean and unbiased variance, which are shaped as `like`."""
    mean, variance = torch.zeros_like(like), torch.zeros_like(like)
    if x.numel() == x.shape[1]:  # one value a channel, whose variance torch takes for NaN
        return _by_statistics(x - x, mean, variance, eps, *affine), x.flatten(), variance
    weight, bias = affine or (torch.ones_like(like), torch.zeros_like(like))
    cudnn = x.is_cuda and torch.backends.cudnn.enabled
    # With a momentum of 1 the two become the batch's own.
    return torch.batch_norm(x, weight, bias, mean, variance, True, 1.0, eps, cudnn), mean, variance


def _true_count(mean_sum: Tensor, variance_sum: Tensor, count: Tensor) -> Tensor:
    """1 in place of NVCaffe's 0, by which mainline Caffe would make the statistics 0."""
    has_statistics = (mean_sum != 0).any() | (variance_sum != 0).any()
    return count.masked_fill((count == 0) & has_statistics, 1)


class BatchNorm(Layer):
    """Its blobs are decaying sums of the batches' means, of their variances, and of 1.

    NVCaffe stores the statistics themselves, and may leave the count at 0.
    """

    batch_norm_param = table(use_global_stats=flag(), moving_average_fraction=0.999, eps=1e-5)
    statistics = ("mean_sum", "variance_sum", "count")
    blob_names = statistics
    least_axes = 1
    keeps_grid = refuses_misfits = top_is_scratch = True

    def blobs(self, shapes: Shapes) -> list[Blob]:
        channels = shapes[0][1:2] or (1,)
        return [(shape, constant(0.0)) for shape in (channels, channels, (1,))]

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        x, (mean_sum, variance_sum, count, *affine), options = bottoms[0], blobs, self.options
        if x.dim() == 1:
            return [self.forward([x[:, None]], blobs, training)[0][:, 0]]
        # Looking is cheaper than masking, where it is free.
        is_counted = count.is_cpu and modes.is_concrete(count) and count.item()
        if not training if options.use_global_stats is None else options.use_global_stats:
            divisor = count if is_counted else count.masked_fill(count == 0, 1)
            mean, variance = mean_sum / divisor, variance_sum / divisor
            return [_by_statistics(x, mean, variance, options.eps, *affine)]
        top, mean, variance = _by_batch(x, mean_sum, options.eps, *affine)
        if x.numel() > 0:
            with torch.no_grad():
                if not is_counted:
                    count.copy_(_true_count(*blobs[:3]))
                mean_sum.mul_(options.moving_average_fraction).add_(mean)
                variance_sum.mul_(options.moving_average_fraction).add_(variance)
                count.mul_(options.moving_average_fraction).add_(1)
        return [top]

    def absorbs(self, reader: Layer | None) -> bool:
        return type(reader) is Scale and reader.is_affine

    def saved_blobs(self, blobs: Tensors) -> Tensors:
        return [*blobs[:2], _true_count(*blobs)]
