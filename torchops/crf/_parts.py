"""A large batch, a few items at a time, so that memory does not grow with it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchops._harness import modes
from torchops.bilateral import Kernel, Sigmas, float_guide
from torchops.crf._mean_field import refine

Terms = list[tuple[Kernel, float | Tensor]]

# An item of 512 x 512 has work for all of a CPU's threads that the lattice can use.
_POINTS_AT_ONCE = 2**18


def _differs_by_item(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() > 1 and len(value) > 1


def _of_items(value: Any, items: slice) -> Any:
    return value[items] if _differs_by_item(value) else value


def _tensors(values: Any) -> list[Tensor]:
    if isinstance(values, (list, tuple)):
        return [tensor for value in values for tensor in _tensors(value)]
    return [values] if isinstance(values, Tensor) else []


def refine_in_parts(
    logits: Tensor,
    image: Tensor,
    mask: Tensor | None,
    sigmas: list[Sigmas],
    weights: Sequence[float | Tensor],
    terms_of: Callable[[Tensor, Tensor | None, list[Sigmas], int], Terms],
    iterations: int,
) -> Tensor:
    """`refine`, with terms_of(image, mask, sigmas, batch size).

    Training is not split, as backward would keep every part's kernels all the same.
    """
    batch = logits.shape[0]
    splits = (
        modes.is_concrete(logits)
        and logits.is_cpu
        and not modes.needs_gradient(logits, image, *_tensors([sigmas, weights]))
    )
    step = max(_POINTS_AT_ONCE // max(logits.shape[2:].numel(), 1), 1) if splits else batch
    if not splits or step >= batch:
        return refine(logits, terms_of(image, mask, sigmas, batch), iterations, mask)

    for own in sigmas:
        own.units(float_guide(image[:0], logits), batch)  # A part would hide a wrong batch size.
    is_shared = not any(map(_differs_by_item, [image, mask, *_tensors(sigmas)]))
    shared = terms_of(image, mask, sigmas, batch) if is_shared else None
    layout = [0, *range(2, logits.dim()), 1] if logits.stride(1) == 1 else list(range(logits.dim()))
    output = torch.empty_permuted(logits.shape, layout, dtype=logits.dtype, device=logits.device)
    for first in range(0, batch, step):
        items = slice(first, first + step)
        own_mask = _of_items(mask, items)
        own_sigmas = [Sigmas(*(_of_items(value, items) for value in own)) for own in sigmas]
        terms = shared or terms_of(
            _of_items(image, items), own_mask, own_sigmas, len(logits[items])
        )
        output[items] = refine(logits[items], terms, iterations, own_mask)
        del terms  # before the next are built
    return output
