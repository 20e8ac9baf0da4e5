"""The inputs and the true results that the direct sums' benchmarks share."""

import numpy as np
import torch
from lattice_cases import coordinates
from skimage import data as photos
from torch import Tensor

import torchops


def photo(name: str) -> Tensor:
    """(1, 1 or 3, H, W) in 0..1."""
    pixels = np.atleast_3d(getattr(photos, name)()) / 255
    return torch.from_numpy(pixels).float().permute(2, 0, 1)[None].contiguous()


def noisy(clean: Tensor) -> Tensor:
    return clean + 0.05 * torch.randn(clean.shape, generator=torch.Generator().manual_seed(0))


def true_filter(
    image: Tensor, sigma_spatial: Tensor | float, sigma_color: Tensor | float, every: int = 1
) -> Tensor:
    """The bilateral filter with no window, at one pixel in `every` on each axis."""
    pos = torch.cat([coordinates(*image.shape[2:]) / sigma_spatial, image / sigma_color], dim=1)
    query = None if every == 1 else pos[..., ::every, ::every]
    return torchops.gauss_transform(image, pos, True, query=query)


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual - expected).norm() / expected.norm())


def by_cdist(data: Tensor, pos: Tensor, chunk: int) -> Tensor:
    """`gauss_transform` of one item, as plain torch would do it."""
    points, values = pos[0].T.contiguous(), data[0].T.contiguous()
    sums = [
        torch.cdist(some, points).square_().div_(-2).exp_() @ values for some in points.split(chunk)
    ]
    return torch.cat(sums).T[None]
