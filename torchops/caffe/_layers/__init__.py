"""The built-in layer types, by family. Importing a family enters its types in `BUILT_IN`."""

# ruff: noqa: F401, I001
from torchops.caffe._layers import activation, arithmetic, batch_norm, convolution, detection
from torchops.caffe._layers import linear, losses, meanfield, normalization, pooling, recurrent
from torchops.caffe._layers import regions, resizing, selection, shaping, sources
