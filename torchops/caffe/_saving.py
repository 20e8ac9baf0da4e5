"""Writing a caffemodel."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from torchops.caffe._names import encode
from torchops.caffe._replacing import replacing

Pieces = list[bytes | bytearray]


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])


def _field(number: int, *pieces: bytes | bytearray) -> Pieces:
    """A length-delimited field. Its pieces stay apart, so that no blob is copied again."""
    return [_varint(number << 3 | 2) + _varint(sum(map(len, pieces))), *pieces]


def _blob(blob: Tensor) -> Pieces:
    values = bytearray(4 * blob.numel())
    if values:
        torch.frombuffer(values, dtype=torch.float32).copy_(blob.detach().flatten())
    return _field(5, values) + _field(7, *_field(1, b"".join(map(_varint, blob.shape))))


def save(path: str, layers: Iterable[tuple[str, str, Sequence[Tensor]]]) -> None:
    """Takes each layer's name, type and blobs. A failure leaves an older file as it was."""
    with replacing(path) as file:
        for name, type_name, blobs in layers:
            pieces = _field(1, encode(name)) + _field(2, encode(type_name))
            for blob in blobs:
                pieces += _field(7, *_blob(blob))
            file.writelines(_field(100, *pieces))
