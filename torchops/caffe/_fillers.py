"""Caffe's fillers, which give blobs their first values."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchops.caffe._fields import (
    Options,
    Rule,
    enum,
    fields_of,
    integer,
    read,
    real,
    string,
    suggestion,
)
from torchops.caffe._text import Field

Filler = Callable[[Tensor], object]

_FIELDS = {
    "type": string("constant"),
    "value": real(0.0),
    "min": real(0.0),
    "max": real(1.0),
    "mean": real(0.0),
    "std": real(1.0),
    "sparse": integer(-1, least=-1),
    "variance_norm": enum("FAN_IN FAN_OUT AVERAGE", "FAN_IN"),
}


def _uniform(blob: Tensor, options: Options) -> None:
    blob.uniform_().mul_(options.max - options.min).add_(options.min)


def _gaussian(blob: Tensor, options: Options) -> None:
    blob.normal_(options.mean, options.std)
    if options.sparse >= 0:
        blob.mul_(torch.rand_like(blob) < options.sparse / _size(blob, 0))


def _positive_unitball(blob: Tensor, options: Options) -> None:
    rows = blob.uniform_().view(_size(blob, 0), -1)
    rows.div_(rows.sum(1, keepdim=True))


def _xavier(blob: Tensor, options: Options) -> None:
    bound = math.sqrt(3 / _fan(blob, options))
    blob.uniform_(-bound, bound)


def _msra(blob: Tensor, options: Options) -> None:
    blob.normal_(0, math.sqrt(2 / _fan(blob, options)))


def _bilinear(blob: Tensor, options: Options) -> None:
    width = blob.shape[-1]
    distances = torch.arange(width, dtype=blob.dtype, device=blob.device) - (width - 1) / 2
    tent = 1 - distances.abs() / math.ceil(width / 2)
    blob.copy_(tent[:, None] * tent)


def _size(blob: Tensor, axis: int) -> int:
    return blob.shape[axis] if axis < blob.dim() else 1


def _fan(blob: Tensor, options: Options) -> float:
    fan_in, fan_out = blob.numel() / _size(blob, 0), blob.numel() / _size(blob, 1)
    fans = {"FAN_IN": fan_in, "FAN_OUT": fan_out, "AVERAGE": (fan_in + fan_out) / 2}
    return fans[options.variance_norm]


_FILLERS: dict[str, Callable[[Tensor, Options], object]] = {
    "constant": lambda blob, options: blob.fill_(options.value),
    "uniform": _uniform,
    "gaussian": _gaussian,
    "positive_unitball": _positive_unitball,
    "xavier": _xavier,
    "msra": _msra,
    "bilinear": _bilinear,
}


def _read_filler(field: Field) -> Filler:
    options = read(fields_of(field), _FIELDS, field.name)
    kind = options.type
    if kind not in _FILLERS:
        raise field.place.error(f"unknown filler type {kind!r}{suggestion(kind, _FILLERS)}")
    if options.sparse >= 0 and kind != "gaussian":
        raise field.place.error(f"only the gaussian filler can be sparse, not {kind}")
    if kind == "gaussian" and not options.std >= 0:
        raise field.place.error(f"std must not be negative, got {options.std}")
    if kind == "uniform" and not options.min <= options.max:
        raise field.place.error(f"min must not exceed max, got {options.min} and {options.max}")

    def fill(blob: Tensor) -> None:
        if kind == "bilinear" and (blob.dim() != 4 or blob.shape[2] != blob.shape[3]):
            shape = tuple(blob.shape)
            raise field.place.error(f"the bilinear filler needs square 2-D kernels, got {shape}")
        if blob.numel():
            _FILLERS[kind](blob, options)

    return fill


def constant(value: float) -> Filler:
    return lambda blob: blob.fill_(value)


def filler(default: float = 0.0) -> Rule:
    """A filler's block. Left out, it gives the constant `default`."""
    return Rule(_read_filler, constant(default))
