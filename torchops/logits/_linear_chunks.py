"""An output layer that is run a chunk of rows at a time.

One buffer holds a chunk's logits. A kernel reads it and then writes the logits' gradient over it,
which two more products carry to the input and the weight.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchops._numerics import compute_dtype
from torchops.logits._linear_products import (
    empty_logits,
    features_gradient,
    weight_gradient,
    write_logits,
)

# Below these, reading the weight again for each chunk and the calls themselves begin to cost.
_LEAST_CHUNK_ROWS = 128
_LEAST_CHUNK_BYTES = 4 << 20
# For the logits' largest gradient in float16: high enough for probabilities down to 1e-10 to count,
# with room left for a z-loss or an entropy.
_FLOAT16_PEAK = 256

Rows = slice | Tensor


class Layer(NamedTuple):
    input: Tensor  # (N, H)
    linear_weight: Tensor  # (V, H)
    linear_bias: Tensor | None  # (V,)
    dtype: torch.dtype  # of the products


class Wanted(NamedTuple):
    """Which gradients. Only cross-entropy has the last two."""

    for_input: bool = False
    for_linear_weight: bool = False
    for_linear_bias: bool = False
    for_target: bool = False
    for_weight: bool = False


class Gradients(NamedTuple):
    """In float32 or float64; those not wanted are empty."""

    of_input: Tensor
    of_linear_weight: Tensor
    of_linear_bias: Tensor
    of_target: Tensor
    of_weight: Tensor


def allocate_gradients(
    layer: Layer, wanted: Wanted, others: Sequence[Tensor | None] = (None, None)
) -> Gradients:
    pairs = zip((*layer[:3], *others), wanted, strict=True)
    shapes = [tensor.shape if want and tensor is not None else (0,) for tensor, want in pairs]
    dtype = compute_dtype(layer.input)
    return Gradients(*[layer.input.new_empty(shape, dtype=dtype) for shape in shapes])


def all_logits(layer: Layer, counted: Tensor | None) -> Tensor:
    """What the chunks add up to, in operators that have every derivative."""
    input, linear_weight, linear_bias, dtype = layer
    input = input if counted is None else input.where(counted.unsqueeze(1), 0)
    linear_bias = None if linear_bias is None else linear_bias.to(dtype)
    return F.linear(input.to(dtype), linear_weight.to(dtype), linear_bias)


def default_chunk_size(features: int, dtype: torch.dtype, classes: int | None) -> int:
    """Rows whose logits take half the memory of the weight's float32 gradient."""
    rows = max(2 * features // dtype.itemsize, _LEAST_CHUNK_ROWS)
    return max(rows, _LEAST_CHUNK_BYTES // (classes * dtype.itemsize)) if classes else rows


class Chunks:
    """Each chunk's rows. What a row holds that is not `counted`, NaN too, is left out."""

    def __init__(self, layer: Layer, size: int | None, counted: Tensor | None) -> None:
        classes, features = layer.linear_weight.shape
        self._rows = len(layer.input)
        size = size or default_chunk_size(features, layer.dtype, classes)
        self.size = min(size, max(self._rows, 1))
        skips = counted is not None and _can_count_without_waiting(counted)
        self._counted_rows = counted.nonzero().squeeze(1) if counted is not None and skips else None
        self._mask = None if skips else counted

    def __iter__(self) -> Iterator[Rows]:
        indices = self._counted_rows
        for start in range(0, self._rows if indices is None else len(indices), self.size):
            rows = slice(start, start + self.size)
            yield rows if indices is None else indices[rows]

    def features(self, input: Tensor, rows: Rows) -> Tensor:
        return input[rows] if self._mask is None else input[rows].where(self._mask[rows, None], 0)


class ChunkedLayer:
    """For each chunk: take `logits`, write their gradient over them, and call `pull_back`."""

    def __init__(
        self,
        layer: Layer,
        chunks: Chunks,
        wanted: Wanted,
        others: Sequence[Tensor | None] = (None, None),
    ) -> None:
        self._input, self._chunks, self._wanted = layer.input, chunks, wanted
        self._weight = layer.linear_weight.to(layer.dtype)
        self._bias = None if layer.linear_bias is None else layer.linear_bias.to(layer.dtype)
        self._buffer = empty_logits(chunks.size, self._weight)
        self._unit: Tensor | None = None
        self.gradients = allocate_gradients(layer, wanted, others)
        of_weight = self.gradients.of_linear_weight
        self._is_written = _zeroes_first(of_weight)  # Otherwise the first chunk writes it.
        for gradient in self.gradients:
            if gradient is not of_weight or self._is_written:
                gradient.zero_()

    @property
    def has_narrow_range(self) -> bool:
        return self._weight.dtype == torch.float16 and any(self._wanted)

    def fit_range(self, upstream: Tensor, steepest: Tensor) -> Tensor:
        """Scales `upstream` into float16's range, given a bound on the logits' gradient."""
        # The product with the weight is in float16 too.
        unit = steepest / _FLOAT16_PEAK * largest(self._weight).clamp(min=1)
        self._unit = unit.where(unit > 0, 1)
        return upstream / self._unit

    def logits(self, rows: Rows) -> Tensor:
        self._features = self._chunks.features(self._input, rows).to(self._weight.dtype)
        logits = self._buffer[: len(self._features)]
        write_logits(logits, self._features, self._weight, self._bias)
        return logits

    def pull_back(self, rows: Rows) -> None:
        features, gradients = self._features, self.gradients
        of_logits = self._buffer[: len(features)]
        if self._wanted.for_input:
            gradients.of_input[rows] = features_gradient(of_logits, self._weight)
        if self._wanted.for_linear_weight:
            weight_gradient(gradients.of_linear_weight, of_logits, features, self._is_written)
            self._is_written = True
        if self._wanted.for_linear_bias:
            ones = features.new_ones(len(features), 1)
            weight_gradient(gradients.of_linear_bias.unsqueeze(1), of_logits, ones, adds=True)

    def finish(self) -> Gradients:
        if not self._is_written:
            self.gradients.of_linear_weight.zero_()
        if self._unit is not None:
            for gradient in self.gradients:
                gradient.mul_(self._unit)
        return self.gradients


def largest(values: Tensor) -> Tensor:
    """The largest magnitude; 1 if there is none, or it is not finite."""
    if values.numel() == 0:
        return values.new_ones(())
    lowest, highest = values.aminmax()
    return torch.maximum(-lowest, highest).nan_to_num(1, 1)


def _zeroes_first(gradient: Tensor) -> bool:
    """On the CPU, `zero_` takes the page faults of fresh memory sooner than a product does."""
    return gradient.is_cpu


def _can_count_without_waiting(counted: Tensor) -> bool:
    return counted.is_cpu
