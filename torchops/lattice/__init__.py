"""The permutohedral lattice. Other features import only these names."""

from torchops.lattice._arguments import check_limits
from torchops.lattice._build import build_lattice
from torchops.lattice._built import BuiltLattice
from torchops.lattice._filter_operator import filter_on
from torchops.lattice._guided import check_guide, float_guide, guided_lattice
from torchops.lattice._lattice import Lattice, built_within

__all__ = [
    "BuiltLattice",
    "Lattice",
    "build_lattice",
    "built_within",
    "check_guide",
    "check_limits",
    "filter_on",
    "float_guide",
    "guided_lattice",
]
