"""Trains a small network from a few scribbles, with and without the dense CRF loss.

It trains on the left half of one picture, and is scored on the right half.
"""

import argparse
from pathlib import Path

import torch
from cells import dice, load_cells, make_cells
from pictures import outline, save_panels
from scipy import ndimage
from torch import Tensor, nn

import torchops

UNLABELLED = 255
STROKE_LENGTH = 7


def scribble(labels: Tensor, strokes: int) -> Tensor:
    """Short level strokes well inside each class; all else is unlabelled."""
    scribbles = torch.full_like(labels, UNLABELLED)
    for label in (0, 1):
        inside = torch.from_numpy(ndimage.binary_erosion(labels[0] == label, iterations=2))
        starts = inside.nonzero()
        for row, column in starts[torch.randperm(len(starts))[:strokes]].tolist():
            span = slice(column, column + STROKE_LENGTH)
            scribbles[0, row, span] = torch.where(inside[row, span], label, UNLABELLED)
    return scribbles


def make_network() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 3, padding=1, padding_mode="replicate"), nn.ReLU()),
        *(nn.Conv2d(8, 8, 3, padding=2, dilation=2, padding_mode="replicate"), nn.ReLU()),
        nn.Conv2d(8, 2, 3, padding=1, padding_mode="replicate"),
    )


def train(image: Tensor, scribbles: Tensor, crf_weight: float, steps: int) -> nn.Module:
    network = make_network()
    optimizer = torch.optim.Adam(network.parameters(), lr=0.01)
    regularizer = torchops.ScaledCriterion(
        torchops.DenseCRFLoss(sigma_spatial=10, sigma_color=0.06)
    )
    for step in range(steps):
        logits = network(image - 0.5)
        loss = torchops.cross_entropy(logits, scribbles, ignore_index=UNLABELLED)
        if crf_weight:
            # One label everywhere satisfies the CRF, so the scribbles get a head start.
            regularizer.grad_scale = crf_weight * min(2 * step / steps, 1)
            loss = loss + regularizer(logits, image)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return network


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image", type=Path, help="your own grey picture")
    parser.add_argument("--mask", type=Path, help="its labels, to draw scribbles from and score on")
    parser.add_argument("--strokes", type=int, default=6, help="per class")
    parser.add_argument("--crf-weight", type=float, default=2.0)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("out/train_from_scribbles.png"))
    options = parser.parse_args()
    if (options.image is None) != (options.mask is None):
        parser.error("--image and --mask go together")
    if options.image:
        image, labels = load_cells(options.image, options.mask, axes=2)
    else:
        image, labels = make_cells((256, 512), noise=0.06, seed=0)
    half = image.shape[-1] // 2
    seen, unseen = image[..., :half], image[..., -half:]
    torch.manual_seed(options.seed)
    scribbles = scribble(labels[..., :half], options.strokes)
    print(f"Scribbles label {(scribbles != UNLABELLED).float().mean():.2%} of the training half")

    panels = {"Scribbles": outline(seen, scribbles)}
    for name, weight in (("Scribbles alone", 0.0), ("With the CRF loss", options.crf_weight)):
        torch.manual_seed(options.seed)
        predicted = train(seen, scribbles, weight, options.steps)(unseen - 0.5).argmax(1)
        caption = f"{name}: Dice {dice(predicted, labels[..., -half:]):.1f}"
        print(caption)
        panels[caption] = outline(unseen, predicted)
    save_panels(panels, options.out)


if __name__ == "__main__":
    main()
