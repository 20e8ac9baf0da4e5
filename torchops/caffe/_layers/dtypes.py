"""Keeping sums and indices exact where a net runs in float16 or bfloat16."""

import torch
from torch import Tensor


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def widened(tensor: Tensor) -> Tensor:
    """For sums and squares, which overflow or stall in the half types."""
    return tensor.to(wide(tensor.dtype))


def as_floats(indices: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    """Indices below `size` in `dtype`, or in float32 where a half type would round them."""
    exact = dtype == wide(dtype) or size <= 2 / torch.finfo(dtype).eps
    return indices.to(dtype if exact else torch.float32)
