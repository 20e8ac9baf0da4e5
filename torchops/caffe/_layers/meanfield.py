"""CRF-as-RNN's MultiStageMeanfield (Zheng et al., 2015), on our lattice."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from torchops._harness import modes
from torchops._numerics import reciprocal_or_zero
from torchops.caffe._fields import each, enum, positive, real, string, table
from torchops.caffe._fillers import Filler
from torchops.caffe._layers.base import Blob, Layer, Shape, Shapes, Tensors
from torchops.caffe._layers.dtypes import widened
from torchops.crf import Term, infer
from torchops.lattice import build_lattice, filter_on
from torchops.logits import softmax

_THETAS = "theta_alpha theta_beta theta_gamma"
_MAX_ITERATIONS = 10_000
_MAX_IMAGE_CHANNELS = 30  # the lattice has at most 32 axes


def _term(pos: Tensor, spare: int, mix: Tensor) -> Term:
    """The original's normalised filter, over positions (B, D, N) and `spare` more points."""
    lattice = build_lattice(F.pad(pos, (0, spare)), offset=False)
    sending = F.pad(torch.ones_like(pos[:, :1]), (0, spare))
    return Term(lattice, sending, reciprocal_or_zero(filter_on(lattice, sending)), mix)


class MultiStageMeanfield(Layer, bottoms=3):
    """Its bottoms are the unary scores, the first scores, and the image."""

    multi_stage_meanfield_param = table(
        each(_THETAS, real(10.0)),
        # A later version's first weights, one for each class.
        each("spatial_filter_weights_str bilateral_filter_weights_str", string()),
        # The original declares these and reads none of them.
        each("threshold spatial_filter_weight bilateral_filter_weight", real()),
        each("forced_spatial_filter_weight forced_bilateral_filter_weight", real()),
        num_iterations=positive(1, most=_MAX_ITERATIONS),
        compatibility_mode=enum("POTTS", "POTTS"),
    )
    blob_names = ("spatial_weight", "bilateral_weight", "compatibility")
    integer_bottoms = (2,)
    keeps_grid = True

    def setup(self) -> None:
        for name in _THETAS.split():
            self.require(getattr(self.options, name) > 0, f"{name} must be positive")

    def top_shapes(self, shapes: Shapes) -> list[Shape]:
        unary, _, image = shapes
        self.require_equal(shapes[:2])
        self.require_axes(unary, 4, 4)
        fits = image[:1] + image[2:] == unary[:1] + unary[2:] and image[1] <= _MAX_IMAGE_CHANNELS
        cause = f"needs an image like the scores {unary}, of at most {_MAX_IMAGE_CHANNELS} channels"
        self.require(fits, f"{cause}, got {image}")
        return [unary]

    def diagonal(self, name: str, default: float, classes: int) -> Filler:
        text = getattr(self.options, name, None)
        try:
            values = [default] if text is None else [float(word) for word in text.split()]
        except ValueError:
            values = []
        fits = len(values) in (1, classes)
        self.require(fits, f"{name} must hold a number for each of {classes} classes")
        return lambda blob: blob.zero_()[0, 0].diagonal().copy_(torch.tensor(values))

    def blobs(self, shapes: Shapes) -> list[Blob]:
        classes = shapes[0][1]
        starts = {"spatial_filter_weights_str": 3, "bilateral_filter_weights_str": 5, "potts": -1}
        fillers = [self.diagonal(name, default, classes) for name, default in starts.items()]
        return [((1, 1, classes, classes), filler) for filler in fillers]

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        options, shape = self.options, bottoms[0].shape
        if bottoms[0].is_meta:  # a lattice's size depends on the image's values
            return [bottoms[0] + bottoms[1]]
        modes.fix_in_trace(bottoms[0], axes=[2, 3])  # The number of points decides on a spare one.
        # The original takes four points at a time, so unless their number is a multiple of 4 its
        # lattices also have a point at the origin. That one sends nothing, but relays the blur.
        points = shape[2] * shape[3]
        spare = 1 if points % 4 else 0
        unary, scores = (F.pad(widened(bottom).flatten(2), (0, spare)) for bottom in bottoms[:2])
        colours = bottoms[2].detach().to(unary.dtype).flatten(2)
        rows, columns = (torch.arange(n, dtype=unary.dtype, device=unary.device) for n in shape[2:])
        xy = torch.stack(torch.meshgrid(columns, rows, indexing="xy")).flatten(1)[None]
        features = (xy / options.theta_alpha).expand(shape[0], -1, -1), colours / options.theta_beta
        *weights, compatibility = (widened(blob[0, 0]) for blob in blobs)
        pairs = zip((xy / options.theta_gamma, torch.cat(features, 1)), weights, strict=True)
        terms = [_term(pos, spare, (-compatibility @ w).to(unary.dtype)) for pos, w in pairs]
        first = softmax(scores, 1, unary.dtype)
        # `infer` raises for what has no softmax, where Caffe goes on with NaN.
        is_sound = unary.detach().amax(1, keepdim=True).isfinite()
        unary = torch.where(is_sound, unary, 0)
        scores = infer(unary, terms, options.num_iterations, result="scores", initial=first)
        scores = scores * torch.where(is_sound.all(2, keepdim=True), 1, math.nan).to(scores)
        top = scores[..., :points].reshape(shape).to(bottoms[0].dtype).contiguous()
        is_channels_last = bottoms[0].stride(1) == 1
        return [top.movedim(1, -1).contiguous().movedim(-1, 1) if is_channels_last else top]
