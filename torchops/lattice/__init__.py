"""The permutohedral lattice. Other features import only these names."""

from torchops.lattice._arguments import check_limits, check_size
from torchops.lattice._build import POS_GRAD_CHOICES, build_lattice
from torchops.lattice._built import BuiltLattice
from torchops.lattice._filter_operator import filter_on
from torchops.lattice._geometry import MAX_DIMS
from torchops.lattice._lattice import Lattice, built_within

__all__ = [
    "MAX_DIMS",
    "POS_GRAD_CHOICES",
    "BuiltLattice",
    "Lattice",
    "build_lattice",
    "built_within",
    "check_limits",
    "check_size",
    "filter_on",
]
