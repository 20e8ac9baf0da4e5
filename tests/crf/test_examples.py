import re

import numpy as np
import pytest
import torch
from PIL import Image

from examples.pictures import load_labels
from tests.processes import run_python


def scores(script, tmp_path, *arguments):
    output = run_python(f"examples/{script}.py", "--out", tmp_path / "out.png", *arguments).stdout
    assert (tmp_path / "out.png").exists()
    return [float(score) for score in re.findall(r"(?:IoU|Dice) ([\d.]+)", output)]


@pytest.mark.slow
def test_refining_boxes(tmp_path):
    coarse, refined = scores("refine_mask", tmp_path)
    assert refined > coarse + 0.2


@pytest.mark.slow
def test_the_loss_helps_scribbles(tmp_path):
    alone, with_loss = scores("train_from_scribbles", tmp_path)
    assert with_loss > alone


@pytest.mark.slow
def test_tuning_beats_no_crf(tmp_path):
    none, tuned = scores("tune_crf_3d", tmp_path)
    assert tuned > none + 10


HALVES = np.repeat(np.array([[0, 1]], dtype=np.uint8), 8, axis=1).repeat(16, axis=0)


def with_palette():
    picture = Image.fromarray(HALVES)
    picture.putpalette([200, 0, 0, 0, 0, 90])
    return picture


@pytest.mark.parametrize(
    ("name", "picture"),
    [
        ("indices.png", Image.fromarray(HALVES)),
        ("bits.png", Image.fromarray(HALVES > 0)),
        ("deep.png", Image.fromarray(HALVES.astype(np.uint16) * 7 + 300)),
        ("palette.png", with_palette()),
        ("alpha.png", Image.fromarray(np.dstack([HALVES * 0] * 3 + [HALVES * 255]))),
        ("smeared.jpg", Image.fromarray(HALVES * 255).convert("RGB")),
    ],
)
def test_masks_of_every_kind_read_alike(tmp_path, name, picture):
    picture.save(tmp_path / name)
    assert torch.equal(load_labels(tmp_path / name), torch.from_numpy(HALVES).long()[None])
