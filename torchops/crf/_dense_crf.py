"""The usual two-kernel dense CRF as a function and a Module."""

from typing import Any

import torch
from torch import Tensor, nn

from torchops._checks import check_count, check_flag
from torchops._harness import modes
from torchops._harness.subclasses import call_on_subclasses, has_subclass
from torchops._numerics import compute_dtype
from torchops._scales import Scales
from torchops._sigmas import (
    Sigma,
    check_initial_value,
    describe,
    keep_as_given,
    register_sigma,
)
from torchops.bilateral import (
    ModuleWithMethod,
    Sigmas,
    check_guide,
    check_method,
    float_guide,
    guided_kernels,
)
from torchops.crf._compatibility import Compatibility, checked_compatibility
from torchops.crf._image import color_sigma
from torchops.crf._iterations import checked_iterations
from torchops.crf._logits import check_logits
from torchops.crf._parts import Terms, refine_in_parts

_UINT8_SIGMA_COLOR = 3.0


def dense_crf(
    logits: Tensor,
    image: Tensor,
    *,
    iterations: int = 10,
    sigma_spatial: Scales = 67.0,
    sigma_color: Scales | None = None,
    weight: Compatibility = 4.0,
    smooth_sigma: Scales = 1.0,
    smooth_weight: Compatibility = 3.0,
    spacing: Scales | None = None,
    mask: Tensor | None = None,
    method: str = "auto",
    pos_grad: str = "smooth",
) -> Tensor:
    """Refines a segmentation so that it follows the image's edges. The defaults are DeepLab's.

    They suit photos, and can do harm on other data: `tune_dense_crf` finds better ones.

    It is `mean_field` with two terms: appearance, over position and colour, and smoothness,
    over position alone. Sigmas and weights may be tensors, which receive gradients, and a sigma
    may differ by batch item, as in `bilateral_filter`.

    Args:
        logits: ``(B, C, *S)``. One channel is a binary logit. ``-inf`` forbids a class at a point.
            One image needs its batch axis too: ``(C, H, W)`` is read as C lines with H classes.
        image: ``(B or 1, G, *S)``, integer or float.
        iterations: How many mean-field updates to make.
        sigma_spatial: How far the appearance term reaches, in pixels or the units of ``spacing``.
        sigma_color: How unlike two colours may be and still attract, in the image's own units.
            None means 3, and needs a uint8 image.
        weight: The appearance term's strength: a number, ``(C,)`` or ``(C, C)``.
        smooth_sigma: How far the smoothness term reaches.
        smooth_weight: Its strength, like ``weight``.
        spacing: The voxel size per axis.
        mask: bool ``(B, *S)``. A False point sends and receives no message.
        method: As in `bilateral_filter`. Summed directly, the smoothness term is a
            separable convolution, which ``"auto"`` takes up to a sigma of hundreds of pixels.
        pos_grad: As in `bilateral_filter`.

    Returns:
        Log-probabilities, or a binary logit, with the shape, dtype and layout of ``logits``.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: Shapes or devices do not match, a sigma is missing or not positive, the image is
            not finite, or an unmasked point's logits have no softmax.

    Examples:
        >>> image = torch.tensor([[[0, 0, 0, 0, 99, 99, 99, 99]]], dtype=torch.uint8)
        >>> logits = torchops.logits_from_labels(torch.tensor([[0, 0, 0, 1, 1, 1, 1, 1]]), 2)
        >>> torchops.dense_crf(logits, image).argmax(1)
        tensor([[0, 0, 0, 0, 1, 1, 1, 1]])
    """
    if has_subclass(logits, image, sigma_spatial, sigma_color, smooth_sigma, spacing, mask):
        return call_on_subclasses(dense_crf, locals())
    check_logits(logits, mask)
    check_guide("logits", logits, "image", image, mask)
    iterations = checked_iterations("iterations", iterations)
    sigma_color = color_sigma(sigma_color, image, _UINT8_SIGMA_COLOR)
    weights = [
        checked_compatibility(name, value, logits.shape[1])
        for name, value in (("smooth_weight", smooth_weight), ("weight", weight))
    ]
    check_method(method, pos_grad)
    sigmas = [
        Sigmas(smooth_sigma, 1.0, spacing, "smooth_sigma"),
        Sigmas(sigma_spatial, sigma_color, spacing),
    ]

    def terms_of(image: Tensor, mask: Tensor | None, sigmas: list[Sigmas], batch: int) -> Terms:
        guide = float_guide(image, logits)
        guides = guide.new_empty((1, 0, *guide.shape[2:])), guide
        return [
            (kernel, own_weight)
            for own_guide, own, own_weight in zip(guides, sigmas, weights, strict=True)
            for kernel in guided_kernels("image", own_guide, own, mask, batch, method, pos_grad)
        ]

    return refine_in_parts(logits, image, mask, sigmas, weights, terms_of, iterations)


def _product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` in at least float32, under autocast too."""
    dtype = compute_dtype(left, right)
    if not modes.autocasts(left):
        return left.to(dtype) @ right.to(dtype)
    with torch.autocast(left.device.type, enabled=False):
        return left.to(dtype) @ right.to(dtype)


class DenseCRF(ModuleWithMethod):
    """`dense_crf` as a layer, as in CRF-as-RNN. It starts out equal to the function.

    It takes that function's options, and ``forward(logits, image, *, spacing=None, mask=None)`` has
    its shapes and errors. ``logits`` is ``(B, num_classes, *S)``. A call's ``spacing`` replaces the
    Module's.

    With ``learnable``, its parameters are ``log_sigma_spatial``, ``log_sigma_color`` and
    ``log_smooth_sigma``, so the sigmas stay positive; ``weight`` and ``smooth_weight``; and
    ``compatibility``, a ``(C, C)`` matrix that starts as the identity and mixes the classes of both
    terms. The attributes named like the sigmas read and set them.

    Raises:
        TypeError: An ``nn.Parameter`` is given with ``learnable``, which would only copy it.

    Examples:
        >>> crf = torchops.DenseCRF(3, iterations=2, sigma_color=0.1)
        >>> crf(torch.randn(2, 3, 16, 16), torch.rand(2, 1, 16, 16))[:, 0].mean().backward()
        >>> crf.compatibility.grad.shape
        torch.Size([3, 3])
    """

    weight: float | Tensor
    smooth_weight: float | Tensor

    sigma_spatial = Sigma()
    sigma_color = Sigma()
    smooth_sigma = Sigma()
    spacing = Sigma()

    def __init__(
        self,
        num_classes: int,
        *,
        learnable: bool = True,
        iterations: int = 10,
        sigma_spatial: Scales = 67.0,
        sigma_color: Scales | None = None,
        weight: Compatibility = 4.0,
        smooth_sigma: Scales = 1.0,
        smooth_weight: Compatibility = 3.0,
        spacing: Scales | None = None,
        method: str = "auto",
        pos_grad: str = "smooth",
    ) -> None:
        super().__init__(method, pos_grad)
        check_flag("learnable", learnable)
        self.num_classes = check_count("num_classes", num_classes, 1)
        self.learnable = bool(learnable)
        self.iterations = checked_iterations("iterations", iterations)
        self._needs_uint8 = sigma_color is None
        if spacing is not None:
            register_sigma(self, "spacing", spacing, learnable=False)
        register_sigma(self, "sigma_spatial", sigma_spatial, learnable)
        register_sigma(
            self,
            "sigma_color",
            _UINT8_SIGMA_COLOR if sigma_color is None else sigma_color,
            learnable,
        )
        register_sigma(self, "smooth_sigma", smooth_sigma, learnable)
        for name, given in (("weight", weight), ("smooth_weight", smooth_weight)):
            value = checked_compatibility(name, given, num_classes)
            if learnable:
                check_initial_value(name, given)
                value = nn.Parameter(
                    torch.as_tensor(value).detach().to(torch.get_default_dtype(), copy=True)
                )
            elif isinstance(value, Tensor) and not isinstance(given, Tensor):
                value = value.to(torch.get_default_dtype())
            keep_as_given(self, name, value)
        self.compatibility = nn.Parameter(torch.eye(max(num_classes, 2))) if learnable else None

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "sigma_color":
            self._needs_uint8 = False

    def _mixed(self, weight: float | Tensor) -> float | Tensor:
        if self.compatibility is None:
            return weight
        if isinstance(weight, Tensor) and weight.dim() == 2:
            return _product(self.compatibility, weight)
        return self.compatibility * weight

    def forward(
        self,
        logits: Tensor,
        image: Tensor,
        *,
        spacing: Scales | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        check_logits(logits, mask)
        check_guide("logits", logits, "image", image, mask)
        if logits.shape[1] != self.num_classes:
            raise ValueError(
                f"logits must have num_classes={self.num_classes} channels, got {logits.shape[1]}"
            )
        if self._needs_uint8:
            color_sigma(None, image, _UINT8_SIGMA_COLOR)
        return dense_crf(
            logits,
            image,
            iterations=self.iterations,
            sigma_spatial=self.sigma_spatial,
            sigma_color=self.sigma_color,
            weight=self._mixed(self.weight),
            smooth_sigma=self.smooth_sigma,
            smooth_weight=self._mixed(self.smooth_weight),
            spacing=self.spacing if spacing is None else spacing,
            mask=mask,
            method=self.method,
            pos_grad=self.pos_grad,
        )

    def extra_repr(self) -> str:
        names = ("sigma_spatial", "sigma_color", "weight", "smooth_sigma", "smooth_weight")
        values = ", ".join(f"{name}={describe(getattr(self, name))}" for name in names)
        values += "" if self.spacing is None else f", spacing={describe(self.spacing)}"
        options = f"learnable={self.learnable}, iterations={self.iterations}"
        return f"{self.num_classes}, {options}, {values}, {self.method_repr()}"
