"""rloss's bilateral filter and dense CRF loss on torchops' kernels. It needs NumPy."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchops._channel_first import IMAGE_DTYPES
from torchops._checks import check_count, check_factor, check_number, check_tensor
from torchops._harness import modes
from torchops._numerics import compute_dtype
from torchops.compat._densecrf_lattice import as_tensor, build
from torchops.compat._forks import safe_after_fork
from torchops.compat._numbers import checked_sigmas
from torchops.lattice import check_limits, filter_on

__all__ = ["DenseCRFLoss", "bilateralfilter", "bilateralfilter_batch"]


def _filter(images: Tensor, values: Tensor, sigma_rgb: float, sigma_xy: float) -> Tensor:
    height, width = images.shape[2:]
    # Rounded to float32 as in rloss, whatever the images hold.
    sigmas = torch.tensor([sigma_xy, sigma_rgb], dtype=torch.float32, device="cpu")
    rows, columns = (torch.arange(n, dtype=torch.float32, device="cpu") for n in (height, width))
    grid = torch.stack(torch.meshgrid(columns / sigmas[0], rows / sigmas[0], indexing="xy"))
    colors = images / sigmas[1]
    features = torch.cat([grid.to(images).expand(len(images), -1, -1, -1), colors], dim=1)
    return filter_on(build("(xy, images) over their sigmas", features), values)


def _unflattened(name: str, array: Any, shape: tuple[int, ...]) -> Tensor:
    values = as_tensor(name, array)
    if values.numel() != math.prod(shape):
        raise ValueError(
            f"{name} must have {' x '.join(map(str, shape))} values, got {values.numel()}"
        )
    return values.view(shape)


def _image_channels(images: Any, pixels: int) -> int:
    size = math.prod(np.shape(images))
    if size == pixels == 0:
        return 1
    if size == 0 or pixels == 0 or size % pixels:
        raise ValueError(
            f"images must have N x H x W = {pixels} values for each channel, got {size} in all"
        )
    return size // pixels


@safe_after_fork
def bilateralfilter_batch(
    images: Any,
    ins: Any,
    outs: Any,
    N: int,
    K: int,
    H: int,
    W: int,
    sigmargb: float,
    sigmaxy: float,
) -> None:
    """Writes the unnormalised filter of ``ins`` over x, y and the colours into ``outs``.

    ``images`` is a flat ``(N, G, H, W)`` array, whose size gives G: 3 for RGB, or 1 for grey.
    ``ins`` and ``outs`` are flat ``(N, K, H, W)``.

    Raises:
        TypeError: ``outs`` is not a writeable float array.
        ValueError: an array's size is wrong, or a sigma is not positive.

    Examples:
        >>> images, ins, outs = np.zeros(2 * 3 * 16), np.ones(2 * 16), np.zeros(2 * 16)
        >>> bilateralfilter_batch(images, ins, outs, 2, 1, 4, 4, 15, 100)
        >>> bool(outs.min() > 1)
        True
    """
    shape = tuple(
        check_count(name, size, 0) for name, size in zip("NKHW", (N, K, H, W), strict=True)
    )
    batch, _, height, width = shape
    channels = _image_channels(images, batch * height * width)
    check_limits("(xy, images)", (batch, 2 + channels, height, width))
    guide = _unflattened("images", images, (batch, channels, height, width))
    values = _unflattened("ins", ins, shape)
    if not (isinstance(outs, np.ndarray) and outs.flags.writeable and outs.dtype.kind == "f"):
        raise TypeError("outs must be a writeable float array")
    if outs.size != values.numel():
        raise ValueError(f"outs must have as many values as ins, {values.numel()}, got {outs.size}")
    sigma_rgb = float(checked_sigmas("sigmargb", sigmargb, 1)[0])
    sigma_xy = float(checked_sigmas("sigmaxy", sigmaxy, 1)[0])
    outs[...] = _filter(guide, values, sigma_rgb, sigma_xy).numpy().reshape(outs.shape)


def bilateralfilter(
    image: Any, in_: Any, out: Any, H: int, W: int, sigmargb: float, sigmaxy: float
) -> None:
    """`bilateralfilter_batch` for one image; the size of ``in_`` gives its channel count.

    ``image`` is a flat ``(G, H, W)`` array, ``in_`` and ``out`` are flat ``(K, H, W)``, and the
    errors are that function's.

    Examples:
        >>> out = np.zeros(16)
        >>> bilateralfilter(np.zeros(3 * 16), np.ones(16), out, 4, 4, 15, 100)
        >>> bool(out.min() > 1)
        True
    """
    channels = np.size(in_) // (check_count("H", H, 1) * check_count("W", W, 1))
    bilateralfilter_batch(image, in_, out, 1, channels, H, W, sigmargb, sigmaxy)


class DenseCRFLoss(nn.Module):
    """rloss's loss, ``-weight * sum(S * K(S)) / N``, of shape ``(1,)``.

    ``forward(images, segmentations, ROIs)`` takes ``(N, G, H, W)`` images in 0..255,
    ``(N, K, H, W)`` probabilities and ``(N, H, W)`` regions of interest. It runs on the
    probabilities' device, and only they get a gradient.

    Raises:
        TypeError: an input is not a tensor of such numbers.
        ValueError: the shapes differ, ``weight`` is not finite, or a sigma or ``scale_factor`` is
            not positive.

    Examples:
        >>> from torchops.compat import rloss
        >>> loss = rloss.DenseCRFLoss(2e-9, sigma_rgb=15, sigma_xy=100, scale_factor=0.5)
        >>> loss(torch.rand(2, 3, 8, 8) * 255, torch.rand(2, 4, 8, 8), torch.ones(2, 8, 8)).shape
        torch.Size([1])
    """

    def __init__(
        self, weight: float, sigma_rgb: float, sigma_xy: float, scale_factor: float
    ) -> None:
        super().__init__()
        for name, value in (
            ("sigma_rgb", sigma_rgb),
            ("sigma_xy", sigma_xy),
            ("scale_factor", scale_factor),
        ):
            if not check_number(name, value) > 0:
                raise ValueError(f"{name} must be positive, got {value}")
        check_factor("scale_factor", scale_factor)
        if isinstance(weight, Tensor):
            check_tensor("weight", weight, IMAGE_DTYPES)
        else:
            check_factor("weight", weight)
        self.weight = weight
        self.sigma_rgb = sigma_rgb
        self.sigma_xy = sigma_xy
        self.scale_factor = scale_factor

    def forward(self, images: Tensor, segmentations: Tensor, ROIs: Tensor) -> Tensor:
        check_tensor("images", images, IMAGE_DTYPES)
        check_tensor("segmentations", segmentations)
        check_tensor("ROIs", ROIs, (*IMAGE_DTYPES, torch.bool))
        expected = (*segmentations.shape[:1], *segmentations.shape[2:])
        if (
            segmentations.dim() != 4
            or ROIs.shape != expected
            or (*images.shape[:1], *images.shape[2:]) != expected
        ):
            raise ValueError(
                "images, segmentations and ROIs must be (N, G, H, W), (N, K, H, W) and (N, H, W), "
                f"got {tuple(images.shape)}, {tuple(segmentations.shape)} and {tuple(ROIs.shape)}"
            )
        if images.shape[1] == 0 or segmentations.shape[1] == 0:
            raise ValueError(
                "images and segmentations must have at least one channel, got shapes "
                f"{tuple(images.shape)} and {tuple(segmentations.shape)}"
            )
        modes.fix_in_trace(images, axes=range(4))
        size = [int(length * self.scale_factor) for length in images.shape[2:]]
        if min(size) < 1:
            raise ValueError(
                f"scale_factor={self.scale_factor} leaves no pixel of images of shape "
                f"{tuple(images.shape)}"
            )
        check_limits("(xy, images)", (len(images), 2 + images.shape[1], *size))
        values = segmentations.to(compute_dtype(segmentations))
        guide, regions = (
            F.interpolate(tensor.detach().to(values), scale_factor=self.scale_factor)
            for tensor in (images, ROIs.unsqueeze(1))
        )
        values = F.interpolate(values, scale_factor=self.scale_factor, mode="bilinear") * regions
        filtered = _filter(guide, values, self.sigma_rgb, self.sigma_xy * self.scale_factor)
        return (-self.weight * (values * filtered).sum() / max(len(values), 1)).reshape(1)

    def extra_repr(self) -> str:
        names = ("weight", "sigma_rgb", "sigma_xy", "scale_factor")
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)
