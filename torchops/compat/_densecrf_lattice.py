"""The lattice of Krähenbühl's densecrf, which pydensecrf and rloss both use, and NumPy's arrays."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchops.lattice import BuiltLattice, build_lattice


def real_array(name: str, array: Any) -> NDArray[Any]:
    values = np.asarray(array)
    if values.dtype.kind not in "biuf":
        raise TypeError(f"{name} must be an array of real numbers, got dtype {values.dtype}")
    return values


def as_tensor(name: str, array: Any, copy: bool = False) -> Tensor:
    """Contiguous float32. It shares the array's memory where it can, unless `copy`."""
    values = real_array(name, array)
    # NumPy calls an array contiguous even if an axis of length 1 is reversed.
    if copy or not values.flags.writeable or any(stride < 0 for stride in values.strides):
        return torch.from_numpy(np.array(values, np.float32, order="C"))
    return torch.from_numpy(np.asarray(values, np.float32, order="C"))


def build(description: str, features: Tensor) -> BuiltLattice:
    """`features` is (B, D, *S), and `description` says what they were made from."""
    dims = features.shape[1]
    # Its blur weighs twice as much as ours along each axis.
    scale = 2.0 ** (dims + 1) / (1 + 2.0**-dims)
    return build_lattice(features, pos_name=description, offset=False, scale=scale)
