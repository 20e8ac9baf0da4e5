import re

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from examples.pictures import load_photo
from tests.processes import run_python


def figures(pattern, *arguments):
    return [float(figure) for figure in re.findall(pattern, run_python(*arguments).stdout)]


def test_the_demo_names_its_kernels_and_smooths(tmp_path):
    output = run_python("examples/smooth.py", "--out", tmp_path / "out.png").stdout
    assert re.search(r"in [\d.]+ ms, with (baseline|avx2|avx512|CUDA) kernels", output)
    sheet = np.asarray(Image.open(tmp_path / "out.png"), dtype=float)[-512:]
    before, after = (
        np.abs(np.diff(half, axis=1)).mean() for half in (sheet[:, :512], sheet[:, -512:])
    )
    assert 0.3 * before < after < 0.8 * before


@pytest.mark.slow
def test_guided_upsampling_beats_bilinear(tmp_path):
    bilinear, guided = figures(
        r"error ([\d.]+)", "examples/upsample_depth.py", "--out", tmp_path / "out.png"
    )
    assert guided < 0.8 * bilinear


@pytest.mark.slow
def test_learning_improves_the_denoiser(tmp_path):
    _, before, after = figures(
        r"([\d.]+) dB", "examples/learn_denoiser.py", "--out", tmp_path / "out.png"
    )
    assert after > before + 4


RAMP = np.arange(0, 256, 17, dtype=np.uint8).reshape(4, 4)


@pytest.mark.parametrize(
    ("name", "picture"),
    [
        *(
            (f"{mode}.png", Image.fromarray(RAMP).convert(mode))
            for mode in ("L", "LA", "P", "RGBA")
        ),
        ("deep.png", Image.fromarray(RAMP.astype(np.uint16) * 257)),
        ("float.tiff", Image.fromarray(RAMP.astype(np.float32))),
        ("print.tiff", Image.fromarray(RAMP).convert("CMYK")),
    ],
)
def test_pictures_of_every_kind_read_alike(tmp_path, name, picture):
    picture.save(tmp_path / name)
    assert_close(load_photo(tmp_path / name, ""), torch.from_numpy(RAMP).expand(1, 3, 4, 4) / 255)


def test_a_rotated_photo_is_read_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # the orientation: a quarter turn
    Image.new("RGB", (8, 4)).save(tmp_path / "photo.jpg", exif=exif)
    assert load_photo(tmp_path / "photo.jpg", "").shape == (1, 3, 8, 4)


def test_a_file_that_is_no_picture_is_named(tmp_path):
    (tmp_path / "notes.png").write_text("words")
    with pytest.raises(SystemExit, match=r"cannot read .*notes\.png"):
        load_photo(tmp_path / "notes.png", "")
