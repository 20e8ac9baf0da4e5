"""`tune_dense_crf`: what it gains on data that it has not seen, and how long it takes.

The nuclei are `nuclei/` in the folder that TORCHOPS_TEST_DATA names; without it, they are left out.
"""

import os
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from lattice_cases import load_photo
from skimage import data as photos
from skimage import io, segmentation
from timing import describe, print_table
from torch import Tensor

import torchops


def pooled(labels: Tensor, classes: int, factor: int) -> Tensor:
    """Logits that are right but coarse, as a network's are."""
    shape = labels.shape[1:]
    shares = F.one_hot(labels, classes).movedim(-1, 1).float()
    shares = F.interpolate(shares, [size // factor for size in shape], mode="area")
    mode = "bilinear" if len(shape) == 2 else "trilinear"
    return F.interpolate(shares, shape, mode=mode).clamp(min=0.01).log()


def data_sets() -> Iterator[tuple[str, Tensor, Tensor, tuple[int, ...]]]:
    """Each one's name, image, labels and pooling factors."""
    if root := os.environ.get("TORCHOPS_TEST_DATA"):
        for axes, factors in ((2, (8, 12, 16)), (3, (2, 4))):
            image, mask = (
                io.imread(Path(root, "nuclei", f"{name}{axes}d.tif")) for name in ("img", "mask")
            )
            labels = torch.from_numpy(mask != 0).long()[None]
            yield f"{axes}-D nuclei", torch.from_numpy(image)[None, None], labels, factors
    left, _, disparity = map(torch.from_numpy, photos.stereo_motorcycle())
    is_near = disparity.nan_to_num(posinf=0) > disparity[disparity.isfinite()].median()
    yield (
        "`stereo_motorcycle`, near and far",
        left.permute(2, 0, 1)[None],
        is_near.long()[None],
        (8, 16),
    )


def dice(scores: Tensor, labels: Tensor) -> float:
    found = scores.argmax(1)
    return float(200 * (found * labels).sum() / (found.sum() + labels.sum()))


def gain_rows() -> Iterator[list[object]]:
    for name, image, labels, factors in data_sets():
        for factor in factors:
            halves = list(
                zip(
                    *(x.chunk(2, -1) for x in (pooled(labels, 2, factor), image, labels)),
                    strict=True,
                )
            )
            cells = []
            for seen, (logits, other, truth) in (halves, halves[::-1]):
                crf = torchops.tune_dense_crf([seen], metric="dice", progress=False).crf
                before = dice(logits, truth)
                cells += [f"{before:.1f}", f"{dice(crf(logits, other), truth) - before:+.2f}"]
            yield [name, factor, *cells]


def time_row() -> list[object]:
    """The labels are superpixels of five photos and their mirror images, dealt into 21 classes."""
    examples = []
    for name in ("astronaut", "coffee", "chelsea", "rocket", "immunohistochemistry"):
        image = load_photo(name).byte()
        regions = segmentation.slic(image[0].numpy(), 40, compactness=5, channel_axis=0)
        labels = torch.from_numpy(regions)[None] % 21
        example = pooled(labels, 21, 16), image, labels
        examples += [example, tuple(tensor.flip(-1) for tensor in example)]
    start = time.perf_counter()
    _, score, baseline = torchops.tune_dense_crf(examples, progress=False)
    return [
        "Ten photos, 512 x 512, 21 classes",
        100 * baseline,
        100 * score,
        time.perf_counter() - start,
    ]


def main() -> None:
    torch.set_num_threads(2)
    warnings.filterwarnings("ignore", "A dense CRF does not help")
    print(describe("cpu"))
    header = ["Data", "Pooled by", "Right half: Dice", "Gain", "Left half: Dice", "Gain"]
    print_table("Gains", header, gain_rows())
    print_table("Time", ["", "mIoU with no CRF", "Tuned", "Seconds"], [time_row()])


if __name__ == "__main__":
    main()
