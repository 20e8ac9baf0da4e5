"""MXNet's Permutohedral operator."""

from typing import Literal, overload

from torch import Tensor

from torchops._channel_first import check_same_points
from torchops._checks import check_flag, check_tensor
from torchops._harness.subclasses import call_on_subclasses, has_subclass
from torchops._numerics import compute_dtype
from torchops.lattice import build_lattice, check_limits, filter_on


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
    """`torchops.permutohedral_filter` on MXNet's lattice, and with its GPU operator's scale.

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

    Examples:
        >>> from torchops.compat import mxnet
        >>> mxnet.permutohedral(torch.rand(1, 3, 8, 8), torch.rand(1, 5, 8, 8), True).shape
        torch.Size([1, 3, 8, 8])
    """
    if has_subclass(data, pos):
        return call_on_subclasses(permutohedral, locals())
    check_flag("normalize", normalize)
    check_flag("return_norm", return_norm)
    for name, tensor, channels in (("data", data, "C"), ("pos", pos, "D")):
        check_tensor(name, tensor)
        if tensor.dim() != 4:
            raise ValueError(
                f"{name} must have shape (B, {channels}, H, W), got {tuple(tensor.shape)}"
            )
    check_same_points("data", data, "pos", pos)
    check_limits("pos", pos.shape)  # before the powers below can overflow
    axes = int(pos.shape[1]) + 1
    damping = 1 / (1 + 2.0**-axes)
    # MXNet's blur weighs twice as much as ours along each axis.
    lattice = build_lattice(pos, offset=False, scale=2.0**axes * damping)
    output = filter_on(lattice, data, normalize)
    if not return_norm:
        return output
    ones = data.new_ones((data.shape[0], 1, *data.shape[2:]), dtype=compute_dtype(data))
    return output, damping / filter_on(lattice, ones)
