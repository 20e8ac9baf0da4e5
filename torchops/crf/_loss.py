"""The dense CRF as a regularising loss (Tang et al., 2018)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchops._checks import check_number
from torchops._harness import modes
from torchops._harness.subclasses import call_on_subclasses, has_subclass
from torchops._numerics import reciprocal_or_zero
from torchops._scales import Scales, per_axis
from torchops._sigmas import Sigma, describe, register_sigma
from torchops.bilateral import ModuleWithMethod, Sigmas, check_method, filter_guided, guided_kernels
from torchops.crf._image import checked_image, color_sigma
from torchops.crf._logits import class_logits
from torchops.crf._peak import checked_peak
from torchops.logits import softmax

_UINT8_SIGMA_COLOR = 15.0
_LINEAR_MODES = {1: "linear", 2: "bilinear", 3: "trilinear"}


def _checked_scale_factor(scale_factor: float) -> float:
    if not 0 < check_number("scale_factor", scale_factor) <= 1:
        raise ValueError(f"scale_factor must be above 0 and at most 1, got {scale_factor}")
    return float(scale_factor)


def _shrink(
    probabilities: Tensor, guide: Tensor, mask: Tensor | None, size: list[int]
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Colours are picked, not blended, so that edges stay sharp."""
    if len(size) not in _LINEAR_MODES:
        raise ValueError(f"scale_factor needs 1 to 3 spatial axes, got {len(size)}")
    if guide.shape[1] == 0:
        guide = guide.new_empty(len(guide), 0, *size)
    else:
        guide = F.interpolate(guide, size, mode="nearest-exact")
    if mask is None:
        return F.interpolate(probabilities, size, mode=_LINEAR_MODES[len(size)]), guide, None
    present = mask.unsqueeze(1).to(probabilities.dtype)
    blended = F.interpolate(probabilities * present, size, mode=_LINEAR_MODES[len(size)])
    blended = blended * reciprocal_or_zero(blended.sum(1, keepdim=True))
    return blended, guide, F.interpolate(present, size, mode="nearest-exact")[:, 0] > 0


def dense_crf_loss(
    logits: Tensor,
    image: Tensor,
    *,
    sigma_spatial: Scales = 100.0,
    sigma_color: Scales | None = None,
    spacing: Scales | None = None,
    mask: Tensor | None = None,
    scale_factor: float = 1.0,
    method: str = "auto",
    pos_grad: str = "smooth",
) -> Tensor:
    """The chance that two points which are near and alike get different labels.

    That is ``sum_c <S_c, K (1 - S_c)> / <1, K 1>`` for ``S = softmax(logits)``, averaged over the
    batch. It lies between 0 and 1, and needs no labels: add it to a partial cross-entropy.

    Args:
        logits: ``(B, C, *S)``. One channel is a binary logit.
        image: ``(B or 1, G, *S)``, integer or float.
        sigma_spatial: How far the kernel reaches, in input pixels or the units of ``spacing``.
        sigma_color: Its width in the image's own units. None means 15, and needs a uint8 image.
        spacing: The voxel size per axis.
        mask: bool ``(B, *S)``. False points do not count; an item with no others has the loss 0.
        scale_factor: At most 1. Computes about the same loss sooner, on a grid that much smaller.
            The mask is sampled on that grid, so parts of it thinner than a step may drop out.
        method: As in `bilateral_filter`.
        pos_grad: Likewise.

    Returns:
        One number: float32, or float64 for such logits.

    Raises:
        TypeError, ValueError: As `dense_crf` does.

    Examples:
        >>> image = torch.zeros(1, 3, 8, 8, dtype=torch.uint8)
        >>> torchops.dense_crf_loss(torch.zeros(1, 4, 8, 8), image)
        tensor(0.7500)
    """
    if has_subclass(logits, image, sigma_spatial, sigma_color, spacing, mask):
        return call_on_subclasses(dense_crf_loss, locals())
    guide = checked_image(logits, image, mask)
    sigma_color = color_sigma(sigma_color, image, _UINT8_SIGMA_COLOR)
    check_method(method, pos_grad)
    batch, scores = logits.shape[0], class_logits(logits, mask)
    probabilities = softmax(scores - checked_peak(scores.detach()), 1)
    if _checked_scale_factor(scale_factor) < 1 and probabilities.numel() > 0:
        modes.fix_in_trace(logits, axes=range(2, logits.dim()))
        shape = logits.shape[2:]
        size = [max(int(length * scale_factor), 1) for length in shape]
        probabilities, guide, mask = _shrink(probabilities, guide, mask, size)
        steps = per_axis(
            "spacing", 1.0 if spacing is None else spacing, len(size), "spatial axis", guide, batch
        )
        spacing = steps * guide.new_tensor(
            [old / new for old, new in zip(shape, size, strict=True)]
        )

    sigmas = Sigmas(sigma_spatial, sigma_color, spacing)
    kernels = guided_kernels("image", guide, sigmas, mask, batch, method, pos_grad)
    others = filter_guided(kernels, 1 - probabilities)
    disagreement = (probabilities * others).flatten(1).sum(1)
    total = others.flatten(1).sum(1) / (scores.shape[1] - 1)  # The 1 - S_c add up to C - 1.
    items = torch.ones_like(total).sum().clamp(min=1)  # A tensor, so that a trace counts them anew.
    return (disagreement * reciprocal_or_zero(total)).sum() / items


class DenseCRFLoss(ModuleWithMethod):
    """`dense_crf_loss` as a Module, without parameters.

    It takes that function's options, and ``forward(logits, image, *, spacing=None, mask=None)`` has
    its shapes and errors.

    Examples:
        >>> regulariser = torchops.DenseCRFLoss(sigma_color=0.06, scale_factor=0.5)
        >>> regulariser(torch.zeros(2, 2, 32, 32), torch.rand(2, 3, 32, 32))
        tensor(0.5000)
    """

    sigma_spatial = Sigma()
    sigma_color = Sigma()

    def __init__(
        self,
        *,
        sigma_spatial: Scales = 100.0,
        sigma_color: Scales | None = None,
        scale_factor: float = 1.0,
        method: str = "auto",
        pos_grad: str = "smooth",
    ) -> None:
        super().__init__(method, pos_grad)
        self.scale_factor = _checked_scale_factor(scale_factor)
        register_sigma(self, "sigma_spatial", sigma_spatial, learnable=False)
        if sigma_color is not None:
            register_sigma(self, "sigma_color", sigma_color, learnable=False)

    def forward(
        self,
        logits: Tensor,
        image: Tensor,
        *,
        spacing: Scales | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        return dense_crf_loss(
            logits,
            image,
            sigma_spatial=self.sigma_spatial,
            sigma_color=self.sigma_color,
            spacing=spacing,
            mask=mask,
            scale_factor=self.scale_factor,
            method=self.method,
            pos_grad=self.pos_grad,
        )

    def extra_repr(self) -> str:
        color = None if self.sigma_color is None else describe(self.sigma_color)
        return (
            f"sigma_spatial={describe(self.sigma_spatial)}, sigma_color={color}, "
            f"scale_factor={self.scale_factor}, {self.method_repr()}"
        )
