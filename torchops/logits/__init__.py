"""Softmax and cross-entropy. Other features import only these names."""

from torchops.logits._cross_entropy import cross_entropy
from torchops.logits._softmax import log_softmax, softmax

__all__ = ["cross_entropy", "log_softmax", "softmax"]
