"""A fast, differentiable permutohedral filter and fused losses for PyTorch."""

from torchops._info import __version__, info

__all__ = [
    "__version__",
    "info",
]
