"""Reading and writing the examples' pictures."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont, ImageOps
from skimage import data as samples
from torch import Tensor

CAPTION_HEIGHT = 28
GAP = 6
MAX_CLASSES = 64


def open_picture(path: Path) -> Image.Image:
    """The picture, upright. Exits with the reason if it cannot be read."""
    try:
        with Image.open(path) as picture:
            return ImageOps.exif_transpose(picture)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise SystemExit(f"cannot read {path} as a picture: {error}") from error


def load_photo(path: Path | None, sample: str) -> Tensor:
    """(1, 3, H, W) in 0..1: the file, or else one of scikit-image's sample photos."""
    if path is None:
        return from_pixels(np.atleast_3d(getattr(samples, sample)()) / 255).expand(1, 3, -1, -1)
    picture = open_picture(path)
    if picture.mode.startswith(("I", "F")):  # Grey in 16 bits or more, which `convert` would clip.
        grey = np.nan_to_num(np.asarray(picture, dtype=np.float64), posinf=0, neginf=0)
        low, high = min(grey.min(), 0), grey.max()
        return from_pixels(np.dstack([(grey - low) / (high - low or 1)] * 3))
    backdrop = Image.new("RGBA", picture.size, "white")
    flattened = Image.alpha_composite(backdrop, picture.convert("RGBA"))
    return from_pixels(np.asarray(flattened.convert("RGB")) / 255)


def load_labels(path: Path) -> Tensor:
    """(1, H, W) class numbers: one for each value or colour in the picture, in ascending order."""
    picture = open_picture(path)
    if path.suffix.lower() in (".jpg", ".jpeg"):  # Compression smears values, so only two survive.
        grey = np.asarray(picture.convert("L"), dtype=np.int64)
        return torch.from_numpy(grey > (grey.min() + grey.max()) / 2).long()[None]
    pixels = np.asarray(picture).reshape(picture.height * picture.width, -1)
    values, labels = np.unique(pixels, axis=0, return_inverse=True)
    if len(values) > MAX_CLASSES:
        raise SystemExit(f"{path} has {len(values)} different values, too many for a mask")
    return torch.from_numpy(labels).view(1, picture.height, picture.width)


def outline(photo: Tensor, labels: Tensor) -> Tensor:
    """The photo with the boundaries of (1, H, W) labels drawn on it."""
    values = labels[None].float()
    on_boundary = torch.max_pool2d(values, 3, 1, 1) != -torch.max_pool2d(-values, 3, 1, 1)
    return torch.where(on_boundary, torch.tensor([1.0, 0.8, 0.0]).view(3, 1, 1), photo)


def from_pixels(pixels: np.ndarray) -> Tensor:
    return torch.from_numpy(pixels).float().permute(2, 0, 1)[None].contiguous()


def save_panels(panels: Mapping[str, Tensor], path: Path) -> None:
    """Writes (1, 1 or 3, H, W) pictures in 0..1 side by side, each under its caption."""
    height, width = next(iter(panels.values())).shape[2:]
    size = (len(panels) * (width + GAP) - GAP, height + CAPTION_HEIGHT)
    sheet = Image.new("RGB", size, "white")
    for index, (caption, panel) in enumerate(panels.items()):
        pixels = (panel.detach()[0].expand(3, -1, -1).clamp(0, 1) * 255).round().byte()
        left = index * (width + GAP)
        sheet.paste(Image.fromarray(pixels.permute(1, 2, 0).cpu().numpy()), (left, CAPTION_HEIGHT))
        ImageDraw.Draw(sheet).text((left + 4, 4), caption, "black", ImageFont.load_default(17))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        sheet.save(path)
    except (OSError, ValueError) as error:
        raise SystemExit(f"cannot write {path}: {error}") from error
    print(f"Wrote {path}")
