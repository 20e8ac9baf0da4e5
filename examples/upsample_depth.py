"""Upsamples a coarse depth map with holes, guided by a photo."""

import argparse
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from pictures import from_pixels, load_photo, open_picture, save_panels
from skimage import data as samples
from torch import Tensor

import torchops


def load_depth(path: Path) -> Tensor:
    """(1, 1, H, W), from a .npy array or a grey picture. Zeros count as holes."""
    if path.suffix.lower() == ".npy":
        try:
            values = np.load(path).squeeze().astype(np.float32)
        except (OSError, ValueError, EOFError) as error:
            raise SystemExit(f"cannot read {path} as an array: {error}") from error
    else:
        picture = open_picture(path)
        picture = picture.convert("RGB") if picture.mode == "P" else picture
        values = np.asarray(picture, dtype=np.float32)
    if values.ndim != 2:
        raise SystemExit(f"{path} must hold one depth per pixel, but has shape {values.shape}")
    depth = torch.from_numpy(values)[None, None]
    return depth.masked_fill(depth == 0, torch.inf)


def bilinear(coarse: Tensor, size: torch.Size) -> Tensor:
    """Interpolates between the samples that are not holes; NaN where all four are."""
    known = coarse.isfinite()
    sums = F.interpolate(torch.cat([coarse.where(known, 0), known], dim=1), size, mode="bilinear")
    return sums[:, :1] / sums[:, 1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photo", type=Path, help="your own picture")
    parser.add_argument("--depth", type=Path, help="its depth, of the same size: .npy or a picture")
    parser.add_argument("--factor", type=int, default=8, help="keeps one depth in this many a side")
    parser.add_argument("--out", type=Path, default=Path("out/upsample_depth.png"))
    options = parser.parse_args()
    if (options.photo is None) != (options.depth is None):
        parser.error("--photo and --depth go together")
    if options.factor < 1:
        parser.error("--factor must be at least 1")
    if options.photo is None:
        left, _, disparity = samples.stereo_motorcycle()
        photo, truth = from_pixels(left / 255), torch.from_numpy(disparity)[None, None]
    else:
        photo, truth = load_photo(options.photo, ""), load_depth(options.depth)
    if photo.shape[2:] != truth.shape[2:]:
        parser.error(f"the photo is {tuple(photo.shape[2:])}, the depth {tuple(truth.shape[2:])}")
    size = [max(length // options.factor, 1) for length in truth.shape[2:]]
    coarse = F.interpolate(truth, size, mode="nearest-exact")
    if not coarse.isfinite().any():
        parser.error("the depth has only holes")

    guided = torchops.bilateral_upsample(
        coarse,
        photo,
        sigma_spatial=0.4 * options.factor,
        sigma_color=0.1,
        mask=coarse[:, 0].isfinite(),
    )
    results = {"Bilinear": bilinear(coarse, photo.shape[2:]), "Guided": guided}
    scored = truth.isfinite() & results["Bilinear"].isfinite()
    low, high = truth[scored].min(), truth[scored].max()
    panels = {"Photo": photo}
    for name, depth in results.items():
        error = (depth - truth)[scored].abs().mean()
        print(f"{name}: mean absolute error {error:.3f}")
        panels[f"{name}, {options.factor}x: error {error:.3f}"] = depth
    panels["Truth"] = truth
    for name in list(panels)[1:]:
        panels[name] = ((panels[name] - low) / (high - low)).nan_to_num(posinf=0)
    save_panels(panels, options.out)


if __name__ == "__main__":
    main()
