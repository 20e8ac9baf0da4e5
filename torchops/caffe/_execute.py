"""Carrying out a plan: through each Module, or, while nothing watches, as one would by hand."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import nn

from torchops._harness import private
from torchops.caffe._graph import Plan
from torchops.caffe._layers.activation import ReLU
from torchops.caffe._layers.arithmetic import Scale
from torchops.caffe._layers.base import Tensors
from torchops.caffe._layers.normalization import BatchNorm
from torchops.caffe._op import CaffeOp, tensors_named

Compute = Callable[[Tensors], Tensors]


def run_modules(plan: Plan, layers: nn.ModuleDict, values: list[Any]) -> None:
    """`values` has a place for each slot, and the given blobs in theirs."""
    for step in plan.steps:
        result = layers[step.key](*[values[slot] for slot in step.bottoms])
        tops = result if isinstance(result, (tuple, list)) else (result,)
        for slot, top in zip(step.tops, tops, strict=True):
            values[slot] = top
        for slot in step.spent:
            values[slot] = None


class _Action(NamedTuple):
    compute: Compute
    ops: list[CaffeOp]
    bottoms: list[int]
    tops: list[int]
    spent: list[int]


class Tape:
    """A plan for certain modules, with what does not change from call to call worked out once.

    BatchNorm takes on the Scale after it, and ReLU overwrites a blob that only it reads.
    """

    def __init__(self, plan: Plan, layers: nn.ModuleDict) -> None:
        self.plan = plan
        self.layers = dict(layers.items())
        self.ops: list[Any] = [layers[step.key] for step in plan.steps]
        self.is_fusible = set(map(type, self.ops)) <= {CaffeOp}
        self.actions = _fused(plan, self.ops) if self.is_fusible else []
        # The shapes and dtypes of inputs for which every layer has passed its checks.
        self.trusted: object = None

    def serves(self, layers: nn.ModuleDict) -> bool:
        return layers.items() == self.layers.items()

    def run(self, layers: nn.ModuleDict, values: list[Any]) -> None:
        # A parametrization changes a module's class.
        is_plain = self.is_fusible and set(map(type, self.ops)) <= {CaffeOp}
        if not (is_plain and private.calls_only_forward(self.ops)):
            run_modules(self.plan, layers, values)
            return
        signature = [(values[slot].shape, values[slot].dtype) for slot in self.plan.given]
        checks, is_settled = signature != self.trusted, True
        for compute, ops, bottom_slots, top_slots, spent in self.actions:
            bottoms: Tensors = [values[slot] for slot in bottom_slots]
            if checks:
                for op in ops:
                    given, bottoms = bottoms, op._ready(bottoms)
                    has_fixed_shapes = op._layer is not None and not op._layer.shapes_follow_values
                    is_settled &= bottoms is given and has_fixed_shapes
            tops = compute(bottoms)
            for index, slot in enumerate(top_slots):
                values[slot] = tops[index]
            for slot in spent:
                values[slot] = None
        if checks and is_settled:
            self.trusted = signature


def _fused(plan: Plan, ops: Sequence[CaffeOp]) -> list[_Action]:
    actions: list[_Action] = []
    for step, op in zip(plan.steps, ops, strict=True):
        action = _Action(_computing(op), [op], step.bottoms, step.tops, step.spent)
        if step.is_chained and not op._stopped:
            last, layer = actions[-1], op._layer
            maker = last.ops[-1]._layer
            if type(layer) is ReLU and maker is not None and maker.top_is_scratch:
                action = action._replace(compute=layer.overwrite)
            elif type(layer) is Scale and layer.is_per_channel and type(maker) is BatchNorm:
                compute = _normalizing_and_scaling(maker, last.ops[0], op)
                action = actions.pop()._replace(
                    compute=compute, ops=[*last.ops, op], tops=step.tops
                )
        actions.append(action)
    return actions


def _computing(op: CaffeOp) -> Compute:
    """`op._compute`, less its tests for what is rare."""
    if op._layer is None or op._stopped or op._views or op._fixed_mode is not None:
        return op._compute
    forward, names = op._layer.forward, op._names
    return lambda bottoms: forward(bottoms, tensors_named(op, names) if names else (), op.training)


def _normalizing_and_scaling(layer: BatchNorm, op: CaffeOp, scale: CaffeOp) -> Compute:
    def compute(bottoms: Tensors) -> Tensors:
        statistics, affine = op._tensors(), scale._tensors()
        if affine[0].dtype != statistics[0].dtype:
            affine = [blob.to(statistics[0].dtype) for blob in affine]
        x = bottoms[0].detach() if op._stopped else bottoms[0]
        return [layer.normalize(x, statistics, op._is_training(), *affine)]

    return compute
