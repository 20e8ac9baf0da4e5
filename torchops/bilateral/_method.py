"""`method`, and the choice that "auto" makes between the window and the lattice.

It goes by sigmas, spacing and shapes alone, and item by item, so that no result depends on the
data, the device or the rest of the batch.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchops._checks import check_choice
from torchops._harness import Operator, modes
from torchops._scales import checked_scales
from torchops._sigmas import ModuleWithSigmas
from torchops._sums.arguments import MAX_POSITION
from torchops._sums.shapes import mapped_as_batch
from torchops.bilateral._guide import Sigmas, Units
from torchops.direct import window_radius
from torchops.lattice import POS_GRAD_CHOICES

METHOD_CHOICES = ("auto", "direct", "lattice")

# Up to this many pairs in an item, as in any 32 x 32 image, the window takes under a millisecond.
_FEW_PAIRS = 2**20
# The most points in a window's box, for a grey guide on 1, 2, 3 and more axes. The lattice gets
# slower and less accurate with each further axis and channel, so the limit rises with them.
_MOST_TAPS = (112, 672, 4032, 12096)
# Without a guide the axes' taps add up. Past this, the lattice is right to a few parts in 1,000.
_MOST_SEPARABLE_TAPS = 4096
# In sigmas. An axis has fewer than 2^31 points, so its last one is then in range.
_LONGEST_SAFE_STEP = MAX_POSITION / 2**31
_TINY = 1e-30  # float32 holds this and its reciprocal.


def check_method(method: str, pos_grad: str) -> None:
    check_choice("method", method, METHOD_CHOICES)
    check_choice("pos_grad", pos_grad, POS_GRAD_CHOICES)


class ModuleWithMethod(ModuleWithSigmas):
    # A pickle of 0.2.0 has neither. With these it computes what it was trained with.
    method = "lattice"
    pos_grad = "exact"

    def __init__(self, method: str, pos_grad: str) -> None:
        super().__init__()
        check_method(method, pos_grad)
        self.method, self.pos_grad = method, pos_grad

    def method_repr(self) -> str:
        return f"method={self.method!r}, pos_grad={self.pos_grad!r}"


def _fits_window(sigmas: Sequence[float], shape: Sequence[float], guide_channels: int) -> bool:
    """`sigmas` are in pixels. What fits, fits at any smaller sigma or size."""
    radius = window_radius(len(shape))
    sides = [min(2 * radius * sigma + 1, size) for sigma, size in zip(sigmas, shape, strict=True)]
    if guide_channels == 0:
        return sum(sides) <= _MOST_SEPARABLE_TAPS
    most_taps = _MOST_TAPS[min(len(shape), len(_MOST_TAPS)) - 1] * (1 + guide_channels) / 2
    taps = math.prod(sides)
    return bool(taps <= most_taps or taps * math.prod(shape) <= _FEW_PAIRS)


class WindowChoice(Operator):
    """For each item of `scales`. As an operator, it can read them in compiled code too."""

    name = "bilateral_window_choice"
    has_kernels = False
    waits = True

    class Inputs(NamedTuple):
        scales: Tensor  # (B, len(S)), the reciprocals of the sigmas in pixels
        grid: Tensor  # (1, 0, *S), for its shape
        guide_channels: int

    def reference(self, inputs: Inputs) -> Tensor:
        scales, grid, channels = inputs
        # A bad sigma goes to the window, whose check then names it.
        sigmas = scales.reciprocal().nan_to_num(nan=0, posinf=math.inf).tolist()
        choices = [_fits_window(own, grid.shape[2:], channels) for own in sigmas]
        return scales.new_tensor(choices, dtype=torch.bool)

    def shapes(self, inputs: Inputs) -> Tensor:
        return inputs.scales.new_empty(inputs.scales.shape[:1], dtype=torch.bool)

    def vmap(self, inputs: Inputs, dims: Any, size: int) -> tuple[Tensor, int]:
        return mapped_as_batch(self, inputs, dims, size)


_choose = WindowChoice()


def _numbers(name: str, scales: Any, axes: int) -> Sequence[float] | None:
    """One for each axis, unless reading them would wait for a device or tie a graph to them."""
    values = checked_scales(name, scales)
    if isinstance(values, Tensor):
        return None
    values = values if isinstance(values, tuple) else (values,)
    return values * (axes // len(values)) if all(map(modes.is_constant, values)) else None


def _spatial_numbers(sigmas: Sigmas, guide: Tensor) -> list[Sequence[float] | None]:
    spacing = 1.0 if sigmas.spacing is None else sigmas.spacing
    given = (sigmas.spatial_name, sigmas.spatial), ("spacing", spacing)
    return [_numbers(name, scales, guide.dim() - 2) for name, scales in given]


def needs_no_check(sigmas: Sigmas, guide: Tensor) -> bool:
    """Whether a window's positions are surely in range, going by numbers that the host has."""
    spatial, spacing = _spatial_numbers(sigmas, guide)
    if guide.shape[1] != 0 or spatial is None or spacing is None:
        return False
    pairs = zip(spatial, spacing, strict=True)
    return all(_TINY < step < sigma * _LONGEST_SAFE_STEP < 1 / _TINY for sigma, step in pairs)


def takes_window(sigmas: Sigmas, units: Units, guide: Tensor) -> bool | Tensor:
    """A tensor, with a choice for each item, if they differ or are not known until a graph runs."""
    axes, channels = guide.dim() - 2, int(guide.shape[1])
    spatial, spacing = _spatial_numbers(sigmas, guide)
    widths = [math.inf] * axes
    if spatial is not None and spacing is not None:
        widths = [sigma / step for sigma, step in zip(spatial, spacing, strict=True)]
    shape = [size if modes.is_constant(size) else math.inf for size in guide.shape[2:]]
    if _fits_window(widths, shape, channels):
        return True
    if spatial is not None and spacing is not None and math.inf not in shape:
        return False
    grid = torch.empty((1, 0, *guide.shape[2:]), device=guide.device)
    choices: Tensor = _choose(units.detached().spatial_scales(), grid, channels)
    if modes.is_readable(choices) and (choices == choices[:1]).all():
        return bool(choices.all())
    return choices
