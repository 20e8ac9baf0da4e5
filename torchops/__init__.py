"""A fast, differentiable permutohedral filter and fused losses for PyTorch."""

from torchops._info import __version__, info
from torchops.criterion._scale_grad import ScaleGradFunction, scale_grad
from torchops.criterion._scaled_criterion import ScaledCriterion
from torchops.lattice._bilateral import BilateralFilter, bilateral_filter
from torchops.lattice._filter import (
    PermutohedralFilter,
    PermutohedralFunction,
    permutohedral_filter,
)
from torchops.lattice._lattice import Lattice
from torchops.logits._cross_entropy import (
    CrossEntropyLoss,
    SoftmaxCrossEntropyFunction,
    cross_entropy,
)
from torchops.logits._softmax import SoftmaxActivation, SoftmaxFunction, log_softmax, softmax

__all__ = [
    "BilateralFilter",
    "CrossEntropyLoss",
    "Lattice",
    "PermutohedralFilter",
    "PermutohedralFunction",
    "ScaleGradFunction",
    "ScaledCriterion",
    "SoftmaxActivation",
    "SoftmaxCrossEntropyFunction",
    "SoftmaxFunction",
    "__version__",
    "bilateral_filter",
    "cross_entropy",
    "info",
    "log_softmax",
    "permutohedral_filter",
    "scale_grad",
    "softmax",
]
