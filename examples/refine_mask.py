"""Refines a coarse mask, or boxes, so that it follows the edges of a photo.

The CRF is tuned on the left half of a right mask, and scored on the other half.
"""

import argparse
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
    """A watershed segmentation of the sample photo as its right mask, and a loose box per coin."""
    grey = photo[0, 0].numpy() * 255
    markers = np.select([grey < 30, grey > 150], [1, 2])
    coins = ndimage.binary_fill_holes(segmentation.watershed(filters.sobel(grey), markers) == 2)
    coins = ndimage.binary_opening(coins, iterations=3)
    slices = ndimage.find_objects(ndimage.label(coins)[0])
    boxes = [(x.start - 3, y.start - 3, x.stop + 3, y.stop + 3) for y, x in slices]
    return torch.from_numpy(coins).long()[None], boxes


def fill_boxes(boxes: list[Box], size: torch.Size) -> Tensor:
    labels = torch.zeros(1, *size, dtype=torch.long)
    for left, top, right, bottom in boxes:
        labels[:, max(top, 0) : bottom, max(left, 0) : right] = 1
    return labels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--photo", type=Path, help="your own picture, with --truth, and --mask or --box"
    )
    coarse = parser.add_mutually_exclusive_group()
    coarse.add_argument("--mask", type=Path, help="a picture with one value or colour per class")
    coarse.add_argument(
        "--box", type=int, nargs=4, action="append", metavar=("LEFT", "TOP", "RIGHT", "BOTTOM")
    )
    parser.add_argument("--truth", type=Path, help="the right mask, with the same classes")
    parser.add_argument("--out", type=Path, default=Path("out/refine_mask.png"))
    options = parser.parse_args()
    if len({options.photo is None, options.truth is None, not (options.mask or options.box)}) > 1:
        parser.error("--photo, --truth, and --mask or --box go together")

    photo = load_photo(options.photo, "coins")
    truth, boxes = (load_labels(options.truth), options.box) if options.truth else find_coins(photo)
    labels = load_labels(options.mask) if options.mask else fill_boxes(boxes, photo.shape[2:])
    for mask in (labels, truth):
        if mask.shape[1:] != photo.shape[2:]:
            parser.error(f"the photo is {tuple(photo.shape[2:])}, a mask {tuple(mask.shape[1:])}")
    if not 0 < labels.max() == truth.max():
        parser.error("the two masks must have the same classes, and at least two")

    logits = torchops.logits_from_labels(labels, int(labels.max()) + 1)
    middle = photo.shape[3] // 2
    left_half = logits[..., :middle], photo[..., :middle], truth[..., :middle]
    crf = torchops.tune_dense_crf([left_half]).crf
    print(f"Tuned: {crf}")
    with torch.no_grad():
        refined = crf(logits, photo).argmax(1)

    panels = {}
    for name, result in (("Coarse", labels), ("Refined", refined)):
        found, right = result[..., middle:], truth[..., middle:]
        overlap = ((found == right) & (right > 0)).sum() / ((found > 0) | (right > 0)).sum()
        caption = f"{name}: IoU {overlap:.3f} on the right half"
        print(caption)
        panels[caption] = outline(photo, result)
    save_panels(panels, options.out)


if __name__ == "__main__":
    main()
