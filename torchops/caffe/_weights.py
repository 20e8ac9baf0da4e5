"""Giving a net's layers their blobs: shared by name, read from a caffemodel, or filled."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from torchops.caffe import _blobs, _names
from torchops.caffe._binary import Reader, StoredBlob
from torchops.caffe._errors import CaffeError, Shape
from torchops.caffe._op import CaffeOp

# A layer's key and the index of one of its blobs.
Use = tuple[str, int]
# By name, the blobs of each layer of that name, the last first.
Stored = dict[str, list[list[StoredBlob]]]


class Needs(NamedTuple):
    bottoms: list[Shape]
    blobs: list[Shape]


def shared_blobs(ops: Mapping[str, CaffeOp], needs: Mapping[str, Needs]) -> list[list[Use]]:
    """The uses of each blob that several layers name. The first use owns it."""
    groups: dict[str, list[Use]] = defaultdict(list)
    for key, op in ops.items():
        for index, param in enumerate(op._spec.params[: len(needs[key].blobs)]):
            if param.name:
                groups[param.name].append((key, index))
    for name, uses in groups.items():
        owner, owned = ops[uses[0][0]], needs[uses[0][0]].blobs[uses[0][1]]
        for key, index in uses[1:]:
            spec, shape = ops[key]._spec, needs[key].blobs[index]
            reshapes = spec.param(index).share_mode == "PERMISSIVE" and ops[key]._layer is not None
            if shape != owned and not (reshapes and math.prod(shape) == math.prod(owned)):
                cause = f"its blob {index} has shape {shape}, but param {name!r} of {owner._spec}"
                raise spec.error(f"{cause} has {owned}")
            if _is_statistic(ops[key], index) != _is_statistic(owner, uses[0][1]):
                raise spec.error(f"cannot share param {name!r}, statistics in only one of its uses")
        for multiplier in ("lr_mult", "decay_mult"):
            values = {getattr(ops[key]._spec.param(i), multiplier) for key, i in uses} - {None}
            if len(values) > 1:
                raise owner._spec.error(f"param {name!r} has {multiplier} {sorted(values)}")
    return [uses for uses in groups.values() if len(uses) > 1]


def _is_statistic(op: CaffeOp, index: int) -> bool:
    return op._layer is not None and op._layer.blob_names[index] in op._layer.statistics


def holder(op: CaffeOp, index: int) -> tuple[nn.Module, str]:
    """The module and the attribute that hold a blob."""
    if op._layer is not None:
        return op, op._layer.blob_names[index]
    blob = op.blobs[index]
    path = next(name for name, t in (*op.named_parameters(), *op.named_buffers()) if t is blob)
    parent, _, name = path.rpartition(".")
    return op.get_submodule(parent), name


def holders(layers: Mapping[str, nn.Module], uses: Sequence[Use]) -> list[tuple[nn.Module, str]]:
    ops = [(layers.get(key), index) for key, index in uses]
    return [holder(op, i) for op, i in ops if isinstance(op, CaffeOp) and i < len(op.blobs)]


def _share(ops: Mapping[str, CaffeOp], uses: Sequence[Use]) -> None:
    places = holders(ops, uses)
    blob = getattr(*places[0])
    if any(ops[key]._spec.param(index).lr_mult == 0 for key, index in uses):
        blob.requires_grad_(False)
    for (key, _), (module, name) in zip(uses, places, strict=True):
        if getattr(module, name).shape != blob.shape:
            ops[key]._views[name] = tuple(getattr(module, name).shape)
        setattr(module, name, blob)


def tie_entries(state: dict[str, Any], held: Mapping[str, object]) -> None:
    """Makes `state` give one tensor to the keys that share one in `held`, for torch to assign."""
    keys_by_blob: dict[Tensor, list[str]] = defaultdict(list)
    for key, blob in held.items():
        if isinstance(blob, Tensor) and isinstance(state.get(key), Tensor):
            keys_by_blob[blob].append(key)
    for blob, keys in keys_by_blob.items():
        if len(keys) > 1:
            value = state[keys[-1]]  # which is the one that stays when they are copied
            if isinstance(blob, nn.Parameter) and not isinstance(value, nn.Parameter):
                value = nn.Parameter(value, blob.requires_grad)
            state.update(dict.fromkeys(keys, value))


def to_save(op: CaffeOp) -> Sequence[Tensor]:
    """The blobs that the next call would use."""
    if not op._is_built():
        raise ValueError(f"{op._spec} must be built before it is saved")
    blobs = op.blobs
    if op._layer is None:
        return blobs
    for index, name in enumerate(op._layer.blob_names):
        # A hook sets such an attribute before each call, so it misses any later step or load.
        if name in vars(op):
            if not hasattr(op, f"{name}_mask"):
                raise ValueError(
                    f"a hook computes the {name} of {op._spec}, so it may be out of date; remove "
                    "the hook before saving, or use torch.nn.utils.parametrizations"
                )
            pruned = getattr(op, f"{name}_orig") * getattr(op, f"{name}_mask")
            blobs[index] = pruned.reshape(blobs[index].shape)
    return op._layer.saved_blobs(blobs)


def stored_in(reader: Reader) -> Stored:
    stored: Stored = defaultdict(list)
    for name, blobs in reversed(reader.layers()):
        if blobs:
            stored[name].append(blobs)
    return stored


def _match(
    ops: Mapping[str, CaffeOp], needs: Mapping[str, Needs], reader: Reader, stored: Stored
) -> dict[str, list[StoredBlob]]:
    """Layers of one name take that name's stored layers in order."""
    weighted = {op._spec.name for key, op in ops.items() if needs[key].blobs}
    matched = {}
    for key, op in ops.items():
        spec, wanted = op._spec, needs[key].blobs
        # A program that decoded the names with loss has saved them so.
        namesakes = stored.get(spec.name, stored.get(_names.legible(spec.name)))
        if not namesakes or (not wanted and spec.name in weighted):
            continue
        blobs = namesakes.pop()
        if op._layer is not None:
            blobs = [blobs[i] for i in op._layer.stored_order([blob.shape for blob in blobs])]
        elif len(blobs) == len(list(op.parameters())):
            wanted = wanted[: len(blobs)]  # a registered module's buffers may be its own affair
        is_strict = spec.common.strict_dim and (op._layer is None or op._layer.strict_dim)
        if reason := _blobs.misfit([blob.shape for blob in blobs], wanted, is_strict):
            where = f"{spec.place.source}, line {spec.place.line}"
            raise CaffeError(f"{reader.source}: for {spec} ({where}) the file {reason}")
        matched[key] = blobs
    unmatched = [ops[key]._spec.name for key in ops if needs[key].blobs and key not in matched]
    unused = [name for name in stored if stored[name]]
    _refuse_two_encodings(unmatched, unused, reader)
    if unmatched and not matched:
        cause = f"it has weights for none of the net's layers, {unmatched}"
        raise reader.error(f"{cause}; it has them for {unused}")
    return matched


def _refuse_two_encodings(in_text: Sequence[str], in_file: Sequence[str], reader: Reader) -> None:
    """Takes the names that found no partner. An editor may have converted the text's."""
    ours, theirs = (
        {_names.legible(name) == name: name for name in names if not name.isascii()}
        for names in (in_text, in_file)
    )
    for is_utf8, name in ours.items():
        if other := theirs.get(not is_utf8):
            raise reader.error(
                f"it has no layer {name!r}, but has {other!r}, and only one of the two is UTF-8; "
                "save the prototxt in the encoding that the model was trained with"
            )


def fill(
    ops: Mapping[str, CaffeOp],
    needs: Mapping[str, Needs],
    shared: Sequence[Sequence[Use]],
    reader: Reader | None,
    stored: Stored,
) -> list[str]:
    """Builds the layers. Returns the names of those whose weights the file lacks."""
    matched = {} if reader is None else _match(ops, needs, reader, stored)
    for key, op in ops.items():
        # A layer that the file covers skips its fillers, which cost more than reading does.
        unfilled = [lambda blob: None] * len(matched.get(key, ()))
        op._build(needs[key].bottoms, fillers=unfilled)
    covered = {(key, index) for key, blobs in matched.items() for index in range(len(blobs))}
    for uses in shared:
        _share(ops, uses)
        if not covered.isdisjoint(uses):
            covered.update(uses)
    if reader is None:
        return []
    for key, blobs in matched.items():
        for source, blob in zip(blobs, ops[key].blobs, strict=False):
            reader.read_into(source, target := blob.detach().contiguous())
            if not blob.is_contiguous():
                blob.detach().copy_(target)
    return [
        op._spec.name
        for key, op in ops.items()
        if key not in matched and not op._spec.common.blobs
        if any((key, index) not in covered for index in range(len(needs[key].blobs)))
    ]
