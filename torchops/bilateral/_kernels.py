"""The Gaussian over a guide's indices and colours, as a window, a lattice, or one of each."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchops._harness import modes
from torchops._sums.shapes import common_items, pixel_lines
from torchops.bilateral._guide import Sigmas, Units
from torchops.bilateral._method import needs_no_check, takes_window
from torchops.direct import Window, checked_window, filter_in
from torchops.lattice import BuiltLattice, build_lattice, check_size, filter_on

Kernel = BuiltLattice | Window


def _lattice(
    guide: Tensor, units: Units, mask: Tensor | None, pos_grad: str, pos_name: str
) -> BuiltLattice:
    if mask is not None:
        guide = torch.where(mask.unsqueeze(1), guide, 0)  # A masked NaN must not reach the sigmas.
    if pos_grad == "exact":
        return build_lattice(units.positions(guide, pixel_lines(guide)), mask, pos_name=pos_name)
    stretch = None
    if modes.is_differentiated(*units):
        scales = units.scales()
        stretch = scales / torch.where(scales > 0, scales, 1).detach()
    pos = units.detached().positions(guide, pixel_lines(guide))
    # Decomposing an exported program drops `detach`, and the sigmas' gradient then comes by `pos`.
    fixed_axes = 0 if modes.is_exported() else guide.dim() - 2
    return build_lattice(
        pos, mask, pos_grad=pos_grad, pos_name=pos_name, stretch=stretch, fixed_axes=fixed_axes
    )


def _within(items: Tensor, mask: Tensor | None, guide: Tensor) -> Tensor:
    """The mask of those items' points."""
    chosen = items.view(-1, *[1] * (guide.dim() - 2))
    return chosen.expand(-1, *guide.shape[2:]) if mask is None else chosen & mask


def guided_kernels(
    guide_name: str,
    guide: Tensor,
    sigmas: Sigmas,
    mask: Tensor | None,
    batch: int,
    method: str,
    pos_grad: str,
) -> list[Kernel]:
    """For a checked float `guide`. Where there are two, each masks the items of the other."""
    modes.fix_in_trace(guide, axes=[1])
    units = sigmas.units(guide, batch)
    check_size(
        guide_name,
        common_items(guide, mask, *units),
        guide.shape[1] + guide.dim() - 2,
        guide.shape[2:],
    )
    choice = takes_window(sigmas, units, guide) if method == "auto" else method == "direct"

    def make(pos_name: str) -> list[Kernel]:
        if not isinstance(choice, Tensor):
            if choice and needs_no_check(sigmas, guide):
                return [Window(guide, units.scales(), mask)]
            if choice:
                return [checked_window(guide, units.scales(), mask, pos_name)]
            return [_lattice(guide, units, mask, pos_grad, pos_name)]
        scales = torch.where(choice[:, None], units.scales(), 1)  # A wide window would take time.
        return [
            checked_window(guide, scales, _within(choice, mask, guide), pos_name),
            _lattice(guide, units, _within(~choice, mask, guide), pos_grad, pos_name),
        ]

    return sigmas.naming_the_cause(guide_name, guide, mask, make)


def apply_kernel(kernel: Kernel, data: Tensor, normalize: bool = False) -> Tensor:
    if isinstance(kernel, Window):
        return filter_in(kernel, data, normalize)
    return filter_on(kernel, data, normalize)


def filter_guided(kernels: Sequence[Kernel], data: Tensor, normalize: bool = False) -> Tensor:
    first, *others = [apply_kernel(kernel, data, normalize) for kernel in kernels]
    return sum(others, first)
