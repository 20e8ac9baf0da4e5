"""Runs a function of rows and classes on each rank's own part of some DTensors.

Each axis of the device mesh splits an axis of the rows, or the classes, or nothing. A tensor that
lies otherwise is redistributed, and a plain one counts as replicated.
"""

import math
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from torchops._harness import modes
from torchops._numerics import divide_or_zero
from torchops.logits._conventions import check_labels, mean_divisor
from torchops.logits._linear_chunks import Layer
from torchops.logits._options import MEAN, NONE, LossOptions


def has_dtensor(*values: object) -> bool:
    """Without importing DTensor, which takes a second."""
    for value in values:
        if type(value) is not Tensor and value is not None and hasattr(value, "device_mesh"):
            return True
    return False


def refuse_dtensors(function: str, *values: object) -> None:
    if has_dtensor(*values):
        raise TypeError(f"a DTensor brings its own group: give it to {function}, with no group")


class Spread:
    def __init__(
        self,
        tensors: Sequence[Tensor | None],
        rows: tuple[Tensor, int],
        classes: tuple[Tensor, int] | None,
    ) -> None:
        """The mesh is that of `tensors`. The rows follow a tensor, whose given axis is no axis of
        rows; the classes follow the given axis of a tensor, or else are not split."""
        from torch.distributed import tensor as dtensors

        self._dtensors = dtensors
        meshes = [cast(Any, t).device_mesh for t in tensors if has_dtensor(t)]
        self._mesh = meshes[0]
        if any(mesh != self._mesh for mesh in meshes):
            raise ValueError(f"all DTensors must be on one device mesh, got {meshes}")

        self._class_split: int | None = None
        if classes is not None:
            for index, axis in enumerate(self._split_axes(classes[0])):
                if axis == classes[1] and self._mesh.size(index) > 1:
                    self._class_split = index
        tensor, other = rows
        # Sharded classes compare the ranks' labels. Nothing else would notice that batches differ.
        checked_ranks = self._mesh.size(self._class_split) if self.splits_classes else 1
        if not has_dtensor(tensor) and self._mesh.size() > checked_ranks:
            raise TypeError(
                "input must be a DTensor too. If each rank has its own batch, as under FSDP, pass "
                "DTensor.from_local(input, mesh, [Shard(0)]), and the same for the target"
            )
        self.row_shape = tensor.shape[:other] + tensor.shape[other + 1 :]
        self._row_axes = [
            None
            if axis is None or axis == other or index == self._class_split
            else axis - (axis > other)
            for index, axis in enumerate(self._split_axes(tensor))
        ]

    @property
    def splits_classes(self) -> bool:
        return self._class_split is not None

    @property
    def group(self) -> Any:
        """The ranks over which they are split."""
        return self._mesh.get_group(self._class_split)

    def local(self, tensor: Any, has_rows: bool, class_axis: int | None = None) -> Any:
        """This rank's part. The gradient of one without rows is summed over the ranks' rows."""
        if tensor is None:
            return None
        dtensors, placements = self._dtensors, self._placements(has_rows, class_axis)
        if not has_dtensor(tensor):
            tensor = dtensors.DTensor.from_local(tensor, self._mesh, self._placements(False))
        of_gradient = [
            dtensors.Partial() if axis is not None and not has_rows else placement
            for axis, placement in zip(self._row_axes, placements, strict=True)
        ]
        return tensor.redistribute(placements=placements).to_local(grad_placements=of_gradient)

    def local_layer(self, layer: Layer) -> Layer:
        parameters = [self.local(tensor, False, class_axis=0) for tensor in layer[1:3]]
        return Layer(self.local(layer.input, True), parameters[0], parameters[1], layer.dtype)

    def local_target(self, target: Tensor, class_axis: int, classes: int, ignored: int) -> Tensor:
        own: Tensor = self.local(target, True, class_axis if target.is_floating_point() else None)
        if not own.is_floating_point() and own.is_cpu and modes.is_concrete(own):
            # On every rank, or the others would wait for one that has raised. A GPU's stops them.
            check_labels(self.local(target, False), classes, ignored)
        return own

    def whole(self, own: Tensor, shape: Sequence[int], class_axis: int | None = None) -> Tensor:
        """The DTensor of which this rank has `own`, with rows."""
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        placements = self._placements(True, class_axis)
        return self._dtensors.DTensor.from_local(
            own.contiguous(), self._mesh, placements, shape=torch.Size(shape), stride=strides
        )

    def reduced(self, own: Tensor, reduction: int, divisor: Tensor | None = None) -> Tensor:
        """From this rank's losses or their sum, and what its rows add to a mean's divisor."""
        if reduction == NONE:
            return self.whole(own, self.row_shape)
        splits = [index for index, axis in enumerate(self._row_axes) if axis is not None]
        if divisor is None:
            total = self._combined(own, "sum", splits)
        else:
            pair = self._combined(torch.stack([own, divisor.to(own.dtype)]), "sum", splits)
            total = divide_or_zero(pair[0], pair[1])
        return self._dtensors.DTensor.from_local(total, self._mesh, self._placements(False))

    def loss(
        self, own: Tensor, target: Tensor, weight: Tensor | None, options: LossOptions, rows: int
    ) -> Tensor:
        """`reduced` for a cross-entropy, given this rank's target and all the class weights."""
        is_mean = options.reduction == MEAN
        divisor = mean_divisor(target, weight, options.ignore_index, rows) if is_mean else None
        return self.reduced(own, options.reduction, divisor)

    def over_classes(self, own: Tensor, operation: str) -> Tensor:
        """The "max" or the "sum" over the ranks of `group`, each of which goes on to use it."""
        return self._combined(own, operation, [cast(int, self._class_split)], is_used_apart=True)

    def _combined(
        self, own: Tensor, operation: str, splits: Sequence[int], is_used_apart: bool = False
    ) -> Tensor:
        whole, partial = self._placements(False), self._placements(False)
        for index in splits:
            partial[index] = self._dtensors.Partial(operation)
        parts = self._dtensors.DTensor.from_local(own, self._mesh, partial)
        of_gradient = partial if is_used_apart else whole
        return parts.redistribute(placements=whole).to_local(grad_placements=of_gradient)

    def _split_axes(self, tensor: Any) -> list[int | None]:
        if not has_dtensor(tensor):
            return [None] * self._mesh.ndim
        plain_shard = self._dtensors.Shard  # Its subclasses take their parts in another order.
        return [p.dim % tensor.dim() if type(p) is plain_shard else None for p in tensor.placements]

    def _placements(self, has_rows: bool, class_axis: int | None = None) -> list[Any]:
        placements: list[Any] = []
        for index, axis in enumerate(self._row_axes):
            if index == self._class_split and class_axis is not None:
                placements.append(self._dtensors.Shard(class_axis))
            elif axis is not None and has_rows:
                is_behind = class_axis is not None and axis >= class_axis
                placements.append(self._dtensors.Shard(axis + is_behind))
            else:
                placements.append(self._dtensors.Replicate())
        return placements
