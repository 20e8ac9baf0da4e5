"""A fast, differentiable permutohedral filter and fused losses for PyTorch."""

import sys as _sys

from torchops._info import __version__, info
from torchops._public import publish as _publish
from torchops.bilateral import _filter as _bilateral
from torchops.bilateral._filter import BilateralFilter, bilateral_filter
from torchops.bilateral._upsample import bilateral_upsample
from torchops.crf._dense_crf import DenseCRF, dense_crf
from torchops.crf._labels import logits_from_labels
from torchops.crf._loss import DenseCRFLoss, dense_crf_loss
from torchops.crf._mean_field import mean_field
from torchops.crf._tuning import tune_dense_crf
from torchops.criterion._scale_grad import ScaleGradFunction, scale_grad
from torchops.criterion._scaled_criterion import ScaledCriterion
from torchops.direct._transform import gauss_transform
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
from torchops.logits._kl_div import linear_kl_div
from torchops.logits._linear_cross_entropy import LinearCrossEntropyLoss, linear_cross_entropy
from torchops.logits._softmax import SoftmaxActivation, SoftmaxFunction, log_softmax, softmax
from torchops.logits._token_scores import linear_token_scores
from torchops.logits._vocab_parallel import vocab_parallel_cross_entropy

__all__ = [
    "BilateralFilter",
    "CrossEntropyLoss",
    "DenseCRF",
    "DenseCRFLoss",
    "Lattice",
    "LinearCrossEntropyLoss",
    "PermutohedralFilter",
    "PermutohedralFunction",
    "ScaleGradFunction",
    "ScaledCriterion",
    "SoftmaxActivation",
    "SoftmaxCrossEntropyFunction",
    "SoftmaxFunction",
    "__version__",
    "bilateral_filter",
    "bilateral_upsample",
    "cross_entropy",
    "dense_crf",
    "dense_crf_loss",
    "gauss_transform",
    "info",
    "linear_cross_entropy",
    "linear_kl_div",
    "linear_token_scores",
    "log_softmax",
    "logits_from_labels",
    "mean_field",
    "permutohedral_filter",
    "scale_grad",
    "softmax",
    "tune_dense_crf",
    "vocab_parallel_cross_entropy",
]
_publish(globals())
_sys.modules["torchops.lattice._bilateral"] = _bilateral  # The pickles of 0.2.0 name it.
