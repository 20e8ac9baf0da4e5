"""Caffe's fillers, which give blobs their first values."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchops.caffe._fields import Options, Rule, enum, fields_of, integer, read, suggestion, table
from torchops.caffe._text import Field

Filler = Callable[[Tensor], object]

_TYPES = ("constant", "uniform", "gaussian", "positive_unitball", "xavier", "msra", "bilinear")
_FIELDS = table(
    table(type="constant", value=0.0, min=0.0, max=1.0, mean=0.0, std=1.0),
    sparse=integer(-1, least=-1),
    variance_norm=enum("FAN_IN FAN_OUT AVERAGE", "FAN_IN"),
)


def _fill(blob: Tensor, options: Options) -> None:
    outputs, inputs = (*blob.shape, 1, 1)[:2]
    fans = {"FAN_IN": blob.numel() / outputs, "FAN_OUT": blob.numel() / inputs}
    fan = fans.get(options.variance_norm, sum(fans.values()) / 2)
    match options.type:
        case "constant":
            blob.fill_(options.value)
        case "uniform":
            blob.uniform_().mul_(options.max - options.min).add_(options.min)
        case "gaussian":
            blob.normal_(options.mean, options.std)
            if options.sparse >= 0:
                blob.mul_(torch.rand_like(blob) < options.sparse / outputs)
        case "positive_unitball":
            rows = blob.uniform_().view(outputs, -1)
            rows.div_(rows.sum(1, keepdim=True))
        case "xavier":
            blob.uniform_(-math.sqrt(3 / fan), math.sqrt(3 / fan))
        case "msra":
            blob.normal_(0, math.sqrt(2 / fan))
        case "bilinear":
            width = blob.shape[-1]
            distances = torch.arange(width, dtype=blob.dtype, device=blob.device) - (width - 1) / 2
            tent = 1 - distances.abs() / math.ceil(width / 2)
            blob.copy_(tent[:, None] * tent)


def _read_filler(field: Field) -> Filler:
    options = read(fields_of(field), _FIELDS, field.name)
    kind = options.type
    if kind not in _TYPES:
        raise field.place.error(f"unknown filler type {kind!r}{suggestion(kind, _TYPES)}")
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
            _fill(blob, options)

    return fill


def constant(value: float) -> Filler:
    return lambda blob: blob.fill_(value)


def filler(default: float | None = 0.0) -> Rule:
    """A filler's block. Left out, it gives the constant `default`."""
    return Rule(_read_filler, None if default is None else constant(default))
