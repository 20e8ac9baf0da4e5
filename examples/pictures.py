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
        return from_pixels(getattr(samples, sample)() / 255)
    picture = open_picture(path)
    if picture.mode.startswith(("I", "F")):  # Grey in 16 bits or more, which `convert` would clip.
        grey = np.nan_to_num(np.asarray(picture, dtype=np.float64), posinf=0, neginf=0)
        low, high = min(grey.min(), 0), grey.max()
        return from_pixels(np.dstack([(grey - low) / (high - low or 1)] * 3))
    backdrop = Image.new("RGBA", picture.size, "white")
    flattened = Image.alpha_composite(backdrop, picture.convert("RGBA"))
    return from_pixels(np.asarray(flattened.convert("RGB")) / 255)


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
