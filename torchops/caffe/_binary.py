"""Protobuf's wire format: the names and blobs in a caffemodel, and nothing else.

Forks reuse field numbers, so no schema fits all files. A first pass notes where the values lie,
and they are read only once it is known that they fit a layer, straight into its tensor.
"""

import math
import os
from collections.abc import Iterator, Sequence
from typing import BinaryIO, NamedTuple

import torch
from torch import Tensor

from torchops._checks import check_path
from torchops.caffe import _errors, _names
from torchops.caffe._errors import MAX_AXES, MAX_BINARY_BYTES, MAX_BINARY_FIELDS, CaffeError, Shape

_VARINT, _FIXED64, _BYTES, _FIXED32 = 0, 1, 2, 5
_LAYER, _V1_LAYER, _V0_LAYER = 100, 2, 1
_NAME_AND_BLOBS = {_LAYER: (1, 7), _V1_LAYER: (4, 6), _V0_LAYER: (1, 50)}
_DATA, _SHAPE, _DOUBLE_DATA = 5, 7, 8
_VALUE_TYPES = {_DATA: (torch.float32, _FIXED32), _DOUBLE_DATA: (torch.float64, _FIXED64)}
# NVCaffe keeps the values as bytes of a stated type, and so do OpenCV's float16 models.
_RAW_TYPE, _RAW_DATA = 10, 12
_RAW_DTYPES = {0: torch.float64, 1: torch.float32, 2: torch.float16}
_CHUNK_BYTES = 1 << 20  # stays in the cache between the read and the copy
_OTHER_FORMATS = {
    b"\x89HDF": "an HDF5 file; save the weights with Caffe's Net.save",
    b"version https://git-lfs": "a Git LFS pointer; fetch the file with `git lfs pull`",
    b"PK\x03\x04": "a zip archive",
    b"\x1f\x8b": "a gzip archive",
    b"<!DOCTYPE": "a web page",
}


class _Run(NamedTuple):
    """Values that lie evenly spaced: packed, or each behind a one-byte tag."""

    start: int
    length: int
    stride: int
    dtype: torch.dtype


class StoredBlob(NamedTuple):
    shape: Shape
    runs: list[_Run]


class Reader:
    def __init__(self, file: BinaryIO, source: str) -> None:
        self.file, self.source, self.layer = file, source, ""
        self.fields_left = MAX_BINARY_FIELDS
        self.size = file.seek(0, os.SEEK_END)
        if self.size > MAX_BINARY_BYTES:
            raise self.error(f"the file is larger than the limit of {MAX_BINARY_BYTES >> 30} GiB")
        file.seek(0)
        opening = file.read(32)
        for signature, description in _OTHER_FORMATS.items():
            if opening.startswith(signature):
                raise self.error(f"expected Caffe's binary format, got {description}")

    def error(self, cause: str) -> CaffeError:
        layer = f", layer {self.layer!r}" if self.layer else ""
        return CaffeError(f"{self.source}{layer}: {cause}")

    def layers(self) -> list[tuple[str, list[StoredBlob]]]:
        """Each layer's name and blobs, in the file's order."""
        layers = []
        for number, kind, start, end in self._fields(0, self.size, descend=(_LAYER, _V1_LAYER)):
            if number in (_LAYER, _V1_LAYER) and kind == _BYTES:
                blobs = self._layer(number, start, end)
                layers.append((self.layer, blobs))
                self.layer = ""
        if not layers:
            raise self.error("the file holds no layers, so it is not a caffemodel")
        return layers

    def _layer(self, version: int, start: int, end: int) -> list[StoredBlob]:
        name_number, blobs_number = _NAME_AND_BLOBS[version]
        blobs = []
        for number, kind, first, last in self._fields(start, end):
            if kind != _BYTES:
                continue
            if number == name_number:
                if last - first > _errors.MAX_TOKEN_BYTES:
                    limit = f"the limit of {_errors.MAX_TOKEN_BYTES >> 10} KiB"
                    raise self.error(f"the name at byte {first} is longer than {limit}")
                self.layer = _names.decode(self._read(last - first))
            elif number == blobs_number:
                blobs.append(self.blob(first, last))
            elif version == _V1_LAYER and number == _V0_LAYER:
                blobs += self._layer(_V0_LAYER, first, last)
        if end > self.size:
            raise self._cut_short(end)
        return blobs

    def blob(self, start: int, end: int) -> StoredBlob:
        legacy: dict[int, int] = {}
        dims: list[int] = []
        runs: dict[int, list[_Run]] = {_DATA: [], _DOUBLE_DATA: []}
        raw_type, raw_span = 0, None
        for number, kind, first, last in self._fields(start, end):
            if kind == _VARINT and number <= 4:
                legacy[number] = self._varint()
            elif kind == _BYTES and number == _SHAPE:
                self._read_dims(first, last, dims)
            elif kind == _VARINT and number == _RAW_TYPE:
                raw_type = self._varint()
            elif kind == _BYTES and number == _RAW_DATA:
                raw_span = first, last
            elif number in runs:
                runs[number].append(self._run(number, kind, first, last))
        shape = tuple(legacy.get(number, 0) for number in (1, 2, 3, 4)) if legacy else tuple(dims)
        if reason := _errors.oversize(shape):
            raise self.error(f"a blob {reason}")
        chosen = runs[_DOUBLE_DATA] or runs[_DATA]
        if raw_span and not chosen:
            if raw_type not in _RAW_DTYPES:
                raise self.error(f"a blob's raw_data_type is {raw_type}, which is no float type")
            chosen = [self._packed(*raw_span, _RAW_DTYPES[raw_type])]
        held = sum(run.length for run in chosen)
        if held != math.prod(shape):
            raise self.error(f"a blob of shape {shape} holds {held} values")
        return StoredBlob(shape, chosen)

    def _read_dims(self, start: int, end: int, dims: list[int]) -> None:
        for number, kind, _, last in self._fields(start, end):
            while number == 1 and kind in (_VARINT, _BYTES) and self.file.tell() < last:
                dims.append(self._varint())
                if len(dims) > MAX_AXES:
                    raise self.error(f"a blob has more axes than the limit of {MAX_AXES}")

    def _run(self, number: int, kind: int, start: int, end: int) -> _Run:
        dtype, unpacked = _VALUE_TYPES[number]
        if kind == unpacked:
            return _Run(start, (end - start + 1) // (dtype.itemsize + 1), dtype.itemsize + 1, dtype)
        return self._packed(start, end, dtype, kind)

    def _packed(self, start: int, end: int, dtype: torch.dtype, kind: int = _BYTES) -> _Run:
        if kind != _BYTES or (end - start) % dtype.itemsize:
            raise self.error(f"the values at byte {start} are not whole floats")
        return _Run(start, (end - start) // dtype.itemsize, dtype.itemsize, dtype)

    def _fields(
        self, position: int, end: int, descend: Sequence[int] = ()
    ) -> Iterator[tuple[int, int, int, int]]:
        """Each field's number, wire type, and its value's span, with the file at that value.

        Fields in `descend` come even if the file ends inside them, so that errors can name them.
        """
        while position < end:
            self.fields_left -= 1
            if self.fields_left < 0:
                raise self.error(f"the file has more fields than the limit of {MAX_BINARY_FIELDS}")
            self.file.seek(position)
            tag = self._varint()
            number, kind = tag >> 3, tag & 7
            if number == 0 or kind not in (_VARINT, _FIXED64, _BYTES, _FIXED32):
                raise self.error(f"not Caffe's binary format, or corrupt at byte {position}")
            start = self.file.tell()
            if kind == _VARINT:
                self._varint()
                position = self.file.tell()
            elif kind == _BYTES:
                length = self._varint()
                start = self.file.tell()
                position = start + length
            else:
                width = 4 if kind == _FIXED32 else 8
                position = self._end_of_repeats(tag, width + 1, start + width, end)
            if position > self.size and not (kind == _BYTES and number in descend):
                raise self._cut_short(position)
            if position > end and number not in descend:
                raise self.error(f"corrupt: the field at byte {start} overruns its block")
            self.file.seek(start)
            yield number, kind, start, position

    def _end_of_repeats(self, tag: int, stride: int, position: int, end: int) -> int:
        """Passes the further values of an unpacked field in bulk, as there may be 100 million."""
        batch = 8
        while tag < 0x80 and (wanted := min(batch, (min(end, self.size) - position) // stride)) > 0:
            self.file.seek(position)
            tags = self._read(wanted * stride)[::stride]
            if tags.count(tag) < wanted:
                return position + (wanted - len(tags.lstrip(bytes([tag])))) * stride
            position += wanted * stride
            batch = min(batch * 4, _CHUNK_BYTES // stride)
        return position

    def _cut_short(self, needed: int) -> CaffeError:
        cause = f"the file has {self.size} bytes, of {needed} or more"
        return self.error(f"truncated or corrupt: {cause}")

    def _read(self, length: int) -> bytes:
        content = self.file.read(length)
        if len(content) < length:
            raise self._cut_short(self.file.tell() + length - len(content))
        return content

    def _varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            byte = self._read(1)[0]
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise self.error(f"not Caffe's binary format, or corrupt at byte {self.file.tell()}")

    def read_into(self, blob: StoredBlob, tensor: Tensor) -> None:
        """`tensor` is contiguous, and has room for exactly the blob's values."""
        flat, done = tensor.view(-1), 0
        for start, length, stride, dtype in blob.runs:
            batch = max(min(length, _CHUNK_BYTES // stride), 1)
            buffer = bytearray(batch * stride)
            for first in range(0, length, batch):
                taken = min(batch, length - first)
                needed = (taken - 1) * stride + dtype.itemsize
                self.file.seek(start + first * stride)
                if self.file.readinto(memoryview(buffer)[:needed]) < needed:  # type: ignore[attr-defined]
                    raise self.error("the file was truncated while it was being read")
                flat[done : done + taken] = _values(buffer, stride, dtype)[:taken]
                done += taken


def _values(buffer: bytearray, stride: int, dtype: torch.dtype) -> Tensor:
    if stride > dtype.itemsize:
        rows = torch.frombuffer(buffer, dtype=torch.uint8).view(-1, stride)[:, : dtype.itemsize]
        return rows.flatten().view(dtype)
    return torch.frombuffer(buffer, dtype=dtype)


def load_blob(path: str | os.PathLike[str]) -> Tensor:
    """Reads a ``.binaryproto`` file, such as the mean image that comes with a model.

    Returns:
        A float32 tensor of the stored shape, which for a mean image is ``(1, C, H, W)``.

    Raises:
        CaffeError: the file is truncated, or is not a blob.
        OSError: it cannot be opened.
        TypeError: ``path`` is not a path.

    Examples:
        >>> import pathlib, struct, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "mean.binaryproto")
        ...     _ = path.write_bytes(bytes([58, 2, 8, 2, 42, 8]) + struct.pack("<2f", 104, 117))
        ...     torchops.caffe.load_blob(path)
        tensor([104., 117.])
    """
    source = check_path("path", path)
    with open(source, "rb") as file:
        reader = Reader(file, source)
        blob = reader.blob(0, reader.size)
        tensor = torch.empty(blob.shape, dtype=torch.float32)
        reader.read_into(blob, tensor)
    return tensor
