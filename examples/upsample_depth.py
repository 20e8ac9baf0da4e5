"""Upsamples a coarse depth map with holes, guided by a photo, by reading the filter at queries."""

import argparse
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from pictures import from_pixels, load_photo, open_picture, save_panels
from skimage import data as samples
from torch import Tensor

import torchops

# Where the nearby samples of a like colour weigh less than this, bilinear takes over.
FALLBACK_WEIGHT = 0.01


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


def bilinear(coarse: Tensor, factor: int, size: torch.Size) -> Tensor:
    """Interpolates between the samples that are not holes; NaN where all four are."""
    known = coarse.isfinite()
    stack = torch.cat([torch.where(known, coarse, 0), known.float()], dim=1)
    stack = F.pad(stack, (0, 1, 0, 1), mode="replicate")
    extent = [(length - 1) * factor + 1 for length in stack.shape[2:]]
    sums = F.interpolate(stack, extent, mode="bilinear", align_corners=True)
    return (sums[:, :1] / sums[:, 1:])[..., : size[0], : size[1]]


def guided(coarse: Tensor, photo: Tensor, factor: int, fallback: Tensor) -> Tensor:
    axes = [torch.arange(float(length)) for length in photo.shape[2:]]
    grid = torch.stack(torch.meshgrid(*axes, indexing="ij"))[None]
    query = torch.cat([grid / (0.5 * factor), photo / 0.1], dim=1)
    pos = query[..., ::factor, ::factor]
    with_ones = torch.cat([coarse, torch.ones_like(coarse)], dim=1)
    sums = torchops.permutohedral_filter(with_ones, pos, mask=coarse[:, 0].isfinite(), query=query)
    trust = FALLBACK_WEIGHT * fallback.isfinite()
    return (sums[:, :1] + trust * fallback.nan_to_num()) / (sums[:, 1:] + trust)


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
    coarse = truth[..., :: options.factor, :: options.factor]
    if not coarse.isfinite().any():
        parser.error("the depth has only holes")

    results = {"Bilinear": bilinear(coarse, options.factor, photo.shape[2:])}
    results["Guided"] = guided(coarse, photo, options.factor, results["Bilinear"])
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
