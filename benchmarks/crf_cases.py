"""The inputs that the CRF's benchmarks share."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from lattice_cases import ellipsoids, load_photo
from torch import Tensor

# smooth_sigma, smooth_weight, sigma_spatial, sigma_color, weight
DEEPLAB = 1, 3, 67, 3, 4
PYDENSECRF_EXAMPLE = 3, 3, 80, 13, 10
LOCAL = 1, 1, 5, 10, 3


@dataclass(frozen=True)
class Case:
    name: str
    classes: int = 21
    iterations: int = 5
    batch: int = 1
    parameters: tuple[int, ...] = DEEPLAB
    is_volume: bool = False

    def tensors(self) -> tuple[Tensor, Tensor]:
        """Logits that vary smoothly, as a net's do, and a uint8 image."""
        image = (ellipsoids() if self.is_volume else load_photo("astronaut")).clamp(0, 255).byte()
        image = image.repeat_interleave(self.batch, dim=0)
        shape = image.shape[2:]
        generator = torch.Generator().manual_seed(0)
        coarse = torch.randn(self.batch, self.classes, *[8] * len(shape), generator=generator)
        mode = "trilinear" if self.is_volume else "bilinear"
        return F.interpolate(2 * coarse, shape, mode=mode), image

    def options(self) -> dict[str, Any]:
        names = "smooth_sigma", "smooth_weight", "sigma_spatial", "sigma_color", "weight"
        return dict(zip(names, self.parameters, strict=True), iterations=self.iterations)


CASES = [
    Case("The defaults"),
    Case("pydensecrf's example values", parameters=PYDENSECRF_EXAMPLE),
    Case("2 classes", classes=2),
    Case("81 classes", classes=81),
    Case("171 classes", classes=171),
    Case("10 iterations", iterations=10),
    Case("A batch of 4", batch=4),
    Case("96³ volume, 4 classes", classes=4, parameters=LOCAL, is_volume=True),
]
