"""The examples run, and show what they say they show."""

import re
import runpy
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def percentages(name, capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / name), run_name="__main__")
    rows = capsys.readouterr().out.splitlines()[1:]
    return [[float(figure) for figure in re.findall(r"([\d.]+)%", row)] for row in rows]


def test_a_centre_loss_tightens_the_classes(capsys):
    baseline, fused, centred = percentages("centre_loss.py", capsys)
    assert fused == pytest.approx(baseline, abs=1)
    assert centred[0] > 95
    assert centred[1] < baseline[1] * 0.7


def test_gradient_reversal_helps_on_the_other_domain(capsys):
    baseline, adapted = percentages("gradient_reversal.py", capsys)
    assert adapted[0] > 90
    assert adapted[1] > baseline[1] + 15
