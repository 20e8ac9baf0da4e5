"""A fast, differentiable permutohedral filter and fused losses for PyTorch."""

from torchops._info import __version__, info
from torchops.lattice._bilateral import BilateralFilter, bilateral_filter
from torchops.lattice._filter import (
    PermutohedralFilter,
    PermutohedralFunction,
    permutohedral_filter,
)
from torchops.lattice._lattice import Lattice

__all__ = [
    "BilateralFilter",
    "Lattice",
    "PermutohedralFilter",
    "PermutohedralFunction",
    "__version__",
    "bilateral_filter",
    "info",
    "permutohedral_filter",
]
