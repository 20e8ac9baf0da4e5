"""Filters over pixel coordinates and a guide's colours. Other features import only these names."""

from torchops.bilateral._guide import Sigmas, check_guide, float_guide
from torchops.bilateral._kernels import Kernel, apply_kernel, filter_guided, guided_kernels
from torchops.bilateral._method import ModuleWithMethod, check_method

__all__ = [
    "Kernel",
    "ModuleWithMethod",
    "Sigmas",
    "apply_kernel",
    "check_guide",
    "check_method",
    "filter_guided",
    "float_guide",
    "guided_kernels",
]
