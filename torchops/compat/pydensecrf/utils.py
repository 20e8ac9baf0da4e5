"""A drop-in for ``pydensecrf.utils``: unary energies ``(L, N)`` and features ``(D, N)``."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from torchops._checks import check_count, check_integer
from torchops.compat._densecrf_lattice import as_tensor, real_array
from torchops.compat._forks import safe_after_fork
from torchops.compat._numbers import checked_sigmas, padded_sigmas, real_number
from torchops.crf import logits_from_labels

__all__ = [
    "compute_unary",
    "create_pairwise_bilateral",
    "create_pairwise_gaussian",
    "softmax_to_unary",
    "unary_from_labels",
    "unary_from_softmax",
]

_Array = NDArray[np.float32]


@safe_after_fork
def unary_from_labels(
    labels: Any, n_labels: int, gt_prob: float, zero_unsure: bool = True
) -> _Array:
    """Energies ``(n_labels, N)`` that give each of N labels the probability ``gt_prob``.

    With ``zero_unsure``, 0 marks an unknown point, and the classes are numbered from 1.

    Raises:
        TypeError: the labels are not integers.
        ValueError: ``gt_prob`` is not between 0 and 1, or ``n_labels`` is below 2.
        IndexError: a label is out of range.

    Examples:
        >>> unary_from_labels([0, 1], 2, gt_prob=0.9).round(2)
        array([[0.69, 0.11],
               [0.69, 2.3 ]], dtype=float32)
    """
    if not 0 < real_number("gt_prob", gt_prob) < 1:
        raise ValueError(f"gt_prob must lie between 0 and 1, got {gt_prob}")
    n_labels = check_count("n_labels", n_labels, 2)
    numbers = np.ravel(labels)
    if numbers.dtype.kind not in "biu":
        raise TypeError(f"labels must be an array of integers, got dtype {numbers.dtype}")
    first = 1 if zero_unsure else 0
    strays = numbers[(numbers < 0) | (numbers >= n_labels + first)]
    if strays.size:
        raise IndexError(f"labels must lie from 0 to {n_labels + first - 1}, but holds {strays[0]}")
    classes = torch.from_numpy(numbers.astype(np.int64) - first).unsqueeze(0)
    logits = logits_from_labels(classes, n_labels, confidence=float(gt_prob), ignore_index=-1)
    return logits[0].neg_().numpy()


def unary_from_softmax(sm: Any, scale: float | None = None, clip: float | None = 1e-5) -> _Array:
    """``-log`` of the probabilities ``sm``, ``(L, *S)``, as ``(L, N)``.

    ``scale`` first blends them with the uniform distribution, and ``clip`` bounds them from below.

    Raises:
        TypeError: ``sm`` does not hold real numbers.
        ValueError: ``sm`` has no labels, ``scale`` is not above 0 and at most 1, or ``clip`` is not
            below 1.

    Examples:
        >>> unary_from_softmax([[0.9], [0.1]]).round(2)
        array([[0.11],
               [2.3 ]], dtype=float32)
    """
    probabilities = real_array("sm", sm)
    if probabilities.ndim == 0 or len(probabilities) == 0:
        raise ValueError(f"sm must have shape (L, *S) with L > 0, got {probabilities.shape}")
    probabilities = probabilities.astype(np.result_type(probabilities, np.float32), copy=False)
    if scale is not None:
        if not 0 < real_number("scale", scale) <= 1:
            raise ValueError(f"scale must be above 0 and at most 1, got {scale}")
        probabilities = probabilities * scale + (1 - scale) / len(probabilities)
    if clip is not None:
        if not real_number("clip", clip) < 1:
            raise ValueError(f"clip must be below 1, got {clip}")
        probabilities = probabilities.clip(clip, 1)
    energies = np.negative(np.log(probabilities), dtype=np.float32, order="C")
    return np.asarray(energies.reshape(len(energies), -1))


def compute_unary(labels: Any, M: int, GT_PROB: float = 0.5) -> _Array:
    """An older name for `unary_from_labels`, with its shapes and errors.

    Examples:
        >>> compute_unary([[1, 2], [0, 3]], 3).shape
        (3, 4)
    """
    return unary_from_labels(labels, M, GT_PROB)


def softmax_to_unary(sm: Any, GT_PROB: float = 1) -> _Array:
    """An older name for `unary_from_softmax`, with its shapes and errors. It does not clip.

    Examples:
        >>> softmax_to_unary([[0.9], [0.1]]).shape
        (2, 1)
    """
    return unary_from_softmax(sm, GT_PROB, clip=None)


def create_pairwise_gaussian(sdims: Any, shape: Sequence[int]) -> _Array:
    """``(len(shape), N)``: each point's index along each axis, over its sigma in ``sdims``.

    Raises:
        ValueError: ``shape`` has no axis, a sigma is not positive, or there is neither one nor one
            for each axis.

    Examples:
        >>> create_pairwise_gaussian((1, 2), (2, 2))
        array([[0. , 0. , 1. , 1. ],
               [0. , 0.5, 0. , 0.5]], dtype=float32)
    """
    if np.ndim(shape) != 1 or len(shape) == 0:
        raise ValueError(f"shape must be a sequence of one or more sizes, got {shape}")
    sigmas = checked_sigmas("sdims", sdims, len(shape))
    sizes = [check_count("shape", size, 0) for size in np.asarray(shape, dtype=object)]
    indices = np.indices(sizes, dtype=np.float32).reshape(len(shape), -1)
    return np.asarray(indices / sigmas[:, None])


@safe_after_fork
def create_pairwise_bilateral(sdims: Any, schan: Any, img: Any, chdim: int = -1) -> _Array:
    """``(axes + channels, N)``: indices over ``sdims``, then ``img``'s channels over ``schan``.

    ``chdim`` is the channel axis, and -1 means that there is none. One number scales every axis or
    channel. A sequence that is too short leaves the rest unscaled, as in pydensecrf, and warns.

    Raises:
        ValueError: a sigma is not positive, there are too many, or ``chdim`` is not an axis.

    Examples:
        >>> create_pairwise_bilateral(80, 13, torch.zeros(4, 6, 3).numpy(), chdim=2).shape
        (5, 24)
    """
    image = as_tensor("img", img)
    axes = image.dim()
    if check_integer("chdim", chdim) != -1 and not (axes > 1 and -axes <= chdim < axes):
        raise ValueError(
            f"chdim must be -1 for no channel axis, or one of img's two or more axes, got {chdim} "
            f"for shape {tuple(image.shape)}"
        )
    image = image.unsqueeze(0) if chdim == -1 else image.movedim(chdim, 0)
    channels, *shape = image.shape
    hint = " chdim=-1 means no channel axis, so pass chdim=2 for (H, W, C)."
    of_axes = padded_sigmas("sdims", sdims, len(shape), "axes", hint if chdim == -1 else "")
    of_channels = padded_sigmas("schan", schan, channels, "channels")
    colors = image.flatten(1) / torch.from_numpy(of_channels[:, None])
    return np.concatenate([create_pairwise_gaussian(of_axes, shape), colors.numpy()])
