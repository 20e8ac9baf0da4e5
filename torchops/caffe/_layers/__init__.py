"""The built-in layer types, by family. Importing a family enters its types in `BUILT_IN`."""

from torchops.caffe._layers import (  # noqa: F401
    activation,
    arithmetic,
    convolution,
    detection,
    linear,
    losses,
    meanfield,
    normalization,
    pooling,
    recurrent,
    selection,
    shaping,
    sources,
)
