"""Carrying out a plan: through each Module, or, while nothing watches, as one would by hand."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from torchops import _library
from torchops.caffe._graph import Plan
from torchops.caffe._layers.activation import ReLU
from torchops.caffe._layers.arithmetic import Scale
from torchops.caffe._layers.normalization import BatchNorm
from torchops.caffe._op import CaffeOp, is_traced


def execute(plan: Plan, layers: nn.ModuleDict, values: list[Any]) -> dict[str, Tensor]:
    """`values` has a place for each slot, and the given blobs in theirs."""
    modules: list[Any] = [layers[step.key] for step in plan.steps]
    if not is_traced() and _are_unwatched(modules):
        _run_fused(plan, modules, values)
    else:
        _run_modules(plan, modules, values)
    return {name: values[slot] for name, slot in plan.wanted.items()}


def _are_unwatched(modules: Sequence[nn.Module]) -> bool:
    return set(map(type, modules)) <= {CaffeOp} and _library.calls_only_forward(modules)


def _run_modules(plan: Plan, modules: Sequence[nn.Module], values: list[Any]) -> None:
    for step, module in zip(plan.steps, modules, strict=True):
        result = module(*[values[slot] for slot in step.bottoms])
        tops = (result,) if isinstance(result, Tensor) else result or ()
        for slot, top in zip(step.tops, tops, strict=True):
            values[slot] = top
        for slot in step.spent:
            values[slot] = None


def _run_fused(plan: Plan, ops: Sequence[CaffeOp], values: list[Any]) -> None:
    """BatchNorm takes on the Scale after it, and ReLU overwrites a blob that only it reads."""
    steps = plan.steps
    scale_is_done = bottom_is_scratch = False
    for index, (_, bottom_slots, top_slots, spent, is_chained) in enumerate(steps):
        op = ops[index]
        layer = op._layer
        bottoms: Sequence[Tensor] = [values[slot] for slot in bottom_slots]
        tops: Sequence[Tensor] = ()
        if scale_is_done:
            tops, scale_is_done = bottoms, False
        elif is_chained and bottom_is_scratch and type(layer) is ReLU and not op._stopped:
            tops = [layer.overwrite(bottoms[0])]
        else:
            bottoms = op._ready(bottoms)
            if type(layer) is BatchNorm and index + 1 < len(steps) and steps[index + 1].is_chained:
                tops = _normalize_and_scale(op, layer, ops[index + 1], bottoms)
                scale_is_done = len(tops) > 0
            tops = tops or op._compute(bottoms)
        bottom_is_scratch = layer is not None and layer.top_is_scratch
        for slot, top in zip(top_slots, tops, strict=True):
            values[slot] = top
        for slot in spent:
            values[slot] = None


def _normalize_and_scale(
    op: CaffeOp, layer: BatchNorm, follower: CaffeOp, bottoms: Sequence[Tensor]
) -> list[Tensor]:
    """The follower's top, or nothing if the two cannot be fused."""
    scale = follower._layer
    if type(scale) is not Scale or not scale.is_per_channel or op._stopped or follower._stopped:
        return []
    (x,) = follower._ready(bottoms)
    statistics, affine = op._tensors(), follower._tensors()
    if affine[0].dtype != statistics[0].dtype:
        affine = [blob.to(statistics[0].dtype) for blob in affine]
    return [layer.normalize(x, statistics, op._is_training(), *affine)]
