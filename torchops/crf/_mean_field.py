"""`mean_field`: a dense CRF with any pairwise terms."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchops._channel_first import check_channel_first, check_same_points
from torchops._harness import modes
from torchops._harness.subclasses import call_on_subclasses, has_subclass
from torchops._numerics import compute_dtype
from torchops.bilateral import Kernel
from torchops.crf._compatibility import Compatibility, checked_compatibility
from torchops.crf._inference import infer
from torchops.crf._iterations import checked_iterations
from torchops.crf._logits import check_logits, class_logits
from torchops.crf._term import symmetric_term
from torchops.lattice import (
    BuiltLattice,
    Lattice,
    build_lattice,
    built_within,
    check_limits,
)
from torchops.logits import log_softmax


def _own_log_softmax(logits: Tensor, dtype: torch.dtype) -> Tensor:
    """Padding may have no softmax. Its NaN must not reach the gradient, even times zero."""
    if modes.is_differentiated(logits):
        logits = torch.where(logits.detach().amax(1, keepdim=True).isfinite(), logits, math.nan)
    return log_softmax(logits, 1, dtype)


def refine(
    logits: Tensor,
    terms: Sequence[tuple[Kernel, float | Tensor]],
    iterations: int,
    mask: Tensor | None,
) -> Tensor:
    """`mean_field` on checked arguments, whose kernels have no point outside the mask."""
    scores = class_logits(logits, mask)
    output = infer(scores, [symmetric_term(*term, scores) for term in terms], iterations)
    is_binary = logits.shape[1] == 1
    if is_binary:
        output = output[:, 1:] - output[:, :1]
    if mask is not None:
        own = logits if is_binary else _own_log_softmax(logits, scores.dtype)
        output = torch.where(mask.unsqueeze(1), output, own)
    if not is_binary and logits.stride(1) == 1:
        return output.movedim(1, -1).contiguous().movedim(-1, 1).to(logits.dtype)
    return output.contiguous().to(logits.dtype)


def _checked_lattice(name: str, source: Any, logits: Tensor, mask: Tensor | None) -> BuiltLattice:
    if isinstance(source, Lattice):
        return built_within(source, name, logits, mask)  # A masked point would relay the blur.
    check_channel_first(name, source, "D")
    check_same_points("logits", logits, name, source)
    pos_name = f"{name}'s pos"
    check_limits(pos_name, source.shape)  # before the copy
    return build_lattice(source.to(compute_dtype(source, logits)), mask, pos_name=pos_name)


def mean_field(
    logits: Tensor,
    terms: Sequence[tuple[Tensor | Lattice, Compatibility]],
    *,
    iterations: int = 10,
    mask: Tensor | None = None,
) -> Tensor:
    """Mean-field inference in a dense CRF whose Gaussian kernels you choose.

    From ``Q = softmax(logits)`` it repeats ``Q = softmax(logits + sum(compatibility @ K(Q)))``,
    where each ``K`` includes the point itself and is normalised symmetrically.

    Args:
        logits: ``(B, C, *S)``. One channel is a binary logit. ``-inf`` forbids a class at a point.
        terms: Pairs of positions, ``(B or 1, D, *S)`` or a `Lattice`, and a compatibility: a
            number (Potts), ``(C,)`` or ``(C, C)``. Positive values attract.
        iterations: How many updates to make.
        mask: bool ``(B, *S)``. A False point sends and receives no message. A
            `Lattice` that holds such points is built again without them.

    Returns:
        Log-probabilities, or a binary logit, with the shape, dtype and layout of ``logits``.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: Shapes or devices do not match, a position is not finite, or an unmasked point's
            logits have no softmax.

    Examples:
        >>> xyz = torch.tensor([[[0.0, 0.1, 0.2, 9.0]]])
        >>> logits = torch.tensor([[[2.0, -0.5, 2.0, -0.5]]])
        >>> torchops.mean_field(logits, [(xyz, 3.0)]) > 0
        tensor([[[ True,  True,  True, False]]])
    """
    if has_subclass(logits, terms, mask):
        return call_on_subclasses(mean_field, locals())
    check_logits(logits, mask)
    iterations = checked_iterations("iterations", iterations)
    if not isinstance(terms, (list, tuple)) or not all(
        isinstance(term, (list, tuple)) and len(term) == 2 for term in terms
    ):
        raise TypeError("terms must be a list of (pos or Lattice, compatibility) pairs")
    checked = []
    for index, (source, compatibility) in enumerate(terms):
        values = checked_compatibility(
            f"terms[{index}]'s compatibility", compatibility, logits.shape[1]
        )
        checked.append((_checked_lattice(f"terms[{index}]", source, logits, mask), values))
    return refine(logits, checked, iterations, mask)
