"""`bilateral_upsample`."""

import math

import torch
from torch import Tensor

from torchops._channel_first import IMAGE_DTYPES, check_batch, check_channel_first, check_mask
from torchops._checks import check_device
from torchops._harness import modes
from torchops._harness.subclasses import call_on_subclasses, has_subclass
from torchops._scales import Scales
from torchops._sums.shapes import common_items, pixel_lines
from torchops.bilateral._guide import Sigmas, check_guide_channels, float_guide
from torchops.direct import check_point_count, cloud_points, weighted_mean

# Samples that weigh under about 4e-4 of a pixel's heaviest are left out.
_REACH = 5 * math.pi


def _check_arguments(input: Tensor, guide: Tensor, mask: Tensor | None) -> None:
    check_channel_first("input", input, "C", IMAGE_DTYPES)
    check_channel_first("guide", guide, "G", IMAGE_DTYPES)
    check_device("input", input, "guide", guide.device)
    check_guide_channels("guide", guide)
    sizes = zip(input.shape[2:], guide.shape[2:], strict=False)
    if guide.dim() != input.dim() or any(coarse > fine for coarse, fine in sizes):
        raise ValueError(
            f"guide must have input's spatial axes, {tuple(input.shape[2:])}, and be no smaller on "
            f"any, got {tuple(guide.shape[2:])}; both are channel-first, (B, C, *S)"
        )
    check_batch("guide", guide, input.shape[0])
    check_mask("mask", mask, "input", input)
    check_batch("mask", mask, input.shape[0])
    check_point_count("guide", input.shape[0], guide)


def _read_between(guide: Tensor, axis: int, numerators: Tensor, denominator: int) -> Tensor:
    """Linear interpolation along one axis, at places that are exact fractions."""
    before = numerators // denominator
    fraction = (numerators % denominator).to(guide.dtype) / denominator
    ends = guide.index_select(axis, before), guide.index_select(axis, before + (fraction > 0))
    return torch.lerp(*ends, fraction.view(-1, *[1] * (guide.dim() - axis - 1)))


def _at_samples(guide: Tensor, input: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The guide at the input's samples, and their places on each axis.

    It is read a third and two thirds of the way across the pixels that a sample covers. The centre
    suits samples that were picked, and the mean those that were averaged; this suits both.
    """
    lines = []
    for axis in range(2, guide.dim()):
        coarse, fine = input.shape[axis], guide.shape[axis]
        centers = 3 * ((2 * torch.arange(coarse, device=guide.device) + 1) * fine - coarse)
        lines.append(centers.to(guide.dtype) / (6 * coarse))
        first = _read_between(guide, axis, centers - (fine - coarse), 6 * coarse)
        guide = (first + _read_between(guide, axis, centers + (fine - coarse), 6 * coarse)) / 2
    return guide, lines


def bilateral_upsample(
    input: Tensor,
    guide: Tensor,
    *,
    sigma_spatial: Scales,
    sigma_color: Scales,
    mask: Tensor | None = None,
) -> Tensor:
    """Enlarges ``input`` to the size of ``guide``, following its edges, and fills holes.

    Each result is a mean of the known samples, weighted by how near they are and how alike in the
    guide (Kopf et al., 2007). However wide a hole is, its pixels get the samples nearest to them.
    Both tensors cover the same area, as in ``F.interpolate(align_corners=False)``. The sigmas take
    the forms that they take in `bilateral_filter`.

    Args:
        input: ``(B, C, *s)``, float or integer.
        guide: ``(B or 1, G, *S)``, float or integer, and no smaller on any axis.
        sigma_spatial: The Gaussian's width in the guide's pixels. About half the distance between
            known samples is a good start.
        sigma_color: Its width in the guide's own units.
        mask: bool ``(B, *s)``, True for the known samples. The others may hold anything. A batch
            item that has none gives 0.

    Returns:
        ``(B, C, *S)`` in the dtype of ``input``; an integer one gives float32 in the same units.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: Shapes or devices do not match, a sigma is not positive, the guide is not
            finite, or ``G + len(S)`` exceeds 32.

    Examples:
        >>> depth = torch.tensor([[[1.0, 5.0]]])
        >>> photo = torch.tensor([[[0, 0, 99, 99, 99, 99]]], dtype=torch.uint8)
        >>> torchops.bilateral_upsample(depth, photo, sigma_spatial=1.5, sigma_color=10)
        tensor([[[1., 1., 5., 5., 5., 5.]]])
    """
    if has_subclass(input, guide, sigma_spatial, sigma_color, mask):
        return call_on_subclasses(bilateral_upsample, locals())
    _check_arguments(input, guide, mask)
    modes.fix_in_trace(guide, axes=[1])
    data = input if input.is_floating_point() else input.float()
    guide = float_guide(guide, data)
    sigmas = Sigmas(sigma_spatial, sigma_color)
    units = sigmas.units(guide, data.shape[0])
    items = common_items(guide, mask, *units)

    def upsample(pos_name: str) -> Tensor:
        pixels = units.positions(guide, pixel_lines(guide))
        target = cloud_points(pos_name, pixels, None, items, sort=False)
        source = cloud_points(pos_name, units.positions(*_at_samples(guide, data)), mask, items)
        return weighted_mean(data, source, target, _REACH)

    output = sigmas.naming_the_cause("guide", guide, None, upsample)
    return output.reshape(*data.shape[:2], *guide.shape[2:]).to(data.dtype)
