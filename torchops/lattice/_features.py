"""Positions for the bilateral filter: pixel coordinates and colours, over their sigmas."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from torchops import _library

# One number, or one per axis or channel.
Scales = float | Sequence[float] | Sequence[Tensor] | Tensor


def _checked_number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float, Real)):
        raise TypeError(
            f"{name} must be a number, a sequence of numbers or a tensor, "
            f"got {type(value).__name__}"
        )
    if not float(value) > 0:
        raise ValueError(f"{name} must be positive, got {value}")
    return float(value)


def checked_scales(name: str, scales: Any) -> float | tuple[float, ...] | Tensor:
    """Checks all that can be checked without reading a tensor's values."""
    if isinstance(scales, Tensor):
        if scales.dtype == torch.bool or scales.is_complex():
            raise TypeError(f"{name} must hold real numbers, got {scales.dtype}")
        if scales.dim() > 1:
            raise ValueError(f"{name} must have at most one axis, got {tuple(scales.shape)}")
        return scales
    if not isinstance(scales, (int, float, list, tuple)) and hasattr(scales, "tolist"):
        scales = scales.tolist()  # from NumPy
    if not isinstance(scales, (list, tuple)):
        return _checked_number(name, scales)
    tensors = [value for value in scales if isinstance(value, Tensor)]
    if not tensors:
        return tuple(_checked_number(name, value) for value in scales)
    like = tensors[0] * 1.0
    values = [
        value if isinstance(value, Tensor) else like.new_tensor(_checked_number(name, value))
        for value in scales
    ]
    return torch.cat([checked_scales(name, value).reshape(-1) for value in values])  # type: ignore[union-attr]


def _per_axis(name: str, scales: Scales, count: int, unit: str, like: Tensor) -> Tensor:
    values = checked_scales(name, scales)
    if isinstance(values, Tensor):
        # The build refuses NaN, and `explain` then names the cause: no wait for the device here.
        values = values.to(like)
        values = torch.where(values > 0, values, math.nan)
    else:
        values = like.new_tensor(values)
    if values.numel() != 1 and values.numel() != count:
        raise ValueError(f"{name} must have 1 value or {count}, one per {unit}, got {len(values)}")
    return values.reshape(-1).expand(count)


def bilateral_positions(
    guide: Tensor, sigma_spatial: Scales, sigma_color: Scales, spacing: Scales | None
) -> Tensor:
    """(B, C, *S) -> (B, len(S) + C, *S), in the float dtype of `guide`."""
    batch, channels, *shape = guide.shape
    axes = len(shape)
    sigmas = _per_axis("sigma_spatial", sigma_spatial, axes, "spatial axis", guide)
    steps = None if spacing is None else _per_axis("spacing", spacing, axes, "spatial axis", guide)
    colors = _per_axis("sigma_color", sigma_color, channels, "guide channel", guide)
    features = []
    for axis, length in enumerate(shape):
        line = torch.arange(length, dtype=guide.dtype, device=guide.device)
        line = (line if steps is None else line * steps[axis]) / sigmas[axis]
        features.append(line.view(length, *[1] * (axes - axis - 1)).expand(batch, 1, *shape))
    return torch.cat([*features, guide / colors.view(channels, *[1] * axes)], dim=1)


def explain(guide_name: str, guide: Tensor, **scales: Scales | None) -> str:
    """Why the positions made from these arguments could not be located."""
    if not _library.is_transformed():
        for name, value in scales.items():
            values = None if value is None else checked_scales(name, value)
            if isinstance(values, Tensor) and not (values > 0).all():
                return f"{name} must be positive, got {values.tolist()}"
        if not guide.isfinite().all():
            return (
                f"{guide_name} must be finite wherever it is not masked, but holds NaN or infinity"
            )
    return (
        f"{guide_name} / sigma_color and index * spacing / sigma_spatial must be finite and within "
        "the limit of 1e11 in magnitude; is a sigma too small?"
    )
