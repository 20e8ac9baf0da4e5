"""From a net's description to its modules, wiring and shapes. It allocates no blob."""

from typing import NamedTuple

from torchops.caffe import _blobs, _crop, _registry
from torchops.caffe._description import Description
from torchops.caffe._errors import Shape, oversize
from torchops.caffe._graph import Wire
from torchops.caffe._layers.shaping import Silence
from torchops.caffe._names import UniqueNames, key_stem
from torchops.caffe._op import CaffeOp
from torchops.caffe._spec import LayerSpec
from torchops.caffe._weights import Needs


class Assembly(NamedTuple):
    ops: dict[str, CaffeOp]
    wiring: list[Wire]
    needs: dict[str, Needs]
    blob_shapes: dict[str, Shape]


def assemble(description: Description, crop: str | None) -> Assembly:
    specs = description.layers
    ops = [_op(spec) for spec in specs]
    for index, spec in _crop.resolve(specs, [op._layer for op in ops], crop).items():
        ops[index] = _op(spec)

    built = Assembly({}, [], {}, dict(description.input_shapes))
    blob_names = {name for spec in specs for name in spec.tops} | set(description.input_shapes)
    keys, top_names = UniqueNames(), UniqueNames(blob_names)
    weights = 0
    for op in ops:
        spec = op._spec
        # Caffe gives a loss that names no top an anonymous one.
        tops = spec.tops or [top_names.unique(spec.name or "loss")] * op.num_out
        bottom_shapes = [built.blob_shapes[name] for name in spec.bottoms]
        if op._layer is None:
            shapes = op.build(*bottom_shapes).infer_shapes(*bottom_shapes)
        else:
            shapes = _blobs.shapes_of(op._layer, bottom_shapes)
        weights = _blobs.check_limits(spec, shapes.blobs, weights)
        for name, shape in zip(tops, shapes.tops, strict=True):
            if reason := oversize(shape):
                raise spec.error(f"its top {name!r} {reason}")
            built.blob_shapes[name] = shape
        key = ""
        if not isinstance(op._layer, Silence):
            key = keys.unique(key_stem(spec.name or spec.type))
            built.ops[key], built.needs[key] = op, Needs(bottom_shapes, shapes.blobs)
        built.wiring.append((key, spec.bottoms, tops, _loss_weights(op)))
    return built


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
