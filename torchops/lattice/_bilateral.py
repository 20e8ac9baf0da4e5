"""The bilateral filter as a function and a Module."""

import torch
from torch import Tensor, nn

from torchops._checks import FLOAT_DTYPES, check_choice, check_flag
from torchops.lattice import _arguments, _features
from torchops.lattice._features import Scales
from torchops.lattice._geometry import MAX_DIMS
from torchops.lattice._lattice import POS_GRAD_CHOICES, TransientLattice
from torchops.lattice._route import compute_dtype

_INTEGER_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32, torch.int64)
_IMAGE_DTYPES = (*FLOAT_DTYPES, *_INTEGER_DTYPES)


def _check_images(input: Tensor, guide_name: str, guide: Tensor, mask: Tensor | None) -> None:
    _arguments.check_channel_first("input", input, "C", _IMAGE_DTYPES)
    _arguments.check_channel_first(guide_name, guide, "C", _IMAGE_DTYPES)
    _arguments.check_same_points("input", input, guide_name, guide)
    _arguments.check_mask("mask", mask, "input", input)
    _arguments.check_batch("mask", mask, input.shape[0])
    dims = guide.shape[1] + guide.dim() - 2
    if dims > MAX_DIMS:
        raise ValueError(
            f"{guide_name} must be channel-first, (B, C, *S), with at most {MAX_DIMS} channels and "
            f"spatial axes together, got shape {tuple(guide.shape)}"
        )
    items = guide.shape[0] if mask is None else max(guide.shape[0], mask.shape[0])
    _arguments.check_size("input", items, dims, guide.shape[2:])


def bilateral_filter(
    input: Tensor,
    guide: Tensor | None = None,
    *,
    sigma_spatial: Scales,
    sigma_color: Scales,
    spacing: Scales | None = None,
    mask: Tensor | None = None,
    pos_grad: str = "exact",
) -> Tensor:
    """Averages each point with those that are near it and alike in ``guide``.

    The time does not grow with the sigmas. Each of them is a number, one value per axis or channel,
    or a tensor, which receives gradients. Values per axis follow the tensor's axis order.

    Args:
        input: ``(B, C, *S)``, float or integer.
        guide: ``(B or 1, G, *S)``, float or integer; ``input`` itself by default.
        sigma_spatial: The Gaussian's width in pixels, or in the units of ``spacing``.
        sigma_color: Its width in the guide's own units.
        spacing: The voxel size per axis.
        mask: bool ``(B, *S)``. A False point is absent, and its output is 0.
        pos_grad: The kind of gradient that the guide and the sigmas get, as in
            :func:`permutohedral_filter`.

    Returns:
        ``(B, C, *S)`` in the dtype of ``input``; an integer one gives float32 in the same units.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: Shapes or devices do not match, a sigma or a spacing is not positive, the guide
            is not finite, or ``G + len(S)`` exceeds 32.

    Example:
        >>> edge = torch.tensor([[[9, 11, 10, 200, 200, 200]]], dtype=torch.uint8)
        >>> torchops.bilateral_filter(edge, sigma_spatial=8, sigma_color=20).round()
        tensor([[[ 10.,  10.,  10., 200., 200., 200.]]])
    """
    check_choice("pos_grad", pos_grad, POS_GRAD_CHOICES)
    guide_name = "input" if guide is None else "guide"
    _check_images(input, guide_name, input if guide is None else guide, mask)
    data = input if input.is_floating_point() else input.float()
    guide = (data if guide is None else guide).to(compute_dtype(data, guide))
    if mask is not None:
        guide = torch.where(mask.unsqueeze(1), guide, 0)  # A masked NaN must not reach the sigmas.
    pos = _features.bilateral_positions(guide, sigma_spatial, sigma_color, spacing)
    try:
        lattice = TransientLattice(pos, mask=mask, pos_grad=pos_grad)
    except ValueError:
        cause = _features.explain(
            guide_name, guide, sigma_spatial=sigma_spatial, sigma_color=sigma_color, spacing=spacing
        )
        raise ValueError(cause) from None
    return lattice.filter(data, normalize=True)


class BilateralFilter(nn.Module):
    """:func:`bilateral_filter` as a Module.

    With ``learnable``, its parameters are ``log_sigma_spatial`` and ``log_sigma_color``, so the
    sigmas stay positive; one number learns one shared sigma, and a sequence one for each axis or
    channel. The attributes ``sigma_spatial`` and ``sigma_color`` give the current values.

    Example:
        >>> denoise = torchops.BilateralFilter(3.0, [0.1, 0.1, 0.1], learnable=True)
        >>> denoise(torch.rand(1, 3, 16, 16)).square().mean().backward()
        >>> denoise.log_sigma_color.grad.shape
        torch.Size([3])
    """

    def __init__(
        self,
        sigma_spatial: Scales,
        sigma_color: Scales,
        *,
        learnable: bool = False,
        pos_grad: str = "exact",
    ) -> None:
        super().__init__()
        check_flag("learnable", learnable)
        check_choice("pos_grad", pos_grad, POS_GRAD_CHOICES)
        self.learnable = bool(learnable)
        self.pos_grad = pos_grad
        for name, sigma in (("sigma_spatial", sigma_spatial), ("sigma_color", sigma_color)):
            values = _features.checked_scales(name, sigma)
            if isinstance(values, Tensor) and not (values > 0).all():
                raise ValueError(f"{name} must be positive, got {values.tolist()}")
            if learnable:
                logarithm = (torch.as_tensor(values).detach() * 1.0).log()
                self.register_parameter(f"log_{name}", nn.Parameter(logarithm))
            elif isinstance(values, Tensor) and not isinstance(values, nn.Parameter):
                self.register_buffer(f"_{name}", values)
            else:
                setattr(self, f"_{name}", values)

    def _sigma(self, name: str) -> Scales:
        if not self.learnable:
            return getattr(self, f"_{name}")  # type: ignore[no-any-return]
        logarithm: Tensor = getattr(self, f"log_{name}")
        return logarithm.to(compute_dtype(logarithm)).exp()

    @property
    def sigma_spatial(self) -> Scales:
        return self._sigma("sigma_spatial")

    @property
    def sigma_color(self) -> Scales:
        return self._sigma("sigma_color")

    def forward(
        self,
        input: Tensor,
        guide: Tensor | None = None,
        *,
        spacing: Scales | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        return bilateral_filter(
            input,
            guide,
            sigma_spatial=self.sigma_spatial,
            sigma_color=self.sigma_color,
            spacing=spacing,
            mask=mask,
            pos_grad=self.pos_grad,
        )

    def extra_repr(self) -> str:
        def short(sigma: Scales) -> str:
            values = torch.as_tensor(sigma).reshape(-1).tolist()
            text = ", ".join(f"{value:.4g}" for value in values)
            return text if len(values) == 1 else f"({text})"

        return (
            f"sigma_spatial={short(self.sigma_spatial)}, sigma_color={short(self.sigma_color)}, "
            f"learnable={self.learnable}, pos_grad={self.pos_grad!r}"
        )
