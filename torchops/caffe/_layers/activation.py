"""Functions of one value at a time."""

# ruff: noqa: RUF012

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from torchops.caffe._errors import Shape
from torchops.caffe._fields import ENGINE, flag, real
from torchops.caffe._fillers import filler
from torchops.caffe._layers.base import Blob, Layer, Shapes, Tensors, built_in

_AFFINE = {"scale": real(1.0), "shift": real(0.0)}


class Activation(Layer):
    keeps_grid = True

    def apply(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        return [self.apply(bottoms[0])]

    def affine(self, x: Tensor) -> Tensor:
        x = x if self.options.scale == 1 else x * self.options.scale
        return x if self.options.shift == 0 else x + self.options.shift


@built_in("ReLU")
class ReLU(Activation):
    blocks = {"relu_param": {"negative_slope": real(0.0), **ENGINE}}

    def apply(self, x: Tensor) -> Tensor:
        slope = self.options.negative_slope
        return F.leaky_relu(x, slope) if slope else torch.relu(x)

    def overwrite(self, bottoms: Tensors) -> Tensors:
        x, slope = bottoms[0], self.options.negative_slope
        # Backward tells the two sides apart by the result's sign, which a negative slope hides.
        return [F.leaky_relu(x, slope, inplace=slope > 0) if slope else x.relu_()]


@built_in("PReLU")
class PReLU(Layer):
    blocks = {"prelu_param": {"filler": filler(0.25), "channel_shared": flag(False)}}
    blob_names = ("weight",)
    keeps_grid = True

    def top_shapes(self, shapes: Shapes) -> list[Shape]:
        self.require_axes(shapes[0], 2)
        return [shapes[0]]

    def blobs(self, shapes: Shapes) -> list[Blob]:
        return [Blob(() if self.options.channel_shared else shapes[0][1:2], self.options.filler)]

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        if self.options.channel_shared:
            return [F.prelu(bottoms[0], blobs[0].view(1))]
        self.forbid_broadcast(blobs[0].shape, bottoms[0].shape[1:2])
        return [F.prelu(bottoms[0], blobs[0])]


@built_in("ELU")
class ELU(Activation):
    blocks = {"elu_param": {"alpha": real(1.0)}}

    def apply(self, x: Tensor) -> Tensor:
        return F.elu(x, self.options.alpha)


@built_in("Sigmoid")
class Sigmoid(Activation):
    blocks = {"sigmoid_param": ENGINE}

    def apply(self, x: Tensor) -> Tensor:
        return x.sigmoid()


@built_in("TanH")
class TanH(Activation):
    blocks = {"tanh_param": ENGINE}

    def apply(self, x: Tensor) -> Tensor:
        return x.tanh()


@built_in("AbsVal")
class AbsVal(Activation):
    def apply(self, x: Tensor) -> Tensor:
        return x.abs()


@built_in("BNLL")
class BNLL(Activation):
    def apply(self, x: Tensor) -> Tensor:
        return F.softplus(x, threshold=40)  # where x itself is right to the last bit of float64


@built_in("Swish")
class Swish(Activation):
    blocks = {"swish_param": {"beta": real(1.0)}}

    def apply(self, x: Tensor) -> Tensor:
        return F.silu(x) if self.options.beta == 1 else x * torch.sigmoid(x * self.options.beta)


@built_in("Power")
class Power(Activation):
    blocks = {"power_param": {"power": real(1.0), **_AFFINE}}

    def apply(self, x: Tensor) -> Tensor:
        power = self.options.power
        if self.options.scale == 0:  # a constant, whatever x holds, with a gradient of zero
            return x.pow(0) * x.new_full((), self.options.shift).pow(power)
        return self.affine(x) if power == 1 else self.affine(x).pow(power)


class _WithBase(Activation):
    def setup(self) -> None:
        base = self.options.base
        self.require(base == -1 or base > 0, f"base must be positive, or -1 for e, got {base}")
        self.log_base = 1.0 if base == -1 else math.log(base)


@built_in("Exp")
class Exp(_WithBase):
    blocks = {"exp_param": {"base": real(-1.0), **_AFFINE}}

    def apply(self, x: Tensor) -> Tensor:
        return torch.exp(self.affine(x) * self.log_base)


@built_in("Log")
class Log(_WithBase):
    blocks = {"log_param": {"base": real(-1.0), **_AFFINE}}

    def setup(self) -> None:
        super().setup()
        self.require(self.log_base, "base must not be 1")

    def apply(self, x: Tensor) -> Tensor:
        return torch.log(self.affine(x)) / self.log_base


@built_in("Threshold")
class Threshold(Activation):
    blocks = {"threshold_param": {"threshold": real(0.0)}}

    def apply(self, x: Tensor) -> Tensor:
        above: Tensor = x > self.options.threshold
        return above.to(x.dtype)


@built_in("Clip")
class Clip(Activation):
    blocks = {"clip_param": {"min": real(), "max": real()}}

    def setup(self) -> None:
        self.required("min", "max")

    def apply(self, x: Tensor) -> Tensor:
        # Torch refuses a bound that float16 cannot hold, and lets max win where Caffe lets min.
        most = torch.finfo(x.dtype).max
        low, high = (max(min(bound, most), -most) for bound in (self.options.min, self.options.max))
        return x.clamp(low, max(low, high))


@built_in("Dropout")
class Dropout(Layer):
    # Faster R-CNN's fork has scale_train: false scales at test time instead.
    blocks = {"dropout_param": {"dropout_ratio": real(0.5), "scale_train": flag(True), **ENGINE}}
    keeps_grid = True

    def setup(self) -> None:
        ratio = self.options.dropout_ratio
        self.require(0 <= ratio < 1, f"dropout_ratio must be from 0 to below 1, got {ratio}")

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        ratio = self.options.dropout_ratio
        top = F.dropout(bottoms[0], ratio) if training else bottoms[0]
        return [top if self.options.scale_train else top * (1 - ratio)]
