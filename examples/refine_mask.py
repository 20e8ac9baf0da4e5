"""Refines a coarse mask, or boxes, so that it follows the edges of a photo."""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from pictures import load_labels, load_photo, outline, save_panels
from scipy import ndimage
from skimage import filters, segmentation
from torch import Tensor

import torchops

Box = tuple[int, int, int, int]  # left, top, right, bottom


def find_coins(photo: Tensor) -> tuple[Tensor, list[Box]]:
    """A watershed segmentation of the sample photo to score against, and a loose box per coin."""
    grey = photo[0, 0].numpy() * 255
    markers = np.select([grey < 30, grey > 150], [1, 2])
    coins = ndimage.binary_fill_holes(segmentation.watershed(filters.sobel(grey), markers) == 2)
    coins = ndimage.binary_opening(coins, iterations=3)
    slices = ndimage.find_objects(ndimage.label(coins)[0])
    boxes = [(x.start - 3, y.start - 3, x.stop + 3, y.stop + 3) for y, x in slices]
    return torch.from_numpy(coins)[None], boxes


def fill_boxes(boxes: list[Box], size: torch.Size) -> Tensor:
    labels = torch.zeros(1, *size, dtype=torch.long)
    for left, top, right, bottom in boxes:
        labels[:, max(top, 0) : bottom, max(left, 0) : right] = 1
    return labels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photo", type=Path, help="your own picture, with --mask or --box")
    coarse = parser.add_mutually_exclusive_group()
    coarse.add_argument("--mask", type=Path, help="a picture with one value or colour per class")
    coarse.add_argument(
        "--box", type=int, nargs=4, action="append", metavar=("LEFT", "TOP", "RIGHT", "BOTTOM")
    )
    parser.add_argument("--sigma-spatial", type=float, default=20, help="in pixels")
    parser.add_argument("--sigma-color", type=float, default=0.05, help="for colours in 0..1")
    parser.add_argument("--out", type=Path, default=Path("out/refine_mask.png"))
    options = parser.parse_args()
    if (options.photo is None) != (options.mask is None and options.box is None):
        parser.error("--photo goes with --mask or --box")

    photo = load_photo(options.photo, "coins")
    reference, boxes = find_coins(photo) if options.photo is None else (None, options.box)
    labels = load_labels(options.mask) if options.mask else fill_boxes(boxes, photo.shape[2:])
    if labels.shape[1:] != photo.shape[2:]:
        parser.error(f"the photo is {tuple(photo.shape[2:])}, the mask {tuple(labels.shape[1:])}")
    if labels.min() == labels.max():
        parser.error("the mask or the boxes must leave at least two classes")

    start = time.perf_counter()
    logits = torchops.logits_from_labels(labels, int(labels.max()) + 1)
    refined = torchops.dense_crf(
        logits, photo, sigma_spatial=options.sigma_spatial, sigma_color=options.sigma_color
    ).argmax(1)
    milliseconds = (time.perf_counter() - start) * 1e3
    print(
        f"Changed {(refined != labels).float().mean():.1%} of the pixels in {milliseconds:.0f} ms"
    )

    panels = {}
    for name, result in (("Coarse", labels), ("Refined", refined)):
        if reference is not None:
            overlap = (reference & (result > 0)).sum() / (reference | (result > 0)).sum()
            name = f"{name}: IoU {overlap:.3f} with a watershed"
            print(name)
        panels[name] = outline(photo, result)
    save_panels(panels, options.out)


if __name__ == "__main__":
    main()
