"""When backward may write over a tensor."""

import torch
from torch import Tensor

from torchops._harness import modes, private


def may_overwrite_in_backward(tensor: Tensor, *others: Tensor | None) -> bool:
    """In forward: whether `tensor` is an intermediate result that autograd's version check guards.

    `others` are read meanwhile.
    """
    if not modes.is_concrete(tensor) or _has_saved_tensor_hooks():
        return False
    base, memory = private.base_of(tensor), tensor.untyped_storage()
    if tensor.is_leaf or (base is not None and base.is_leaf):
        return False
    if not memory.resizable():  # borrowed, as from NumPy or DLPack
        return False
    for other in others:
        if other is not None and other.untyped_storage().data_ptr() == memory.data_ptr():
            return False
    # A further holder may be an alias that autograd does not track, as from `unsafe_chunk`.
    return private.holders(memory) <= (1 if base is None else 2) and not _may_overlap_itself(tensor)


def is_last_backward(upstream: Tensor) -> bool:
    """Inside backward: whether it is the graph's last, and is neither traced nor batched."""
    if modes.is_compiled() or type(upstream) is not Tensor or private.keeps_graph():
        return False
    try:
        upstream.data_ptr()
    except RuntimeError:  # A batched one has no memory of its own.
        return False
    return True


def _has_saved_tensor_hooks() -> bool:
    """They turn the version check off. Checkpointing uses them."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("in use"):
            return False
    except RuntimeError:
        return True


def _may_overlap_itself(tensor: Tensor) -> bool:
    if tensor.is_contiguous():
        return False
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * max(size - 1, 0)
    return False
