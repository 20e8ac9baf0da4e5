"""Carrying out a plan: calling each Module in turn, and letting go of the blobs that are spent.

Where nothing else can see a blob, two idioms of Caffe's run as they are written in torch:
BatchNorm and its Scale as one `batch_norm`, and ReLU in place.
"""

from typing import Any

from torch import nn

from torchops._harness import modes, private
from torchops.caffe._graph import Plan
from torchops.caffe._layers.activation import ReLU
from torchops.caffe._op import CaffeOp


def run(plan: Plan, layers: nn.ModuleDict, values: list[Any]) -> None:
    """`values` has a place for each slot, and the given blobs in theirs."""
    # The layers whose calls nothing can tell from their `forward`.
    unseen: dict[str, CaffeOp] = {}
    if modes.is_plain() and private.calls_only_forward(layers.values()):
        unseen = {key: op for key, op in layers.items() if type(op) is CaffeOp and not op._stopped}
    is_done = is_scratch = False
    for key, bottom_slots, top_slots, spent, reader_key in plan.steps:
        bottoms = [values[slot] for slot in bottom_slots]
        op, reader = unseen.get(key), unseen.get(reader_key)
        if op is None or op._layer is None:
            result = layers[key](*bottoms)
            tops: Any = result if isinstance(result, (tuple, list)) else [result]
        elif is_done:
            tops, is_done = bottoms, False
        elif is_scratch and type(op._layer) is ReLU:
            tops = [op._layer.apply(bottoms[0], in_place=True)]
        else:
            more = reader._tensors() if reader and op._layer.absorbs(reader._layer) else []
            tops = op._unchecked(bottoms, more)
            is_done, tops = bool(more and tops), tops or op._checked(bottoms)
        is_scratch = bool(op and reader and op._layer and op._layer.top_is_scratch)
        for slot, top in zip(top_slots, tops, strict=True):
            values[slot] = top
        for slot in spent:
            values[slot] = None
