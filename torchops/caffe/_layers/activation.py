"""Functions of one value at a time."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from torchops.caffe._fields import real, table
from torchops.caffe._fillers import filler
from torchops.caffe._layers.base import Blob, Layer, Shapes, Tensors

_AFFINE = table(scale=1.0, shift=0.0)


class _Activation(Layer):
    keeps_grid = refuses_misfits = True  # any shape fits
    apply: Callable[..., Tensor]

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        return [self.apply(bottoms[0])]

    def affine(self, x: Tensor) -> Tensor:
        x = x if self.options.scale == 1 else x * self.options.scale
        return x if self.options.shift == 0 else x + self.options.shift


class ReLU(_Activation):
    relu_param = table(negative_slope=0.0)

    def apply(self, x: Tensor, in_place: bool = False) -> Tensor:
        slope = self.options.negative_slope
        # Backward tells the two sides apart by the result's sign, which a negative slope hides.
        return F.leaky_relu(x, slope, in_place and slope > 0) if slope else F.relu(x, in_place)


class PReLU(Layer):
    prelu_param = table(filler=filler(0.25), channel_shared=False)
    blob_names = ("weight",)
    keeps_grid = True
    least_axes = 2

    def blobs(self, shapes: Shapes) -> list[Blob]:
        return [(() if self.options.channel_shared else shapes[0][1:2], self.options.filler)]

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        if not self.options.channel_shared:
            self.forbid_broadcast(blobs[0].shape, bottoms[0].shape[1:2])
        return [F.prelu(bottoms[0], blobs[0].view(-1))]


class ELU(_Activation):
    elu_param = table(alpha=1.0)

    def apply(self, x: Tensor) -> Tensor:
        return F.elu(x, self.options.alpha)


class Sigmoid(_Activation):
    sigmoid_param = table()
    apply = staticmethod(torch.sigmoid)


class TanH(_Activation):
    tanh_param = table()
    apply = staticmethod(torch.tanh)


class AbsVal(_Activation):
    apply = staticmethod(torch.abs)


class BNLL(_Activation):
    def apply(self, x: Tensor) -> Tensor:
        return F.softplus(x, threshold=40)  # where x itself is right to the last bit of float64


class Swish(_Activation):
    swish_param = table(beta=1.0)

    def apply(self, x: Tensor) -> Tensor:
        return F.silu(x) if self.options.beta == 1 else x * torch.sigmoid(x * self.options.beta)


class Power(_Activation):
    power_param = table(_AFFINE, power=1.0)

    def apply(self, x: Tensor) -> Tensor:
        power = self.options.power
        if self.options.scale == 0:  # a constant, whatever x holds, with a gradient of zero
            return x.pow(0) * x.new_full((), self.options.shift).pow(power)
        return self.affine(x) if power == 1 else self.affine(x).pow(power)


class Exp(_Activation):
    exp_param = table(_AFFINE, base=-1.0)

    def setup(self) -> None:
        base = self.options.base
        self.require(base == -1 or base > 0, f"base must be positive, or -1 for e, got {base}")
        self.log_base = 1.0 if base == -1 else math.log(base)
        self.require(self.log_base or type(self) is Exp, "base must not be 1")

    def apply(self, x: Tensor) -> Tensor:
        return torch.exp(self.affine(x) * self.log_base)


class Log(Exp):
    log_param = Exp.exp_param

    def apply(self, x: Tensor) -> Tensor:
        return torch.log(self.affine(x)) / self.log_base


class Threshold(_Activation):
    threshold_param = table(threshold=0.0)

    def apply(self, x: Tensor) -> Tensor:
        return x.gt(self.options.threshold).to(x.dtype)


class Clip(_Activation, required="min max"):
    clip_param = table(min=real(), max=real())

    def apply(self, x: Tensor) -> Tensor:
        # Torch refuses a bound that float16 cannot hold, and lets max win where Caffe lets min.
        most = torch.finfo(x.dtype).max
        low, high = (max(min(bound, most), -most) for bound in (self.options.min, self.options.max))
        return x.clamp(low, max(low, high))


class Dropout(Layer):
    # Faster R-CNN's `scale_train: false` scales at test time instead. The third is SegNet's.
    dropout_param = table(dropout_ratio=0.5, scale_train=True, sample_weights_test=False)
    keeps_grid = True

    def setup(self) -> None:
        ratio = self.options.dropout_ratio
        self.require(0 <= ratio < 1, f"dropout_ratio must be from 0 to below 1, got {ratio}")

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        ratio, training = self.options.dropout_ratio, training or self.options.sample_weights_test
        top = F.dropout(bottoms[0], ratio) if training else bottoms[0]
        return [top if self.options.scale_train else top * (1 - ratio)]
