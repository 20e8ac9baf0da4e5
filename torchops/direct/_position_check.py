"""The check of positions. As an operator, it also runs in compiled code."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchops._harness import Operator
from torchops._sums.arguments import MAX_POSITION
from torchops._sums.shapes import common_items, mapped_as_batch


def _surely_fit(features: Tensor, scales: Tensor | None) -> bool:
    """One pass over the features, and one wait for the device."""
    factor = features.new_ones(()) if scales is None else scales.max()
    bounds = torch.aminmax(features) if features.numel() else [torch.zeros_like(factor)] * 2
    low, high, largest = torch.stack([*bounds, factor]).tolist()
    sizes = () if scales is None else features.shape[2:]
    return all(abs(value) * largest <= MAX_POSITION for value in (low, high, *sizes))


def _extents(features: Tensor, mask: Tensor | None, scales: Tensor | None) -> Tensor:
    """The largest magnitude on each axis."""
    kept = features if mask is None else torch.where(mask.unsqueeze(1), features, 0)
    extents = kept.abs().flatten(2).amax(2)
    if scales is not None:
        ends = extents.new_tensor(features.shape[2:]).expand(len(extents), -1) - 1
        extents = torch.cat([ends, extents], dim=1) * scales
    return extents.amax(0)


class PositionCheck(Operator):
    """Returns True for each batch item; a graph keeps the check only if it uses that."""

    name = "direct_position_check"
    has_kernels = False
    waits = True

    class Inputs(NamedTuple):
        features: Tensor  # (B, D, *S)
        mask: Tensor | None
        scales: Tensor | None  # (B, len(S) + D), if the indices are features too
        pos_name: str

    def reference(self, inputs: Inputs) -> Tensor:
        features, mask, scales, name = inputs
        passed = self.shapes(inputs).fill_(True)
        if not (len(passed) and features.shape[2:].numel()) or _surely_fit(features, scales):
            return passed
        for axis, extent in enumerate(_extents(features, mask, scales).tolist()):
            if not extent < torch.inf:
                raise ValueError(
                    f"{name} must be finite wherever it is not masked, but its channel {axis} "
                    "holds NaN or infinity"
                )
            if extent > MAX_POSITION:
                raise ValueError(
                    f"{name} is too large: the limit is 1e11 in magnitude, but its channel {axis} "
                    f"reaches {extent:.3g}"
                )
        return passed

    def shapes(self, inputs: Inputs) -> Tensor:
        return inputs.features.new_empty((common_items(*inputs[:3]),), dtype=torch.bool)

    def vmap(self, inputs: Inputs, dims: Any, size: int) -> tuple[Tensor, int]:
        return mapped_as_batch(self, inputs, dims, size)


check_positions = PositionCheck()
