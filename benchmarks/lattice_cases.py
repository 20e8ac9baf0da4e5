"""The inputs that the filter's benchmarks share."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from skimage import data as photos
from skimage import io, transform
from torch import Tensor


@dataclass(frozen=True)
class Case:
    name: str
    pos: Tensor
    channels: int

    def data(self) -> Tensor:
        """Probabilities, as a CRF would filter."""
        generator = torch.Generator().manual_seed(0)
        logits = torch.randn(1, self.channels, *self.pos.shape[2:], generator=generator)
        return logits.softmax(1)


def load_photo(name: str) -> Tensor:
    """(1, 3, 512, 512) in 0..255, from scikit-image's collection or from a file."""
    pixels = getattr(photos, name)() if name in dir(photos) else io.imread(name)
    pixels = np.atleast_3d(pixels)
    pixels = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., :1].repeat(3, axis=2)
    pixels = (transform.resize(pixels, (512, 512)) * 255).round()
    return torch.from_numpy(pixels).float().permute(2, 0, 1)[None].contiguous()


def coordinates(*shape: int) -> Tensor:
    """(1, len(shape), *shape), with x first."""
    axes = torch.meshgrid(*(torch.arange(float(length)) for length in shape), indexing="ij")
    return torch.stack(axes[::-1])[None]


def ellipsoids(size: int = 96) -> Tensor:
    """Nested ellipsoids at levels from 10 to 200, with noise of sigma 8."""
    centered = coordinates(size, size, size) / (size - 1) * 2 - 1
    radius = (centered / torch.tensor([0.9, 0.75, 0.6]).view(3, 1, 1, 1)).norm(dim=1, keepdim=True)
    shell = torch.bucketize(radius, torch.tensor([0.35, 0.7, 1.0]))
    noise = torch.randn(radius.shape, generator=torch.Generator().manual_seed(0))
    return torch.tensor([200.0, 130.0, 70.0, 10.0])[shell] + 8 * noise


def cases(photo: str = "astronaut") -> Iterator[Case]:
    image, xy = load_photo(photo), coordinates(512, 512)
    for name, pos in (
        ("xy/80, rgb/13", torch.cat([xy / 80, image / 13], dim=1)),
        ("xy/8, rgb/8", torch.cat([xy / 8, image / 8], dim=1)),
        ("xy/3", xy / 3),
    ):
        yield Case(name, pos, 3)
        yield Case(name, pos, 21)
    pos = torch.cat([coordinates(96, 96, 96) / 5, ellipsoids() / 10], dim=1)
    yield Case("96³, xyz/5, value/10", pos, 4)
