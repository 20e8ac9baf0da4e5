"""Looking up windows' pixels: where torch has no kernel, or they lie mostly outside the image.

Padding the image out to long strides, pads or dilations would cost far more than the job.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

# A kernel, stride or pad up to this is never worth the look-up, which is slower for each value.
SHORT_REACH = 32


def are_known(sizes: Sequence[object]) -> bool:
    """An export with dynamic sizes, or a trace, must not branch on them."""
    return all(isinstance(size, int) for size in sizes)


class Taps(NamedTuple):
    """Along one axis of a convolution's image."""

    size: int
    windows: int
    kernel: int
    stride: int
    pad: int
    dilation: int


def is_mostly_padding(axes: Sequence[Taps]) -> bool:
    reaches = [max(a.size + 2 * a.pad, a.dilation * (a.kernel - 1) + 1, a.stride) for a in axes]
    job = math.prod([a.size for a in axes]) + math.prod([a.kernel * a.windows for a in axes])
    return math.prod(reaches) > 16 * (job + SHORT_REACH**2)


def _places(axes: Sequence[Taps], device: torch.device) -> Tensor:
    """(taps, windows): indices into the flat image, and one past its end for padding."""
    places = torch.zeros(1, 1, dtype=torch.int64, device=device)
    for axis in axes:
        starts = torch.arange(axis.windows, device=device) * axis.stride - axis.pad
        along = torch.arange(axis.kernel, device=device)[:, None, None] * axis.dilation + starts
        earlier = places[:, None, :, None]
        inside = (earlier >= 0) & (along >= 0) & (along < axis.size)
        places = torch.where(inside, earlier * axis.size + along, -1).flatten(2).flatten(0, 1)
    return places.masked_fill(places < 0, math.prod([axis.size for axis in axes]))


def to_columns(image: Tensor, axes: Sequence[Taps]) -> Tensor:
    """From (N, C, *S) to (N, C * taps, *windows)."""
    columns = F.pad(image[..., None].flatten(2), (0, 1))[..., _places(axes, image.device)]
    channels = columns.shape[1] * columns.shape[2]
    return columns.reshape(image.shape[0], channels, *[axis.windows for axis in axes])


def from_columns(columns: Tensor, axes: Sequence[Taps]) -> Tensor:
    """The adjoint of `to_columns`, with the windows on one axis."""
    places, sizes = _places(axes, columns.device), [axis.size for axis in axes]
    # With `unflatten`, `index_add` or `scatter_add`, ONNX's tracing exporter fails or sums wrongly.
    values = columns.reshape(columns.shape[0], columns.shape[1] // places.shape[0], places.numel())
    image = values.new_zeros(*values.shape[:2], math.prod(sizes) + 1)
    sums = image.scatter_reduce(2, places.flatten().expand_as(values), values, "sum").view_as(image)
    return sums[..., :-1].reshape(*image.shape[:2], *sizes)


class Clipped(NamedTuple):
    """Along one axis of a pooling's image, the part of each window that is inside it."""

    # Both are (windows, the longest part).
    places: Tensor
    inside: Tensor
    # Each window's length, with the stated padding but not what rounding up adds beyond it.
    lengths: Tensor

    def of(self, image: Tensor, filling: float) -> Tensor:
        """The last axis becomes those two."""
        return image[..., self.places].masked_fill(~self.inside, filling)


def clipped(image: Tensor, size: int, windows: int, kernel: int, stride: int, pad: int) -> Clipped:
    starts = torch.arange(windows, device=image.device)[:, None] * stride - pad
    longest = min(kernel, size) if are_known([size]) else kernel
    places = starts.clamp(min=0) + torch.arange(longest, device=image.device)
    ends = starts + kernel
    lengths = (ends.clamp(max=size + pad) - starts)[:, 0]
    return Clipped(places.clamp(max=size - 1), places < ends.clamp(max=size), lengths)
