"""The error that bad files raise, and the limits beyond which they are refused."""

import math
from collections.abc import Sequence

Shape = tuple[int, ...]

MAX_NESTING = 32
MAX_TEXT_BYTES = 16 << 20
# Twice what protobuf, and so Caffe, can write.
MAX_BINARY_BYTES = 4 << 30
MAX_BINARY_FIELDS = 1 << 21
MAX_WEIGHTS = 1 << 30
# Caffe's own two.
MAX_AXES = 32
MAX_BLOB_VALUES = (1 << 31) - 1


class CaffeError(ValueError):
    """A prototxt or caffemodel is malformed, or does not fit the tensors that it is given.

    The message names the file, the line or layer, and the cause.

    Example:
        >>> try:
        ...     torchops.caffe.CaffeOp('type: "ReLU" relu_param { slope: 0.1 }')
        ... except torchops.caffe.CaffeError as error:
        ...     print(error)
        <text>, line 1, column 27: unknown field 'slope' in relu_param; did you mean
        'negative_slope'?
    """

    __module__ = "torchops.caffe"


def oversize(shape: Sequence[int]) -> str | None:
    """Why a blob of this shape is refused, if it is."""
    if len(shape) > MAX_AXES:
        return f"has {len(shape)} axes, over the limit of {MAX_AXES}"
    if math.prod(max(size, 1) for size in shape) > MAX_BLOB_VALUES:
        return f"has shape {tuple(shape)}, over the limit of {MAX_BLOB_VALUES} values"
    return None
