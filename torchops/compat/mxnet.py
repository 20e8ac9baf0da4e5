"""MXNet's operators, with its shapes and values. docs/mxnet.md says where they differ."""

from torchops._public import publish as _publish
from torchops.compat._mxnet_losses import TorchCriterion, softmax_cross_entropy
from torchops.compat._mxnet_permutohedral import permutohedral

__all__ = ["TorchCriterion", "permutohedral", "softmax_cross_entropy"]
_publish(globals())
