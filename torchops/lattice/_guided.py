"""Lattices over pixel coordinates and colours, each divided by its sigma."""

from typing import Any

import torch
from torch import Tensor

from torchops._channel_first import (
    IMAGE_DTYPES,
    check_batch,
    check_channel_first,
    check_mask,
    check_same_points,
)
from torchops._checks import check_choice
from torchops._harness import modes
from torchops._numerics import compute_dtype
from torchops._scales import Scales, checked_scales, per_axis
from torchops.lattice._arguments import check_size
from torchops.lattice._build import POS_GRAD_CHOICES, build_lattice
from torchops.lattice._built import BuiltLattice
from torchops.lattice._geometry import MAX_DIMS


def _positions(
    guide: Tensor,
    spatial_name: str,
    sigma_spatial: Scales,
    sigma_color: Scales,
    spacing: Scales | None,
) -> Tensor:
    """(B, C, *S) -> (B, len(S) + C, *S), in the float dtype of `guide`."""
    batch, channels, *shape = guide.shape
    axes = len(shape)
    sigmas = per_axis(spatial_name, sigma_spatial, axes, "spatial axis", guide)
    steps = None if spacing is None else per_axis("spacing", spacing, axes, "spatial axis", guide)
    colors = per_axis("sigma_color", sigma_color, channels, "guide channel", guide)
    features = []
    for axis, length in enumerate(shape):
        line = torch.arange(length, dtype=guide.dtype, device=guide.device)
        line = (line if steps is None else line * steps[axis]) / sigmas[axis]
        features.append(line.view(length, *[1] * (axes - axis - 1)).expand(batch, 1, *shape))
    return torch.cat([*features, guide / colors.view(channels, *[1] * axes)], dim=1)


def _cause(pos_name: str, guide_name: str, guide: Tensor, scales: dict[str, Any]) -> str:
    """Which argument made a build fail. Reading them any sooner would wait for the device."""
    for name, value in scales.items():
        values = None if value is None else checked_scales(name, value)
        if isinstance(values, Tensor) and not (values > 0).all():
            return f"{name} must be positive, got {values.tolist()}"
    if not guide.isfinite().all():
        return f"{guide_name} must be finite wherever it is not masked, but holds NaN or infinity"
    return f"{pos_name} must be finite and within the limit of 1e11; is a sigma too small?"


def check_guide(
    data_name: str, data: Tensor, guide_name: str, guide: Tensor, mask: Tensor | None
) -> None:
    check_channel_first(guide_name, guide, "C", IMAGE_DTYPES)
    check_same_points(data_name, data, guide_name, guide)
    check_mask("mask", mask, data_name, data)
    check_batch("mask", mask, data.shape[0])
    dims = guide.shape[1] + guide.dim() - 2
    if dims > MAX_DIMS:
        raise ValueError(
            f"{guide_name} must be channel-first, (B, C, *S), with at most {MAX_DIMS} channels and "
            f"spatial axes together, got shape {tuple(guide.shape)}"
        )
    items = guide.shape[0] if mask is None else max(guide.shape[0], mask.shape[0])
    check_size(data_name, items, dims, guide.shape[2:])


def float_guide(guide: Tensor, data: Tensor) -> Tensor:
    # float32 would round those, but MPS has nothing wider.
    is_wide = guide.dtype in (torch.int32, torch.int64) and not guide.is_mps
    return guide.to(torch.float64 if is_wide else compute_dtype(guide, data))


def guided_lattice(
    guide_name: str,
    guide: Tensor,
    sigma_spatial: Scales,
    sigma_color: Scales,
    spacing: Scales | None,
    mask: Tensor | None,
    *,
    spatial_name: str = "sigma_spatial",
    pos_grad: str = "exact",
) -> BuiltLattice:
    """The lattice over the pixel grid and the channels, if any, of a checked float `guide`."""
    check_choice("pos_grad", pos_grad, POS_GRAD_CHOICES)
    if mask is not None:
        guide = torch.where(mask.unsqueeze(1), guide, 0)  # A masked NaN must not reach the sigmas.
    pos = _positions(guide, spatial_name, sigma_spatial, sigma_color, spacing)
    colors = f"{guide_name} / sigma_color and " if guide.shape[1] else ""
    pos_name = f"{colors}index * spacing / {spatial_name}"
    try:
        return build_lattice(pos, mask, pos_grad=pos_grad, pos_name=pos_name)
    except ValueError:
        if modes.is_transformed():
            raise
        scales = {spatial_name: sigma_spatial, "sigma_color": sigma_color, "spacing": spacing}
        raise ValueError(_cause(pos_name, guide_name, guide, scales)) from None
