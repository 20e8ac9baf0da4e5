"""A drop-in for ``pydensecrf.utils``: unary energies ``(L, N)`` and features ``(D, N)``."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from torchops._checks import check_count
from torchops.compat._densecrf_lattice import as_tensor, checked_sigmas
from torchops.crf._labels import logits_from_labels

__all__ = [
    "compute_unary",
    "create_pairwise_bilateral",
    "create_pairwise_gaussian",
    "softmax_to_unary",
    "unary_from_labels",
    "unary_from_softmax",
]

_Array = NDArray[np.float32]


def unary_from_labels(
    labels: Any, n_labels: int, gt_prob: float, zero_unsure: bool = True
) -> _Array:
    """Energies that give each point's label the probability ``gt_prob``.

    With ``zero_unsure``, 0 marks an unknown point, and the classes are numbered from 1.
    """
    if not 0 < gt_prob < 1:
        raise ValueError(f"gt_prob must lie between 0 and 1, got {gt_prob}")
    check_count("n_labels", n_labels, 2)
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
    """``-log`` of the probabilities ``sm``, ``(L, *S)``.

    ``scale`` first blends them with the uniform distribution, and ``clip`` bounds them from below.
    """
    probabilities = np.asarray(sm)
    probabilities = probabilities.astype(np.result_type(probabilities, np.float32), copy=False)
    if scale is not None:
        if not 0 < scale <= 1:
            raise ValueError(f"scale must be above 0 and at most 1, got {scale}")
        probabilities = probabilities * scale + (1 - scale) / len(probabilities)
    if clip is not None:
        probabilities = probabilities.clip(clip, 1)
    energies = np.negative(np.log(probabilities), dtype=np.float32, order="C")
    return np.asarray(energies.reshape(len(energies), -1))


def compute_unary(labels: Any, M: int, GT_PROB: float = 0.5) -> _Array:
    """An older name for :func:`unary_from_labels`."""
    return unary_from_labels(labels, M, GT_PROB)


def softmax_to_unary(sm: Any, GT_PROB: float = 1) -> _Array:
    """An older name for :func:`unary_from_softmax`, which does not clip."""
    return unary_from_softmax(sm, GT_PROB, clip=None)


def create_pairwise_gaussian(sdims: Any, shape: Sequence[int]) -> _Array:
    """Each point's index along each axis of ``shape``, over that axis's sigma in ``sdims``."""
    sigmas = checked_sigmas("sdims", sdims, len(shape)).numpy()
    indices = np.indices(shape, dtype=np.float32).reshape(len(shape), -1)
    return np.asarray(indices / sigmas[:, None])


def create_pairwise_bilateral(sdims: Any, schan: Any, img: Any, chdim: int = -1) -> _Array:
    """Those indices, then the channels of ``img`` over ``schan``.

    ``chdim`` is the channel axis, and -1 means that there is none.
    """
    image = as_tensor("img", img)
    image = image.unsqueeze(0) if chdim == -1 else image.movedim(chdim, 0)
    if np.size(sdims) not in (1, image.dim() - 1):
        raise ValueError(
            f"sdims must have a value for each of img's {image.dim() - 1} spatial axes, got "
            f"{np.size(sdims)}; chdim=-1 means no channel axis, so pass chdim=2 for (H, W, C)"
        )
    colors = image.flatten(1) / checked_sigmas("schan", schan, len(image)).unsqueeze(1)
    return np.concatenate([create_pairwise_gaussian(sdims, image.shape[1:]), colors.numpy()])
