"""The arguments and results that the three linear functions have in common."""

import math
import sys

import torch
from torch import Tensor

from torchops._checks import check_count, check_device, check_tensor
from torchops._harness import modes
from torchops.logits._linear_chunks import Layer

_NAMES = ("input", "linear_weight", "linear_bias")


def checked_chunk_size(chunk_size: int | None) -> int | None:
    if chunk_size is None:
        return None
    return min(check_count("chunk_size", chunk_size, 1), sys.maxsize)


def checked_layer(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    names: tuple[str, str, str] = _NAMES,
    is_shard: bool = False,
) -> Layer:
    """With the dtype that `F.linear` would work in. A shard may have no classes."""
    input_name, weight_name, bias_name = names
    check_tensor(input_name, input)
    for name, tensor in [(weight_name, weight), *([] if bias is None else [(bias_name, bias)])]:
        check_tensor(name, tensor)
        check_device(name, tensor, input_name, input.device)
        if _product_dtype(tensor) != _product_dtype(input):
            raise TypeError(
                f"{name} must have {input_name}'s dtype, {input.dtype}, got {tensor.dtype}"
            )
    shape = weight.shape
    fits = input.dim() > 0 and len(shape) == 2 and shape[1] == input.shape[-1]
    if not fits or (shape[0] == 0 and not is_shard):
        raise ValueError(
            f"{input_name} must have shape (..., H) and {weight_name} (V, H) with V > 0, got "
            f"{tuple(input.shape)} and {tuple(shape)}"
        )
    if bias is not None and bias.shape != shape[:1]:
        raise ValueError(f"{bias_name} must have shape ({shape[0]},), got {tuple(bias.shape)}")
    return Layer(input, weight, bias, _product_dtype(input))


def in_rows(layer: Layer) -> Layer:
    """With its input as (N, H)."""
    *row_shape, features = layer.input.shape
    return layer._replace(input=layer.input.reshape(math.prod(row_shape), features))


def in_shape(values: Tensor, row_shape: torch.Size) -> Tensor:
    # FSDP loses its hook on a view that is changed in place.
    return values.view(row_shape).clone()


def _product_dtype(tensor: Tensor) -> torch.dtype:
    if modes.autocasts(tensor) and tensor.dtype != torch.float64:
        return torch.get_autocast_dtype(tensor.device.type)
    return tensor.dtype
