"""The part of a net that some blobs need, and the part that needs no unknown layer."""

from collections.abc import Collection, Sequence

from torchops.caffe._errors import brief
from torchops.caffe._fields import suggestion
from torchops.caffe._spec import LayerSpec


def needed_for(
    outputs: Sequence[str], layers: Sequence[LayerSpec], inputs: Collection[str]
) -> tuple[list[LayerSpec], set[str]]:
    """The layers, and the blobs that must be there before the first. No outputs need all."""
    # A loss that names no top gets one of its own name.
    tops = {spec: spec.tops or [spec.name] for spec in layers}
    names = {name for names in tops.values() for name in names}.union(inputs)
    for name in outputs:
        if name not in names:
            cause = f"outputs names {name!r}, which is not a blob of the net"
            raise ValueError(brief(cause + suggestion(name, names)))
    # A shared `param` has the filler of its first layer, and the first multipliers that any gives.
    uses = [(param, spec) for spec in reversed(layers) for param in spec.params if param.name]
    fields = ("name", "lr_mult", "decay_mult")
    lenders = {(p.name, f): spec for p, spec in uses for f in fields if getattr(p, f) is not None}
    wanted = set() if outputs else set(layers)
    while True:
        kept, needed = [], set(outputs)
        for spec in reversed(layers):
            if spec in wanted or not needed.isdisjoint(tops[spec]):
                kept.append(spec)
                needed.difference_update(spec.tops)
                needed.update(spec.bottoms)
                wanted.update(lenders.get((p.name, f), spec) for p in spec.params for f in fields)
        if wanted.issubset(kept):
            return kept[::-1], needed


def last_blobs_without(unknown: Collection[LayerSpec], layers: Sequence[LayerSpec]) -> list[str]:
    """The blobs that depend on none of `unknown`, and that no other such blob is made from."""
    lost: set[str] = set()
    for spec in layers:
        if spec in unknown or not lost.isdisjoint(spec.bottoms):
            lost.update(spec.tops)
    last: list[str] = []
    passed: set[str] = set()
    for spec in reversed(layers):
        fresh = [top for top in spec.tops if top not in lost and top not in passed]
        if fresh or not passed.isdisjoint(spec.tops):
            passed.update(spec.tops, spec.bottoms)
            last += reversed(fresh)
    return last[::-1]
