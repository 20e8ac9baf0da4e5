"""A guide, and the sigmas that turn its indices and colours into positions."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from torchops._channel_first import (
    IMAGE_DTYPES,
    check_batch,
    check_channel_first,
    check_mask,
    check_same_points,
)
from torchops._harness import modes
from torchops._numerics import compute_dtype, widest_dtype
from torchops._scales import Scales, checked_scales, per_axis
from torchops._sums.shapes import by_channel, common_items, for_items
from torchops.lattice import MAX_DIMS, check_size

Result = TypeVar("Result")

WIDE_INTEGERS = (torch.int32, torch.int64)  # float32 would round them.


def check_guide_channels(name: str, guide: Tensor) -> None:
    """The limit is the lattice's. Everywhere it catches an image that is not channel-first."""
    if guide.shape[1] + guide.dim() - 2 > MAX_DIMS:
        raise ValueError(
            f"{name} must be channel-first, (B, C, *S), with at most {MAX_DIMS} channels and "
            f"spatial axes together, got shape {tuple(guide.shape)}"
        )


def check_guide(
    data_name: str, data: Tensor, guide_name: str, guide: Tensor, mask: Tensor | None
) -> None:
    check_channel_first(guide_name, guide, "C", IMAGE_DTYPES)
    check_same_points(data_name, data, guide_name, guide)
    check_mask("mask", mask, data_name, data)
    check_batch("mask", mask, data.shape[0])
    check_guide_channels(guide_name, guide)
    dims = guide.shape[1] + guide.dim() - 2
    check_size(data_name, common_items(guide, mask), dims, guide.shape[2:])


def float_guide(guide: Tensor, data: Tensor) -> Tensor:
    is_wide = guide.dtype in WIDE_INTEGERS
    return guide.to(widest_dtype(guide) if is_wide else compute_dtype(guide, data))


class Sigmas(NamedTuple):
    """As the user gave them."""

    spatial: Scales
    color: Scales
    spacing: Scales | None = None
    spatial_name: str = "sigma_spatial"

    def units(self, guide: Tensor, batch: int) -> "Units":
        axes, channels = guide.dim() - 2, guide.shape[1]
        spatial = per_axis(self.spatial_name, self.spatial, axes, "spatial axis", guide, batch)
        spacing = None
        if self.spacing is not None:
            spacing = per_axis("spacing", self.spacing, axes, "spatial axis", guide, batch)
        color = per_axis("sigma_color", self.color, channels, "guide channel", guide, batch)
        return Units(spatial, color, spacing)

    def naming_the_cause(
        self, guide_name: str, guide: Tensor, mask: Tensor | None, make: Callable[[str], Result]
    ) -> Result:
        """make(the positions' name), which checks them. Reading values sooner would wait twice."""
        colors = f"{guide_name} / sigma_color and " if guide.shape[1] else ""
        pos_name = f"{colors}index * spacing / {self.spatial_name}"
        try:
            return make(pos_name)
        except ValueError:
            if modes.is_transformed():
                raise
            raise ValueError(self._cause(pos_name, guide_name, guide, mask)) from None

    def _cause(self, pos_name: str, guide_name: str, guide: Tensor, mask: Tensor | None) -> str:
        given: Any = {self.spatial_name: self.spatial, "sigma_color": self.color}
        for name, value in (given | {"spacing": self.spacing}).items():
            values = None if value is None else checked_scales(name, value)
            if isinstance(values, Tensor) and not (values > 0).all():
                return f"{name} must be positive, got {values.tolist()}"
        if not (guide.isfinite() if mask is None else guide.isfinite() | ~mask.unsqueeze(1)).all():
            where = "" if mask is None else " wherever it is not masked"
            return f"{guide_name} must be finite{where}, but holds NaN or infinity"
        return f"{pos_name} must be finite and within the limit of 1e11; is a sigma too small?"


class Units(NamedTuple):
    """The sigmas as (B or 1, axes or channels) tensors like the guide; NaN where not positive."""

    spatial: Tensor
    color: Tensor
    spacing: Tensor | None

    def detached(self) -> "Units":
        spacing = None if self.spacing is None else self.spacing.detach()
        return Units(self.spatial.detach(), self.color.detach(), spacing)

    def spatial_scales(self) -> Tensor:
        return self.spatial.reciprocal() if self.spacing is None else self.spacing / self.spatial

    def scales(self) -> Tensor:
        """What multiplies each index, and then each channel of the guide."""
        parts = self.spatial_scales(), self.color.reciprocal()
        items = common_items(*parts)
        if self.color.shape[1] == 0:
            scales: Tensor = for_items(parts[0], items)
            return scales
        return torch.cat([for_items(part, items) for part in parts], dim=1)

    def positions(self, guide: Tensor, lines: list[Tensor]) -> Tensor:
        """(B, len(S) + G, *S), where `lines` has each axis's coordinates in pixels."""
        items, shape, features = common_items(guide, *self), guide.shape[2:], []
        for axis, line in enumerate(lines):
            line = line if self.spacing is None else line * self.spacing[:, axis, None]
            line = line / self.spatial[:, axis, None]
            sizes = [size if other == axis else 1 for other, size in enumerate(shape)]
            features.append(line.view(line.shape[0], 1, *sizes).expand(items, 1, *shape))
        colors = for_items(guide / by_channel(self.color, guide), items)
        return torch.cat([*features, colors], dim=1)
