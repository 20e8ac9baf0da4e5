"""The lattice of Krähenbühl's densecrf, which pydensecrf and rloss both use, and NumPy's arrays."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchops.lattice._arguments import check_dims, check_size
from torchops.lattice._lattice import Lattice, TransientLattice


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


def check_limits(description: str, *shape: int) -> None:
    """Refuses features of `shape`, (B, D, *S), before they are made."""
    check_dims(description, shape)
    check_size(description, shape[0], shape[1], shape[2:])


def build(description: str, features: Tensor) -> Lattice:
    """`features` is (B, D, *S), and `description` says what they were made from."""
    dims = features.shape[1]
    # Its blur weighs twice as much as ours along each axis.
    scale = 2.0 ** (dims + 1) / (1 + 2.0**-dims)
    try:
        return TransientLattice(features, offset=False, scale=scale)
    except ValueError as error:
        raise ValueError(str(error).replace("pos", description, 1)) from None
