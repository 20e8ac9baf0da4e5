"""Runs the examples, and gathers the results that they print.

The nuclei are `nuclei/` in the folder that TORCHOPS_TEST_DATA names; without it, they are left out.
"""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from timing import print_table

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(script: str, *arguments: object) -> str:
    with tempfile.TemporaryDirectory() as folder:  # for the pictures
        command = [sys.executable, EXAMPLES / f"{script}.py", *map(str, arguments)]
        return subprocess.check_output(command, cwd=folder, text=True)


def picture_rows() -> Iterator[list[object]]:
    errors = re.findall(r"error ([\d.]+)", run("upsample_depth"))
    yield ["`upsample_depth.py`: mean error in disparity, bilinear and guided", *errors[-2:]]
    decibels = re.findall(r"([\d.]+) dB", run("learn_denoiser"))
    yield ["`learn_denoiser.py`: PSNR on an unseen photo", *decibels[1:]]
    overlaps = re.findall(r"IoU ([\d.]+)", run("refine_mask"))
    yield ["`refine_mask.py`: IoU with a watershed of coins, on the unseen half", *overlaps]


def data_sets(image: str, mask: str) -> Iterator[tuple[str, list[object]]]:
    yield "Made-up cells", []
    if root := os.environ.get("TORCHOPS_TEST_DATA"):
        folder = Path(root, "nuclei").resolve()
        yield "Nuclei", ["--image", folder / image, "--mask", folder / mask]


def dice(script: str, *arguments: object) -> list[str]:
    return re.findall(r"Dice ([\d.]+)", run(script, *arguments))


def scribble_rows() -> Iterator[list[object]]:
    for name, files in data_sets("img2d.tif", "mask2d.tif"):
        by_seed = [dice("train_from_scribbles", "--seed", seed, *files) for seed in range(3)]
        yield [name, *(", ".join(scores) for scores in zip(*by_seed, strict=True))]


def volume_rows() -> Iterator[list[object]]:
    for name, files in data_sets("img3d.tif", "mask3d.tif"):
        yield [name, *dice("tune_crf_3d", *files)]


if __name__ == "__main__":
    print_table("Pictures", ["", "Before", "After"], picture_rows())
    header = ["Scribbles, seeds 0 to 2", "Scribbles alone", "With the CRF loss"]
    print_table("Scribbles", header, scribble_rows())
    print_table("Volumes", ["3-D", "No CRF", "Tuned"], volume_rows())
