"""Softmax and cross-entropy. Other features import only these names."""

from torchops.logits._cross_entropy import cross_entropy
from torchops.logits._linear_chunks import default_chunk_size
from torchops.logits._linear_cross_entropy import linear_cross_entropy
from torchops.logits._mesh import has_dtensor
from torchops.logits._plain_linear import plain_parameters
from torchops.logits._softmax import log_softmax, softmax

__all__ = [
    "cross_entropy",
    "default_chunk_size",
    "has_dtensor",
    "linear_cross_entropy",
    "log_softmax",
    "plain_parameters",
    "softmax",
]
