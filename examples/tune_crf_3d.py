"""Tunes a 3-D CRF on one labelled volume, and scores it on another.

The logits come from each voxel's own intensity. Your own volume is cut in two along its last axis.
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from cells import dice, load_cells, make_cells
from pictures import save_panels
from torch import Tensor, nn

import torchops


def fit_voxel_classifier(volume: Tensor, labels: Tensor) -> nn.Module:
    """Logistic regression on the intensity."""
    classifier = nn.Conv3d(1, 1, 1)
    optimizer = torch.optim.LBFGS(classifier.parameters(), line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimizer.zero_grad()
        loss = F.binary_cross_entropy_with_logits(classifier(volume)[:, 0], labels.float())
        loss.backward()
        return loss

    optimizer.step(closure)
    return classifier.requires_grad_(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image", type=Path, help="your own volume, such as a TIFF stack")
    parser.add_argument("--mask", type=Path, help="its labels")
    parser.add_argument("--out", type=Path, default=Path("out/tune_crf_3d.png"))
    options = parser.parse_args()
    if (options.image is None) != (options.mask is None):
        parser.error("--image and --mask go together")
    if options.image:
        volumes, labels = (t.chunk(2, -1) for t in load_cells(options.image, options.mask, axes=3))
    else:
        volumes, labels = zip(
            *(make_cells((32, 56, 56), 0.2, seed) for seed in (0, 1)), strict=True
        )

    torch.manual_seed(0)
    classifier = fit_voxel_classifier(volumes[0], labels[0])
    example = classifier(volumes[0]), volumes[0], labels[0]
    crf = torchops.tune_dense_crf([example], metric="dice").crf
    print(f"Tuned: {crf}")

    logits = classifier(volumes[1])
    with torch.no_grad():
        results = {"No CRF": logits, "Tuned": crf(logits, volumes[1])}
    panels = {"Middle slice": volumes[1], "Truth": labels[1][None]}
    for name, result in results.items():
        caption = f"{name}: Dice {dice(result[:, 0] > 0, labels[1]):.1f}"
        print(caption)
        panels[caption] = result > 0
    zoom = max(224 // logits.shape[-1], 1)
    middle = logits.shape[2] // 2
    save_panels(
        {
            name: F.interpolate(v[:, :, middle].float(), scale_factor=zoom)
            for name, v in panels.items()
        },
        options.out,
    )


if __name__ == "__main__":
    main()
