"""Sums over a grid: in a window where there is a guide, and otherwise one axis after another."""

from torch import Tensor

from torchops._harness import modes
from torchops._numerics import as_dtype, reciprocal_or_zero
from torchops._sums.shapes import is_channels_last
from torchops.direct._position_check import check_positions
from torchops.direct._separable import separable_sum
from torchops.direct._window_operator import Window, window_sum

__all__ = ["Window", "checked_window", "filter_in"]


def checked_window(guide: Tensor, scales: Tensor, mask: Tensor | None, pos_name: str) -> Window:
    """Errors call the scaled features `pos_name`."""
    passed = check_positions(guide.detach(), mask, scales.detach(), pos_name)
    return Window(guide, scales if modes.is_concrete(passed) else scales * passed[:, None], mask)


def _without_guide(window: Window, data: Tensor, normalize: bool) -> Tensor:
    present = None if window.mask is None else window.present()
    output = separable_sum(data if present is None else data.where(present, 0), window.scales)
    if normalize:
        normalizer = separable_sum(window.present().to(data.dtype), window.scales)
        output = output * reciprocal_or_zero(normalizer)
    if present is not None:
        output = output.where(present, 0)
    return output.movedim(1, -1).contiguous().movedim(-1, 1) if is_channels_last(data) else output


def filter_in(window: Window, data: Tensor, normalize: bool = False) -> Tensor:
    """`data` has been checked against the guide, and is of no wider dtype."""
    values = as_dtype(data, window.scales.dtype)
    if window.guide.shape[1] == 0:
        return as_dtype(_without_guide(window, values, normalize), data.dtype)
    return as_dtype(window_sum(values, window, normalize, is_channels_last(data)), data.dtype)
