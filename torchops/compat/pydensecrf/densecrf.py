"""A drop-in for ``pydensecrf.densecrf``."""

from enum import IntEnum
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchops._checks import check_count, check_factor
from torchops.compat._densecrf_lattice import (
    as_tensor,
    build,
    check_limits,
    checked_sigmas,
    pixel_features,
)
from torchops.crf._inference import Term, infer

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


class KernelType(IntEnum):
    """Only mattered to densecrf's own training, so it changes nothing.

    Example:
        >>> KernelType.DIAG_KERNEL is DIAG_KERNEL
        True
    """

    CONST_KERNEL = 0
    DIAG_KERNEL = 1
    FULL_KERNEL = 2


class NormalizationType(IntEnum):
    """Where messages are divided by the filtered ones: before the filter, after, or half each.

    Example:
        >>> DenseCRF2D(4, 3, 2).addPairwiseGaussian(3, 1, normalization=NORMALIZE_AFTER)
    """

    NO_NORMALIZATION = 0
    NORMALIZE_BEFORE = 1
    NORMALIZE_AFTER = 2
    NORMALIZE_SYMMETRIC = 3


CONST_KERNEL, DIAG_KERNEL, FULL_KERNEL = KernelType
NO_NORMALIZATION, NORMALIZE_BEFORE, NORMALIZE_AFTER, NORMALIZE_SYMMETRIC = NormalizationType


class Unary:
    """The base class of the energies that :meth:`DenseCRF.setUnary` takes.

    Example:
        >>> isinstance(ConstUnary([[0.0], [1.0]]), Unary)
        True
    """

    _energy: Tensor


class ConstUnary(Unary):
    """The energies ``u``, ``(nlabels, nvar)``.

    Raises:
        TypeError: ``u`` does not hold real numbers.

    Example:
        >>> DenseCRF(1, 2).setUnary(ConstUnary([[0.0], [1.0]]))
    """

    def __init__(self, u: Any) -> None:
        self._energy = as_tensor("u", u, copy=True)


class LogisticUnary(Unary):
    """The energies ``L @ f``, of ``(nlabels, F)`` weights and ``(F, nvar)`` features.

    Raises:
        ValueError: the two do not multiply.

    Example:
        >>> DenseCRF(3, 2).setUnary(LogisticUnary([[1.0], [-1.0]], [[0.5, 0.0, 2.0]]))
    """

    def __init__(self, L: Any, f: Any) -> None:
        weights, features = as_tensor("L", L), as_tensor("f", f)
        if weights.dim() != 2 or features.dim() != 2 or weights.shape[1] != features.shape[0]:
            raise ValueError(
                f"the unary weights must be (nlabels, F) and f (F, nvar), got "
                f"{tuple(weights.shape)} and {tuple(features.shape)}"
            )
        with torch.autocast("cpu", enabled=False):
            self._energy = weights @ features


class DenseCRF:
    """A CRF over ``nvar`` points with ``nlabels`` labels. Arrays are ``(nlabels, nvar)``.

    A ``compat`` is a number, which attracts like labels, or penalties ``(nlabels,)`` or
    ``(nlabels, nlabels)``.

    Unless ``nvar`` is a multiple of 4, pydensecrf's SSE code adds the vertices of a point at the
    origin to its lattices. This class does not, so points near there can differ slightly.

    Raises:
        TypeError: an array does not hold real numbers.
        ValueError: a shape is wrong, or a value is NaN.

    Example:
        >>> crf = DenseCRF(3, 2)
        >>> crf.setUnaryEnergy([[0, 1, 0], [2, 0, 2]])
        >>> crf.addPairwiseEnergy([[0.0, 0.1, 0.2]], compat=5)
        >>> crf.inference(5).argmax(0)
        array([0, 0, 0])
    """

    def __init__(self, nvar: int, nlabels: int) -> None:
        self._shape = check_count("nlabels", nlabels, 1), check_count("nvar", nvar, 0)
        self._logits = torch.zeros((), dtype=torch.float32, device="cpu").expand(1, *self._shape)
        self._terms: list[Term] = []

    def _checked(self, name: str, values: Tensor) -> Tensor:
        if values.shape != self._shape:
            raise ValueError(
                f"{name} must have shape (nlabels, nvar), {self._shape}, got {tuple(values.shape)}"
            )
        return values.unsqueeze(0)

    def _checked_probabilities(self, Q: Any) -> Tensor:
        values = self._checked("Q", as_tensor("Q", Q))
        if not values.sum().isfinite():
            raise ValueError("Q must hold probabilities, but their sum is NaN or infinite")
        return values

    def _set_energy(self, energy: Tensor) -> None:
        logits = -self._checked("the unary energy", energy)
        if not logits.amax(1).isfinite().all():
            raise ValueError(
                "the unary energy must not hold NaN or -inf, nor +inf for every label of a point"
            )
        self._logits = logits

    def setUnary(self, u: Unary) -> None:
        """Sets the energies to those of a :class:`ConstUnary` or a :class:`LogisticUnary`."""
        if not isinstance(u, (ConstUnary, LogisticUnary)):
            raise TypeError(f"u must be a ConstUnary or a LogisticUnary, got {type(u).__name__}")
        self._set_energy(u._energy)

    def setUnaryEnergy(self, u: Any, f: Any = None) -> None:
        """Sets the energies, ``-log p``, to ``u``, or with ``f`` to ``u @ f``."""
        self._set_energy(as_tensor("u", u) if f is None else LogisticUnary(u, f)._energy)

    def _attraction(self, compat: Any) -> Tensor:
        """A number attracts like labels, whereas the entries of an array are penalties."""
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
        KernelType(kernel)
        normalization = NormalizationType(normalization)
        attraction = self._attraction(compat)
        lattice = build(description, features.flatten(1).unsqueeze(0))
        sending = receiving = features.new_ones(1, 1, self._shape[1])
        if normalization == NORMALIZE_SYMMETRIC:
            sending = receiving = lattice.filter(sending).rsqrt()
        elif normalization == NORMALIZE_BEFORE:
            sending = 1 / lattice.filter(sending)
        elif normalization == NORMALIZE_AFTER:
            receiving = 1 / lattice.filter(receiving)
        self._terms.append(Term(lattice, sending, receiving, attraction))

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
        check_limits("features", 1, *array.shape)
        self._add_term("features", as_tensor("features", array), compat, kernel, normalization)

    def inference(self, niter: int) -> _Array:
        """The label probabilities after ``niter`` mean-field updates."""
        iterations = check_count("niter", niter, 0)
        return infer(self._logits, self._terms, iterations, log=False)[0].numpy()

    def startInference(self) -> tuple[_Array, _Array, _Array]:
        """The first ``Q``, and two arrays that :meth:`stepInference` accepts and does not need."""
        return self.inference(0), np.empty((0, 0), np.float32), np.empty((0, 0), np.float32)

    def stepInference(self, Q: _Array, tmp1: Any = None, tmp2: Any = None) -> None:
        """Updates ``Q`` in place."""
        if not (isinstance(Q, np.ndarray) and Q.flags.writeable and Q.dtype.kind == "f"):
            raise TypeError("Q must be a writeable float array, such as startInference returns")
        initial = self._checked_probabilities(Q)
        updated = infer(self._logits, self._terms, 1, log=False, initial=initial)
        Q[...] = updated[0].numpy()

    def klDivergence(self, Q: Any) -> float:
        """The mean field's objective, as densecrf defines it, which counts each pair twice."""
        probabilities = self._checked_probabilities(Q)
        scores = sum((term.messages(probabilities) for term in self._terms), self._logits)
        terms = probabilities * (probabilities.clamp(min=1e-20).log() - scores)
        return float(torch.where(probabilities == 0, 0, terms).sum(dtype=torch.float64))


class DenseCRF2D(DenseCRF):
    """A CRF over an image ``w`` wide and ``h`` high. Pixel (x, y) is point ``y * w + x``.

    Its shapes and errors are those of :class:`DenseCRF`, with ``nvar = w * h``.

    Example:
        >>> crf = DenseCRF2D(4, 1, 2)
        >>> crf.setUnaryEnergy([[0, 0, 1, 0], [2, 2, 0, 2]])
        >>> crf.addPairwiseGaussian(sxy=3, compat=3)
        >>> crf.inference(5).argmax(0)
        array([0, 0, 0, 0])
    """

    def __init__(self, w: int, h: int, nlabels: int) -> None:
        self._size = check_count("h", h, 0), check_count("w", w, 0)
        super().__init__(self._size[0] * self._size[1], nlabels)

    def _pixel_features(self, sxy: Any) -> Tensor:
        height, width = self._size
        return pixel_features(height, width, checked_sigmas("sxy", sxy, 2))

    def addPairwiseGaussian(
        self,
        sxy: Any,
        compat: Any,
        kernel: int = DIAG_KERNEL,
        normalization: int = NORMALIZE_SYMMETRIC,
    ) -> None:
        """Adds a kernel over position. ``sxy`` is one sigma, or (x, y)."""
        check_limits("the image", 1, 2, *self._size)
        features = self._pixel_features(sxy)
        self._add_term("xy / sxy", features, compat, kernel, normalization)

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
        check_limits("(xy, rgbim)", 1, 2 + array.shape[2], *self._size)
        image = as_tensor("rgbim", array)
        colors = (image / checked_sigmas("srgb", srgb, image.shape[2])).permute(2, 0, 1)
        features = torch.cat([self._pixel_features(sxy), colors])
        self._add_term("(xy / sxy, rgbim / srgb)", features, compat, kernel, normalization)
