"""From a net's text to its inputs and the layers of one phase, with the wiring checked."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import NamedTuple

from torchops.caffe import _cutting, _fields, _registry
from torchops.caffe._errors import CaffeError, Shape, brief, oversize
from torchops.caffe._fields import Options, fields_of, ignored, read, repeated, suggestion, table
from torchops.caffe._layers.sources import Input
from torchops.caffe._spec import PHASE, LayerSpec, NetState
from torchops.caffe._text import Message

_NET_FIELDS = table(
    _fields.each("layer layers", repeated(_fields.Rule(fields_of))),
    ignored("debug_info mem_param global_grad_scale global_grad_scale_adaptive reduce_buckets"),
    ignored("default_forward_type default_backward_type default_conv_algos_override"),
    ignored("default_forward_math default_backward_math default_cudnn_math_override"),
    table(name="", force_backward=False, input=repeated(_fields.string())),
    table(input_shape=repeated(_fields.shape()), input_dim=repeated(_fields.count())),
    state=_fields.block(table(phase=PHASE, level=0, stage=repeated(_fields.string()))),
)
# Their second top is one label for each item.
_LABELLED = ("data", "imagedata", "windowdata")


class Description(NamedTuple):
    name: str
    input_shapes: dict[str, Shape]
    # Those that compute something, in order; and those of them that the outputs need.
    all_layers: list[LayerSpec]
    layers: list[LayerSpec]
    # By their first top.
    data_layers: dict[str, LayerSpec]


def describe(
    message: Message,
    source: str,
    phase: str,
    stages: Sequence[str],
    level: int | None,
    given: Mapping[str, Shape],
    outputs: Sequence[str] = (),
) -> Description:
    if any(field.name in ("net", "train_net", "base_lr") for field in message):
        raise CaffeError(f"{source}: this describes a solver; load the net's file that it names")
    net = read(message, _NET_FIELDS, "the net")
    fields = [field for field in message if field.name in ("layer", "layers")]
    every = [LayerSpec(fields_of(field), field.place) for field in fields]
    if not every and not net.input:
        raise CaffeError(f"{source}: the text has no layers")
    level = net.state.level if level is None else level
    state = NetState(phase.upper(), level, frozenset([*net.state.stage, *stages]))
    included = [spec for spec in every if spec.is_included(state)]
    if net.force_backward:  # in Caffe it overrides propagate_down
        included = [spec.edited(without="propagate_down") for spec in included]
    inputs, computing = _legacy_inputs(net, source), []
    data_layers: dict[str, LayerSpec] = {}
    for spec in included:
        if (declared := _declared_inputs(spec, given)) is None:
            computing.append(spec)
            continue
        for name, input_shape in zip(spec.tops, declared, strict=True):
            if name in inputs:
                raise spec.error(f"its top {name!r} is already an input")
            inputs[name] = input_shape
        if _registry.type_name(spec).lower().endswith("data") or spec.has("transform_param"):
            data_layers |= dict.fromkeys(spec.tops[:1], spec)

    layers, needed = _cutting.needed_for(outputs, computing, inputs)
    _refuse_unknown(layers)
    inputs |= _given_inputs(given, inputs, computing, every)
    inputs = {name: shape for name, shape in inputs.items() if not outputs or name in needed}
    _check_wiring(list(inputs), layers, every, state)
    data_layers = {top: spec for top, spec in data_layers.items() if top in inputs}
    return Description(net.name, _checked_inputs(inputs, source), computing, layers, data_layers)


def _refuse_unknown(layers: Sequence[LayerSpec]) -> None:
    if unknown := [s for s in layers if not (_registry.built_in(s) or _registry.factory_for(s))]:
        last = _cutting.last_blobs_without(set(unknown), layers)
        advice = f", or stop short of that with outputs={last}" if last else ""
        if sources := [top for spec in unknown if not spec.bottoms for top in spec.tops]:
            advice += f", or make inputs of {sources} with input_shapes"
        raise _registry.unknown_types(unknown, advice)


def _legacy_inputs(net: Options, source: str) -> dict[str, Shape | None]:
    if net.input_dim and net.input_shape:
        raise CaffeError(f"{source}: the net has both input_dim and input_shape")
    for name, each in (("input_dim", 4), ("input_shape", 1)):
        if (got := len(getattr(net, name))) not in (0, each * len(net.input)):
            cause = f"{len(net.input)} input(s) need {each} {name} each, got {got}"
            raise CaffeError(f"{source}: {cause}")
    if len(set(net.input)) < len(net.input):
        raise CaffeError(f"{source}: an input is declared twice in {net.input}")
    by_fours = [tuple(net.input_dim[i : i + 4]) for i in range(0, len(net.input_dim), 4)]
    return dict(zip_longest(net.input, net.input_shape or by_fours))


def _declared_inputs(spec: LayerSpec, given: Mapping[str, Shape]) -> Sequence[Shape | None] | None:
    """If the layer's tops are inputs, their shapes as far as they are known."""
    unknown: list[Shape | None] = [None] * len(spec.tops)
    kind = _registry.built_in_for(spec)
    if kind is not None and issubclass(kind, Input):
        return kind(spec, len(spec.bottoms), len(spec.tops)).top_shapes([]) or unknown
    if _registry.reads_data(spec):
        has_labels = spec.type.replace("_", "").lower() in _LABELLED and len(spec.tops) == 2
        if has_labels and spec.tops[0] in given:
            unknown[1] = given[spec.tops[0]][:1]
        return unknown
    return unknown if not spec.bottoms and any(top in given for top in spec.tops) else None


def _given_inputs(
    given: Mapping[str, Shape],
    inputs: Mapping[str, object],
    layers: Sequence[LayerSpec],
    every: Sequence[LayerSpec],
) -> dict[str, Shape]:
    """A shape may also stand in for a layer of another phase or stage, or serve only that one."""
    made = {top for spec in layers for top in set(spec.tops).difference(spec.bottoms)}
    used = {bottom for spec in layers for bottom in spec.bottoms}
    named = {name for spec in every for name in spec.bottoms + spec.tops}
    for name in given:
        if name not in inputs and (name in made or name not in named):
            hint = suggestion(str(name), inputs)
            cause = f"input_shapes names {name!r}, which is none of {list(inputs)}{hint}"
            raise ValueError(brief(cause))
    return {name: given[name] for name in given if name in inputs or name in used}


def _checked_inputs(inputs: Mapping[str, Shape | None], source: str) -> dict[str, Shape]:
    shapes = {name: shape for name, shape in inputs.items() if shape is not None}
    if undeclared := [name for name in inputs if name not in shapes]:
        raise CaffeError(f"{source}: the text has no shape for {undeclared}; pass input_shapes")
    for name, input_shape in shapes.items():
        if reason := oversize(input_shape):
            raise CaffeError(f"{source}: input {name!r} {reason}")
    return shapes


def _check_wiring(
    inputs: Sequence[str], layers: Sequence[LayerSpec], every: Sequence[LayerSpec], state: NetState
) -> None:
    makers: dict[str, LayerSpec | None] = dict.fromkeys(inputs)
    for index, spec in enumerate(layers):
        for name in spec.bottoms:
            if name not in makers:
                reason = _why_missing(name, layers[index:], every, state)
                reason = reason or suggestion(name, makers)
                raise spec.error(f"its bottom {name!r} is missing{reason}")
        bottoms = set(spec.bottoms)
        for name in spec.tops:
            maker = makers.get(name)
            if maker is spec:
                raise spec.error(f"names its top {name!r} twice")
            if name in makers and name not in bottoms:
                role = "an input" if maker is None else f"a top of {maker}, line {maker.place.line}"
                raise spec.error(f"its top {name!r} is already {role}")
            makers[name] = spec


def _why_missing(
    name: str, later: Sequence[LayerSpec], every: Sequence[LayerSpec], state: NetState
) -> str:
    """`later` starts with the layer that misses the blob."""
    downstream = set(later[0].tops)
    is_own = name in downstream
    for spec in later[1:]:
        depends = not downstream.isdisjoint(spec.bottoms)
        if name in spec.tops and (name not in spec.bottoms or (depends and not is_own)):
            fault = "form a cycle" if depends else "are out of order"
            return f": it comes later, from {spec}, line {spec.place.line}, so the layers {fault}"
        if depends:
            downstream.update(spec.tops)
    for spec in every:
        if name in spec.tops and not spec.is_included(state):
            where = f"phase {state.phase}, level {state.level} and stages {sorted(state.stages)}"
            return f": {spec}, line {spec.place.line}, makes it, but is left out in {where}"
    return ": no earlier layer makes it, and its own top would be a cycle" * is_own
