"""The error that bad files raise, and the limits beyond which they are refused."""

import math
import re
from collections.abc import Sequence

Shape = tuple[int, ...]

MAX_NESTING = 32
MAX_TEXT_BYTES = 16 << 20
# Of a word or a string in the text, and of a layer's name in a caffemodel.
MAX_TOKEN_BYTES = 64 << 10
# Twice what protobuf, and so Caffe, can write.
MAX_BINARY_BYTES = 4 << 30
MAX_BINARY_FIELDS = 1 << 21
MAX_WEIGHTS = 1 << 30
# In a call a top may be larger than Caffe allows, if it is at most this many times its bottoms.
MAX_GROWTH = 1 << 16
# Caffe's own two.
MAX_AXES = 32
MAX_BLOB_VALUES = (1 << 31) - 1

_MAX_WORD_SHOWN = 300
_MAX_MESSAGE = 1500


class CaffeError(ValueError):
    """A prototxt or caffemodel is malformed, or does not fit the tensors that it is given.

    The message names the file, the line or layer, and the cause.

    Examples:
        >>> try:
        ...     torchops.caffe.CaffeOp('type: "ReLU" relu_param { slope: 0.1 }')
        ... except torchops.caffe.CaffeError as error:
        ...     print(error)
        <text>, line 1, column 27: unknown field 'slope' in relu_param; did you mean
        'negative_slope'?
    """

    def __init__(self, *args: object) -> None:
        super().__init__(*(brief(arg) if isinstance(arg, str) else arg for arg in args))


def brief(message: str) -> str:
    """Short and printable, whatever it quotes of a file. The ends hold the place and the cause."""
    long_word = rf"(?<!\S)\S{{{_MAX_WORD_SHOWN},}}"
    message = message.encode(errors="backslashreplace").decode()
    message = re.sub(long_word, lambda word: _abridged(word[0], _MAX_WORD_SHOWN), message)
    return _abridged(message, _MAX_MESSAGE)


def _abridged(text: str, most: int) -> str:
    kept = (most - len("[...]")) // 2
    return text if len(text) <= most else f"{text[:kept]}[...]{text[-kept:]}"


def oversize(shape: Sequence[int]) -> str | None:
    """Why a blob of this shape is refused, if it is."""
    if len(shape) > MAX_AXES:
        return f"has {len(shape)} axes, over the limit of {MAX_AXES}"
    if math.prod(max(size, 1) for size in shape) > MAX_BLOB_VALUES:
        return f"has shape {tuple(shape)}, over the limit of {MAX_BLOB_VALUES} values"
    return None
