"""Labelled pictures and volumes of cells for the CRF's examples: made up, or the user's own."""

from pathlib import Path

import numpy as np
import torch
from scipy import ndimage
from skimage import io
from torch import Tensor


def make_cells(shape: tuple[int, ...], noise: float, seed: int) -> tuple[Tensor, Tensor]:
    """Bright blobs under uneven light: a (1, 1, *shape) image and its (1, *shape) labels."""
    random = np.random.default_rng(seed)

    def field(sigma: float) -> np.ndarray:
        values = ndimage.gaussian_filter(random.normal(size=shape), sigma, mode="wrap")
        return values / values.std()

    labels = field(4) > 0.6
    image = 0.3 + 0.35 * labels + 0.06 * field(12) + noise * random.normal(size=shape)
    return torch.from_numpy(image).float()[None, None], torch.from_numpy(labels).long()[None]


def load_cells(image_path: Path, mask_path: Path, axes: int) -> tuple[Tensor, Tensor]:
    """Grey files of one shape. The image is scaled to about 0..1, and any label but 0 is a cell."""
    try:
        image, mask = io.imread(image_path), io.imread(mask_path)
    except (OSError, ValueError, SyntaxError) as error:
        raise SystemExit(f"cannot read {image_path} and {mask_path}: {error}") from error
    if image.shape != mask.shape or image.ndim != axes:
        raise SystemExit(
            f"expected two grey arrays of one {axes}-D shape, got {image.shape} and {mask.shape}"
        )
    low, high = np.percentile(image.astype(float), [1, 99.8])
    scaled = torch.from_numpy((image - low) / (high - low or 1)).float()
    return scaled[None, None], torch.from_numpy(mask != 0).long()[None]


def dice(predicted: Tensor, labels: Tensor) -> float:
    """In per cent, for the cells."""
    return float(200 * (predicted * labels).sum() / (predicted.sum() + labels.sum()))
