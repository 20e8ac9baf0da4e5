"""Checks of channel-first tensors, (B, C, *S), and of their masks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchops._checks import FLOAT_DTYPES, INTEGER_DTYPES, check_device, check_tensor

IMAGE_DTYPES = (*FLOAT_DTYPES, *INTEGER_DTYPES)


def check_channel_first(
    name: str, value: Tensor, channels: str, dtypes: Sequence[torch.dtype] = FLOAT_DTYPES
) -> None:
    check_tensor(name, value, dtypes)
    if value.dim() < 3:
        raise ValueError(
            f"{name} must have shape (B, {channels}, *S) with at least one spatial axis, "
            f"got {tuple(value.shape)}"
        )


def check_same_points(name: str, value: Tensor, other_name: str, other: Tensor) -> None:
    """`other` must lie on the same points as `value`, with the same batch size or 1."""
    check_device(name, value, other_name, other.device)
    if value.shape[2:] != other.shape[2:]:
        raise ValueError(
            f"{name} must have {other_name}'s spatial shape, {tuple(other.shape[2:])}, got "
            f"{tuple(value.shape[2:])}; both are channel-first, (B, C, *S)"
        )
    if other.shape[0] != 1 and other.shape[0] != value.shape[0]:
        raise ValueError(
            f"{name} must have {other_name}'s batch size, {other.shape[0]}, got {value.shape[0]}"
        )


def check_mask(name: str, mask: Tensor | None, points_name: str, points: Tensor) -> None:
    if mask is None:
        return
    check_tensor(name, mask, [torch.bool])
    check_device(name, mask, points_name, points.device)
    if mask.dim() != points.dim() - 1 or mask.shape[1:] != points.shape[2:]:
        raise ValueError(
            f"{name} must have shape (B, *S) with {points_name}'s spatial shape, "
            f"{tuple(points.shape[2:])}, got {tuple(mask.shape)}"
        )


def check_batch(name: str, tensor: Tensor | None, batch: int) -> None:
    """Leaves whatever is not a tensor with a batch axis to the other checks."""
    if not isinstance(tensor, Tensor) or tensor.dim() < 2:
        return
    if tensor.shape[0] != 1 and tensor.shape[0] != batch:
        raise ValueError(
            f"{name} must have batch size {batch} or 1 on its first axis, "
            f"got shape {tuple(tensor.shape)}"
        )
