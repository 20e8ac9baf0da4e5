"""What the CRF's functions do alike with their logits."""

import torch
from torch import Tensor

from torchops._channel_first import check_batch, check_channel_first, check_mask
from torchops._harness import modes
from torchops._numerics import compute_dtype


def check_logits(logits: Tensor, mask: Tensor | None) -> None:
    check_channel_first("logits", logits, "C")
    if logits.shape[1] == 0:
        raise ValueError(f"logits must have at least one class, got shape {tuple(logits.shape)}")
    modes.fix_in_trace(logits, axes=[1])  # One class is a binary logit.
    check_mask("mask", mask, "logits", logits)
    check_batch("mask", mask, logits.shape[0])


def class_logits(logits: Tensor, mask: Tensor | None) -> Tensor:
    """At least float32, with a channel for each of two or more classes, and 0 where masked."""
    logits = logits.to(compute_dtype(logits))
    if mask is not None:
        logits = torch.where(mask.unsqueeze(1), logits, 0)
    if logits.shape[1] > 1:
        return logits
    # Rather than (0, x), which has no softmax for x = +inf.
    positive = logits > 0
    return torch.cat([torch.where(positive, -logits, 0), torch.where(positive, 0, logits)], dim=1)
