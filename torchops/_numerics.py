"""The precision that every feature computes in, and its guarded divisions."""

import torch
from torch import Tensor


def compute_dtype(*tensors: Tensor | None) -> torch.dtype:
    """Nothing is accumulated below float32."""
    for tensor in tensors:
        if tensor is not None and tensor.dtype == torch.float64:
            return torch.float64
    return torch.float32


def widest_dtype(tensor: Tensor) -> torch.dtype:
    """On its device."""
    return torch.float32 if tensor.is_mps else torch.float64


def as_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor.to(dtype)`, less the microseconds that it takes to do nothing."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def divide_or_zero(value: Tensor, divisor: Tensor) -> Tensor:
    is_zero = divisor == 0
    return torch.where(is_zero, 0, value / torch.where(is_zero, 1, divisor))


def reciprocal_or_zero(normalizer: Tensor) -> Tensor:
    reached = normalizer >= torch.finfo(normalizer.dtype).tiny
    return torch.where(reached, 1 / torch.where(reached, normalizer, 1), 0)
