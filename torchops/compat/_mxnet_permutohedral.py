"""MXNet's Permutohedral operator."""

from typing import Literal, overload

from torch import Tensor

from torchops._checks import check_flag, check_tensor
from torchops._dtypes import compute_dtype
from torchops.lattice._arguments import check_dims
from torchops.lattice._lattice import TransientLattice


@overload
def permutohedral(
    data: Tensor, pos: Tensor, normalize: bool = ..., *, return_norm: Literal[False] = ...
) -> Tensor: ...
@overload
def permutohedral(
    data: Tensor, pos: Tensor, normalize: bool = ..., *, return_norm: Literal[True]
) -> tuple[Tensor, Tensor]: ...
def permutohedral(
    data: Tensor, pos: Tensor, normalize: bool = False, *, return_norm: bool = False
) -> Tensor | tuple[Tensor, Tensor]:
    """:func:`torchops.permutohedral_filter` on MXNet's lattice, and with its GPU operator's scale.

    Args:
        data: ``(B, C, H, W)``.
        pos: ``(B, D, H, W)``.
        normalize: divides by the same filter of ones.
        return_norm: also returns MXNet's second output, ``(B, 1, H, W)``: the reciprocal of the
            filtered ones, with a blur of [1/2, 1, 1/2] and no further scale. It is float32, or
            float64 for such data.

    Raises:
        TypeError: an argument is not a float tensor.
        ValueError: a tensor is not 4-D, the shapes disagree, or a position is not finite.

    Example:
        >>> from torchops.compat import mxnet
        >>> mxnet.permutohedral(torch.rand(1, 3, 8, 8), torch.rand(1, 5, 8, 8), True).shape
        torch.Size([1, 3, 8, 8])
    """
    check_flag("return_norm", return_norm)
    for name, tensor, channels in (("data", data, "C"), ("pos", pos, "D")):
        check_tensor(name, tensor)
        if tensor.dim() != 4:
            raise ValueError(
                f"{name} must have shape (B, {channels}, H, W), got {tuple(tensor.shape)}"
            )
    check_dims("pos", pos.shape)  # before the powers below can overflow
    axes = int(pos.shape[1]) + 1
    damping = 1 / (1 + 2.0**-axes)
    # MXNet's blur weighs twice as much as ours along each axis.
    lattice = TransientLattice(pos, offset=False, scale=2.0**axes * damping)
    output = lattice.filter(data, normalize)
    if not return_norm:
        return output
    ones = data.new_ones((data.shape[0], 1, *data.shape[2:]), dtype=compute_dtype(data))
    return output, damping / lattice.filter(ones)
