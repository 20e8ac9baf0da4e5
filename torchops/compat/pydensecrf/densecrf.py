"""A drop-in for ``pydensecrf.densecrf``."""

from enum import IntEnum
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchops._checks import check_factor
from torchops.compat._densecrf_lattice import (
    as_tensor,
    build,
    real_array,
)
from torchops.compat._forks import safe_after_fork
from torchops.compat._numbers import (
    first_sigmas,
    refuse_bools,
    truncated_count,
    warn_of_mistake,
)
from torchops.crf import Term, checked_iterations, infer
from torchops.lattice import check_limits, filter_on

__all__ = [
    "CONST_KERNEL",
    "DIAG_KERNEL",
    "FULL_KERNEL",
    "NORMALIZE_AFTER",
    "NORMALIZE_BEFORE",
    "NORMALIZE_SYMMETRIC",
    "NO_NORMALIZATION",
    "ConstUnary",
    "DenseCRF",
    "DenseCRF2D",
    "KernelType",
    "LogisticUnary",
    "NormalizationType",
    "Unary",
]

_Array = NDArray[np.float32]
_MAX_VALUES = 2**60  # torch counts their bytes in 64 bits


class KernelType(IntEnum):
    """Only mattered to densecrf's own training, so it changes nothing.

    Examples:
        >>> KernelType.DIAG_KERNEL is DIAG_KERNEL
        True
    """

    CONST_KERNEL = 0
    DIAG_KERNEL = 1
    FULL_KERNEL = 2


class NormalizationType(IntEnum):
    """Where messages are divided by the filtered ones: before the filter, after, or half each.

    Examples:
        >>> DenseCRF2D(4, 3, 2).addPairwiseGaussian(3, 1, normalization=NORMALIZE_AFTER)
    """

    NO_NORMALIZATION = 0
    NORMALIZE_BEFORE = 1
    NORMALIZE_AFTER = 2
    NORMALIZE_SYMMETRIC = 3


CONST_KERNEL, DIAG_KERNEL, FULL_KERNEL = KernelType
NO_NORMALIZATION, NORMALIZE_BEFORE, NORMALIZE_AFTER, NORMALIZE_SYMMETRIC = NormalizationType


class Unary:
    """The base class of the energies that `DenseCRF.setUnary` takes.

    Examples:
        >>> isinstance(ConstUnary([[0.0], [1.0]]), Unary)
        True
    """

    _energy: Tensor


class ConstUnary(Unary):
    """The energies ``u``, ``(nlabels, nvar)``.

    Raises:
        TypeError: ``u`` does not hold real numbers.

    Examples:
        >>> DenseCRF(1, 2).setUnary(ConstUnary([[0.0], [1.0]]))
    """

    def __init__(self, u: Any) -> None:
        self._energy = as_tensor("u", u, copy=True)


class LogisticUnary(Unary):
    """The energies ``L @ f``, of ``(nlabels, F)`` weights and ``(F, nvar)`` features.

    Raises:
        ValueError: the two do not multiply.

    Examples:
        >>> DenseCRF(3, 2).setUnary(LogisticUnary([[1.0], [-1.0]], [[0.5, 0.0, 2.0]]))
    """

    @safe_after_fork
    def __init__(self, L: Any, f: Any) -> None:
        weights, features = as_tensor("L", L), as_tensor("f", f)
        if weights.dim() != 2 or features.dim() != 2 or weights.shape[1] != features.shape[0]:
            raise ValueError(
                f"the unary weights must be (nlabels, F) and f (F, nvar), got "
                f"{tuple(weights.shape)} and {tuple(features.shape)}"
            )
        with torch.autocast("cpu", enabled=False):
            self._energy = weights @ features


def _is_cut_from_zero_padding(array: NDArray[Any], columns: int) -> bool:
    """Whether it is the start of each row of a (1, rows, columns) array whose rest is 0."""
    whole, (rows, length) = array.base, array.shape
    if not isinstance(whole, np.ndarray) or whole.shape != (1, rows, columns):
        return False
    is_start = whole[0, :, :length].__array_interface__ == array.__array_interface__
    return is_start and not whole[0, :, length:].any()


class DenseCRF:
    """A CRF over ``nvar`` points with ``nlabels`` labels. Arrays are ``(nlabels, nvar)``.

    A ``compat`` is a number, which attracts like labels, or penalties ``(nlabels,)`` or
    ``(nlabels, nlabels)``. Sizes and ``niter`` may be floats, which are truncated.

    Raises:
        TypeError: an array does not hold real numbers.
        ValueError: a shape is wrong, or a value is NaN.

    Examples:
        >>> crf = DenseCRF(3, 2)
        >>> crf.setUnaryEnergy([[0, 1, 0], [2, 0, 2]])
        >>> crf.addPairwiseEnergy([[0.0, 0.1, 0.2]], compat=5)
        >>> crf.inference(5).argmax(0)
        array([0, 0, 0])
    """

    def __init__(self, nvar: int, nlabels: int) -> None:
        labels, points = truncated_count("nlabels", nlabels, 1), truncated_count("nvar", nvar, 0)
        if labels * max(points, 1) >= _MAX_VALUES:
            raise ValueError(f"nlabels * nvar must be below 2^60, got {labels} * {points}")
        if labels == 1:
            warn_of_mistake(
                "with nlabels=1, Q is 1 everywhere. A sigmoid's output p needs two rows: use "
                "nlabels=2 and unary_from_softmax(np.stack([1 - p, p]))"
            )
        self._shape = labels, points
        # pydensecrf locates four points at a time, and fills the last four with points at the
        # origin. Their vertices relay the blur, so one such point follows ours, and sends nothing.
        self._columns = points + 1 if points % 4 else points
        zero = torch.zeros((), dtype=torch.float32, device="cpu")
        self._logits = zero.expand(1, labels, self._columns)
        self._terms: list[Term] = []

    def _new_rows(self, count: int) -> tuple[Tensor, _Array]:
        """(1, count, columns) with 0 for the spare point, and its unwritten (count, nvar) part."""
        rows = np.empty((1, count, self._columns), np.float32)
        rows[0, :, self._shape[1] :] = 0
        return torch.from_numpy(rows), rows[0, :, : self._shape[1]]

    def _padded(self, name: str, array: NDArray[Any]) -> Tensor:
        """(rows, nvar) -> (1, rows, columns)"""
        if self._columns == self._shape[1]:
            return as_tensor(name, array).unsqueeze(0)
        if _is_cut_from_zero_padding(array, self._columns):  # as a Q of ours is
            return as_tensor(name, array.base)
        rows, own = self._new_rows(len(array))
        own[...] = real_array(name, array)
        return rows

    def _check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        if shape != self._shape:
            raise ValueError(
                f"{name} must have shape (nlabels, nvar), {self._shape}, got {tuple(shape)}"
            )

    def _checked_probabilities(self, Q: Any) -> Tensor:
        array = real_array("Q", Q)
        self._check_shape("Q", array.shape)
        values = self._padded("Q", array)
        if not values.sum().isfinite():
            raise ValueError("Q must hold probabilities, but their sum is NaN or infinite")
        return values

    def _set_energy(self, energy: Tensor) -> None:
        self._check_shape("the unary energy", energy.shape)
        logits, own = self._new_rows(len(energy))
        torch.neg(energy, out=torch.from_numpy(own))
        if not logits.amax(1).isfinite().all():
            raise ValueError(
                "the unary energy must not hold NaN or -inf, nor +inf for every label of a point"
            )
        self._logits = logits

    @safe_after_fork
    def setUnary(self, u: Unary) -> None:
        """Sets the energies to those of a `ConstUnary` or a `LogisticUnary`."""
        if not isinstance(u, (ConstUnary, LogisticUnary)):
            raise TypeError(f"u must be a ConstUnary or a LogisticUnary, got {type(u).__name__}")
        self._set_energy(u._energy)

    @safe_after_fork
    def setUnaryEnergy(self, u: Any, f: Any = None) -> None:
        """Sets the energies, ``-log p``, to ``u``, or with ``f`` to ``u @ f``."""
        self._set_energy(as_tensor("u", u) if f is None else LogisticUnary(u, f)._energy)

    def _attraction(self, compat: Any) -> Tensor:
        """A number attracts like labels, whereas the entries of an array are penalties."""
        refuse_bools("compat", compat)
        values, labels = as_tensor("compat", compat), self._shape[0]
        if values.shape not in ((), (labels,), (labels, labels)):
            raise ValueError(
                f"compat must be a number, or have shape ({labels},) or ({labels}, {labels}), "
                f"got {tuple(values.shape)}"
            )
        check_factor("compat", values.abs().max().item())
        if values.dim() == 0:
            return values.repeat(labels)
        return -values if values.dim() == 1 else -(values + values.T) / 2

    def _add_term(
        self, description: str, features: Tensor, compat: Any, kernel: int, normalization: int
    ) -> None:
        KernelType(truncated_count("kernel", kernel, 0))
        normalization = NormalizationType(truncated_count("normalization", normalization, 0))
        attraction = self._attraction(compat)
        lattice = build(description, features)
        ones, own = self._new_rows(1)
        own.fill(1)
        sending = receiving = ones
        if normalization != NO_NORMALIZATION:
            sums = filter_on(lattice, ones)
            gain = sums.rsqrt_() if normalization == NORMALIZE_SYMMETRIC else sums.reciprocal_()
            gain.numpy()[..., self._shape[1] :] = 0
            sending = ones if normalization == NORMALIZE_AFTER else gain
            receiving = ones if normalization == NORMALIZE_BEFORE else gain
        self._terms.append(Term(lattice, sending, receiving, attraction))

    @safe_after_fork
    def addPairwiseEnergy(
        self,
        features: Any,
        compat: Any,
        kernel: int = DIAG_KERNEL,
        normalization: int = NORMALIZE_SYMMETRIC,
    ) -> None:
        """Adds a Gaussian kernel over ``features``, ``(D, nvar)``, which are in sigmas."""
        array = np.asarray(features)
        if array.ndim != 2 or array.shape[1] != self._shape[1]:
            raise ValueError(f"features must have shape (D, {self._shape[1]}), got {array.shape}")
        check_limits("features", (1, *array.shape))
        self._add_term("features", self._padded("features", array), compat, kernel, normalization)

    def _infer(self, iterations: int, initial: Tensor | None = None) -> _Array:
        probabilities = infer(
            self._logits, self._terms, iterations, result="probabilities", initial=initial
        )
        rows = probabilities.numpy()
        rows[0, :, self._shape[1] :] = 0
        return rows[0, :, : self._shape[1]]

    @safe_after_fork
    def inference(self, niter: int) -> _Array:
        """The label probabilities after ``niter`` mean-field updates."""
        return self._infer(checked_iterations("niter", truncated_count("niter", niter, 0)))

    def startInference(self) -> tuple[_Array, _Array, _Array]:
        """The first ``Q``, and two arrays that `stepInference` accepts and does not need."""
        return self.inference(0), np.empty((0, 0), np.float32), np.empty((0, 0), np.float32)

    @safe_after_fork
    def stepInference(self, Q: _Array, tmp1: Any = None, tmp2: Any = None) -> None:
        """Updates ``Q`` in place."""
        if not (isinstance(Q, np.ndarray) and Q.flags.writeable and Q.dtype.kind == "f"):
            raise TypeError("Q must be a writeable float array, such as startInference returns")
        Q[...] = self._infer(1, self._checked_probabilities(Q))

    @safe_after_fork
    def klDivergence(self, Q: Any) -> float:
        """The mean field's objective, as densecrf defines it, which counts each pair twice."""
        probabilities = self._checked_probabilities(Q)
        scores = sum((term.messages(probabilities) for term in self._terms), self._logits)
        terms = probabilities * (probabilities.clamp(min=1e-20).log() - scores)
        return float(torch.where(probabilities == 0, 0, terms).sum(dtype=torch.float64))


class DenseCRF2D(DenseCRF):
    """A CRF over an image ``w`` wide and ``h`` high. Pixel (x, y) is point ``y * w + x``.

    Its shapes and errors are those of `DenseCRF`, with ``nvar = w * h``.

    Examples:
        >>> crf = DenseCRF2D(4, 1, 2)
        >>> crf.setUnaryEnergy([[0, 0, 1, 0], [2, 2, 0, 2]])
        >>> crf.addPairwiseGaussian(sxy=3, compat=3)
        >>> crf.inference(5).argmax(0)
        array([0, 0, 0, 0])
    """

    def __init__(self, w: int, h: int, nlabels: int) -> None:
        self._size = truncated_count("h", h, 0), truncated_count("w", w, 0)
        super().__init__(self._size[0] * self._size[1], nlabels)

    def _new_features(self, sxy: Any, channels: int) -> tuple[Tensor, _Array]:
        """The features, which start with x and y, and their unwritten (channels, h, w) part."""
        sigmas = first_sigmas("sxy", sxy, 2)
        features, own = self._new_rows(2 + channels)
        planes = own.reshape(2 + channels, *self._size)  # a view, as each row is contiguous
        rows, columns = (np.arange(length, dtype=np.float32) for length in self._size)
        planes[0] = columns / sigmas[0]
        planes[1] = (rows / sigmas[1])[:, None]
        return features, planes[2:]

    @safe_after_fork
    def addPairwiseGaussian(
        self,
        sxy: Any,
        compat: Any,
        kernel: int = DIAG_KERNEL,
        normalization: int = NORMALIZE_SYMMETRIC,
    ) -> None:
        """Adds a kernel over position. ``sxy`` is one sigma, or (x, y)."""
        check_limits("the image", (1, 2, *self._size))
        features, _ = self._new_features(sxy, 0)
        self._add_term("xy / sxy", features, compat, kernel, normalization)

    @safe_after_fork
    def addPairwiseBilateral(
        self,
        sxy: Any,
        srgb: Any,
        rgbim: Any,
        compat: Any,
        kernel: int = DIAG_KERNEL,
        normalization: int = NORMALIZE_SYMMETRIC,
    ) -> None:
        """Adds a kernel over position and ``rgbim``, ``(h, w, channels)`` or ``(h, w)``."""
        array = np.asarray(rgbim)
        if array.ndim not in (2, 3) or array.shape[:2] != self._size:
            raise ValueError(
                f"rgbim must have shape (h, w, channels) with (h, w) = {self._size}, got "
                f"{array.shape}; DenseCRF2D takes the width first"
            )
        array = np.atleast_3d(array)
        check_limits("(xy, rgbim)", (1, 2 + array.shape[2], *self._size))
        sigmas = first_sigmas("srgb", srgb, array.shape[2])
        features, colors = self._new_features(sxy, len(sigmas))
        colors[...] = real_array("rgbim", array).transpose(2, 0, 1)
        colors /= sigmas[:, None, None]
        self._add_term("(xy / sxy, rgbim / srgb)", features, compat, kernel, normalization)
