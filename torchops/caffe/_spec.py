"""The fields that every layer has, in today's spelling or in V1's."""

import os
from itertools import zip_longest
from typing import Any, NamedTuple

from torchops.caffe import _fields
from torchops.caffe._errors import CaffeError, brief
from torchops.caffe._fields import block, each, enum, ignored, read, real, repeated, string, table
from torchops.caffe._text import Field, Message, Place, Scalar, parse, unparse

PHASE = enum("TRAIN TEST")

# V1's LayerType, in the order of its numbers.
_V1_TYPES = """NONE ACCURACY BNLL CONCAT CONVOLUTION DATA DROPOUT EUCLIDEAN_LOSS FLATTEN HDF5_DATA
    HDF5_OUTPUT IM2COL IMAGE_DATA INFOGAIN_LOSS INNER_PRODUCT LRN MULTINOMIAL_LOGISTIC_LOSS POOLING
    RELU SIGMOID SOFTMAX SOFTMAX_LOSS SPLIT TANH WINDOW_DATA ELTWISE POWER
    SIGMOID_CROSS_ENTROPY_LOSS HINGE_LOSS MEMORY_DATA ARGMAX THRESHOLD DUMMY_DATA SLICE MVN ABSVAL
    SILENCE CONTRASTIVE_LOSS EXP DECONVOLUTION"""
_V1_NUMBERS = {str(number): name for number, name in enumerate(_V1_TYPES.split())}

_SHARE_MODE = enum("STRICT PERMISSIVE", "STRICT")
_PARAM = block(table(name="", share_mode=_SHARE_MODE, lr_mult=real(), decay_mult=real()))
_LEVELS = each("min_level max_level", _fields.integer())
_STATE_RULE = table(_LEVELS, each("stage not_stage", repeated(string())), phase=PHASE)
_BLOB = table(
    each("data double_data", repeated(real())),
    each("num channels height width", _fields.count()),
    ignored("diff double_diff"),
    shape=_fields.shape(),
)


class Param(NamedTuple):
    """How one blob is shared and trained. None is a multiplier that the text leaves out."""

    name: str = ""
    share_mode: str = "STRICT"
    lr_mult: float | None = None
    decay_mult: float | None = None


def _read_param(field: Field) -> Param:
    if isinstance(field.value, Scalar):  # V1 has only the name here
        return Param(string().convert(field))
    options = _PARAM.convert(field)
    return Param(options.name, options.share_mode, options.lr_mult, options.decay_mult)


def _read_type(field: Field) -> Scalar:
    if not isinstance(field.value, Scalar):
        raise field.place.error("type must be a string, got a block")
    text, quoted = field.value
    return Scalar(text if quoted else _V1_NUMBERS.get(text, text), quoted)


COMMON = table(
    each("bottom top", repeated(string())),
    each("include exclude", repeated(block(_STATE_RULE))),
    each("loss_weight blobs_lr weight_decay", repeated(real())),
    # NVCaffe's and Intel's choices of precision, which change no definition.
    ignored("forward_type backward_type forward_math backward_math debug"),
    table(name="", type=_fields.Rule(_read_type), phase=PHASE, blobs=repeated(block(_BLOB))),
    table(param=repeated(_fields.Rule(_read_param)), blob_share_mode=repeated(_SHARE_MODE)),
    propagate_down=repeated(_fields.flag()),
    strict_dim=True,  # DeepLab's: false takes stored blobs of any shape but equal size
)


class NetState(NamedTuple):
    phase: str
    level: int
    stages: frozenset[str]

    def meets(self, rule: Any) -> bool:
        return (
            rule.phase in (None, self.phase)
            and (rule.min_level is None or self.level >= rule.min_level)
            and (rule.max_level is None or self.level <= rule.max_level)
            and self.stages.issuperset(rule.stage)
            and self.stages.isdisjoint(rule.not_stage)
        )


class LayerSpec:
    """One layer's text, with the common fields read and the blocks of its type left for later."""

    def __init__(self, message: Message, place: Place) -> None:
        self.message, self.place = message, place
        self.blocks = [field for field in message if field.name not in COMMON]
        common = read([field for field in message if field.name in COMMON], COMMON, "a layer")
        if common.type is None:
            if any(field.name == "layer" for field in message):
                raise place.error("this is Caffe's V0 format; run upgrade_net_proto_text on it")
            raise place.error(f"layer {common.name!r} has no type")
        self.common = common
        self.name: str = common.name
        self.type: str = common.type.text
        self.type_is_enum: bool = not common.type.quoted
        self._title = brief(f"{self.type} layer" + f" {self.name!r}" * bool(self.name))
        self.bottoms: list[str] = common.bottom
        self.tops: list[str] = common.top
        lists = common.param, common.blob_share_mode, common.blobs_lr, common.weight_decay
        self.params = [_upgrade(param or Param(), *rest) for param, *rest in zip_longest(*lists)]
        if common.include and common.exclude:
            raise self.error("has both include and exclude rules")

    def error(self, cause: str) -> CaffeError:
        return CaffeError(f"{self.place.source}, line {self.place.line}: {self}: {cause}")

    def __str__(self) -> str:
        return self._title

    def param(self, index: int) -> Param:
        return self.params[index] if index < len(self.params) else Param()

    def is_included(self, state: NetState) -> bool:
        if self.common.include:
            return any(map(state.meets, self.common.include))
        return not any(map(state.meets, self.common.exclude))

    def file(self, field: str, path: str) -> str:
        """A file that it names: as written, or beside the prototxt."""
        for candidate in (path, os.path.join(os.path.dirname(self.place.source), path)):
            if os.path.isfile(candidate):
                return candidate
        raise self.error(f"its {field}, {path!r}, is not a file, here or beside the prototxt")

    def text(self) -> str:
        return f"layer {{ {unparse(self.message)} }}"

    def has(self, name: str) -> bool:
        return any(field.name == name for field in self.message)

    def edited(self, without: str = "", adding: Message | None = None) -> "LayerSpec":
        kept = [field for field in self.message if field.name != without]
        return LayerSpec(kept + (adding or []), self.place)

    def as_mapping(self) -> dict[str, Any]:
        fixed = {"name": self.name, "bottom": list(self.bottoms), "top": list(self.tops)}
        return _fields.as_mapping(self.message) | fixed


def _upgrade(param: Param, *legacy: Any) -> Param:
    """V1 has lists of the other three fields."""
    pairs: Any = zip(param[1:], legacy, strict=True)
    return Param(param.name, *[new if old is None else old for new, old in pairs])


def read_layer(text: str, source: str = "<text>") -> LayerSpec:
    """A single layer, with or without `layer { }` around it."""
    if not isinstance(text, str):
        raise TypeError(f"prototxt must be a layer's text, got {type(text).__name__}")
    message = parse(text, source)
    if not any(field.name in ("layer", "layers") for field in message):
        return LayerSpec(message, Place(source, 1, 1))
    if len(message) > 1:
        raise message[1].place.error("expected a single layer; CaffeNet takes a whole net")
    return LayerSpec(_fields.fields_of(message[0]), message[0].place)
