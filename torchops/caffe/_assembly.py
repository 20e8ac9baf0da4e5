"""From a net's description to its modules, wiring and shapes. It allocates no blob."""

import re
from typing import NamedTuple

from torchops.caffe import _blobs, _crop, _registry
from torchops.caffe._description import Description
from torchops.caffe._errors import Shape, oversize
from torchops.caffe._graph import Wire
from torchops.caffe._layers.batch_norm import BN
from torchops.caffe._layers.meanfield import MultiStageMeanfield
from torchops.caffe._layers.shaping import Silence
from torchops.caffe._names import UniqueNames, legible
from torchops.caffe._op import CaffeOp
from torchops.caffe._spec import LayerSpec
from torchops.caffe._text import parse
from torchops.caffe._weights import Needs, Stored


class Assembly(NamedTuple):
    ops: dict[str, CaffeOp]
    wiring: list[Wire]
    needs: dict[str, Needs]
    blob_shapes: dict[str, Shape]


def assemble(description: Description, crop: str | None, stored: Stored) -> Assembly:
    specs = description.layers
    ops = [_op(_told_apart(spec, stored)) for spec in specs]
    # Keys and crops are those of the whole net, also where only a part is built.
    running = [s for s in description.all_layers if _registry.built_in_for(s) is not Silence]
    stems = (re.sub(r"[^\w/-]", "_", legible(s.name or s.type)) or "layer" for s in running)
    keys = dict(zip(running, map(UniqueNames().unique, stems), strict=True))
    if any(_registry.built_in_for(spec) is MultiStageMeanfield for spec in running):
        crop = crop or "derived"
    for index, spec in _crop.resolve(specs, [op._layer for op in ops], crop).items():
        ops[index] = _op(spec)

    left_out = {spec.name for spec in set(running).difference(specs)}
    for spec in specs:
        if spec.name in left_out and len(stored.get(spec.name, ())) > 1:
            raise spec.error("outputs leaves out a layer of its name, so its weights are unclear")

    built = Assembly({}, [], {}, dict(description.input_shapes))
    blob_names = {name for spec in specs for name in spec.tops} | set(description.input_shapes)
    top_names, weights = UniqueNames(blob_names), 0
    for spec, op in zip(specs, ops, strict=True):
        # Caffe gives a loss that names no top an anonymous one.
        tops = spec.tops or [top_names.unique(spec.name or "loss")] * op.num_out
        bottoms = [built.blob_shapes[name] for name in spec.bottoms]
        shapes = (op.build(*bottoms) if op._layer is None else op).infer_shapes(*bottoms)
        weights = _blobs.check_limits(spec, shapes.blobs, weights)
        for name, shape in zip(tops, shapes.tops, strict=True):
            if reason := oversize(shape):
                raise spec.error(f"its top {name!r} {reason}")
            built.blob_shapes[name] = shape
        if key := keys.get(spec, ""):
            built.ops[key], built.needs[key] = op, Needs(bottoms, shapes.blobs)
        built.wiring.append((key, spec.bottoms, tops, _loss_weights(op)))
    return built


def _told_apart(spec: LayerSpec, stored: Stored) -> LayerSpec:
    """A BN without fields gets one of the fork whose number of blobs it has."""
    field = {2: "bn_mode: LEARN", 4: "frozen: false"}.get(len(stored.get(spec.name, [[]])[-1]))
    if field and _registry.built_in_for(spec) is BN and not spec.as_mapping().get("bn_param"):
        return spec.edited("bn_param", parse(f"bn_param {{ {field} }}", spec.place.source))
    return spec


def _op(spec: LayerSpec) -> CaffeOp:
    kind = _registry.built_in_for(spec)
    num_out = len(spec.tops) or int(kind is not None and kind.is_loss)
    return CaffeOp(spec, len(spec.bottoms), None, num_out)  # type: ignore[arg-type]


def _loss_weights(op: CaffeOp) -> list[float]:
    weights: list[float] = op._spec.common.loss_weight
    if len(weights) not in (0, op.num_out):
        raise op._spec.error(f"has {len(weights)} loss_weight for {op.num_out} top(s)")
    is_loss = op._spec.type.lower().endswith("loss") if op._layer is None else op._layer.is_loss
    return weights or [1.0] * is_loss
