"""The filter's native operators, which have no derivatives of their own."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchops._harness import Operator
from torchops._sums.shapes import empty_channels, with_channels
from torchops.lattice import _reference
from torchops.lattice._built import Filtered, Route


class FilterForward(Operator):
    name = "lattice_forward"
    Outputs = Filtered

    class Inputs(NamedTuple):
        data: Tensor
        route: Route
        normalize: bool = False
        channels_last: bool = False
        keep_tables: bool = False

    def reference(self, inputs: Inputs) -> Filtered:
        return _reference.filter(inputs.data, inputs.route, inputs.normalize, inputs.channels_last)

    def shapes(self, inputs: Inputs) -> Filtered:
        data, weights = inputs.data, inputs.route.target_weights
        kept = torch.library.get_ctx().new_dynamic_size() if inputs.keep_tables else 0
        return Filtered(
            empty_channels(data, (*data.shape[:2], *weights.shape[2:]), inputs.channels_last),
            with_channels(weights, int(inputs.normalize)),
            weights.new_empty(kept),
        )


class FilterBackward(Operator):
    """The whole first-order backward. Other devices compose it instead."""

    name = "lattice_backward"

    class Inputs(NamedTuple):
        cotangent: Tensor
        data: Tensor | None
        gain: Tensor
        tables: Tensor
        source_ranks: Tensor
        target_ranks: Tensor
        route: Route
        normalize: bool
        channels_last: bool
        smooth: bool
        fixed_axes: int
        for_data: bool
        for_source: bool
        for_target: bool
        for_stretch: bool

    class Outputs(NamedTuple):
        """Those that are not asked for have no channels."""

        of_data: Tensor
        of_source: Tensor
        of_target: Tensor
        second_moments: Tensor  # (B, D): minus the stretch's gradient

    def shapes(self, inputs: Inputs) -> Outputs:
        source, target = inputs.route.source_weights, inputs.route.target_weights
        batch, channels = inputs.cotangent.shape[:2]
        shape = (batch, channels if inputs.for_data else 0, *source.shape[2:])
        dims = source.shape[1] - 1
        return self.Outputs(
            empty_channels(inputs.cotangent, shape, inputs.channels_last),
            with_channels(source, dims if inputs.for_source else 0),
            with_channels(target, dims if inputs.for_target else 0),
            target.new_empty((target.shape[0], dims if inputs.for_stretch else 0)),
        )


filter_forward = FilterForward()
filter_backward = FilterBackward()
