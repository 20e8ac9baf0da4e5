"""The manual's claims hold, and the example runs."""

import re
import runpy

import pytest

from tests.processes import ROOT, run_python
from torchops.caffe._layers.base import BUILT_IN

WITHOUT_NUMPY = """
import sys
sys.modules["numpy"] = sys.modules["google"] = None
import torch, torchops.caffe
net = torchops.caffe.load(*sys.argv[1:])
assert net(torch.zeros(1, 1, 8, 8))["prob"].shape == (1, 10)
assert "torch._dynamo" not in sys.modules and "sympy" not in sys.modules
"""


def test_the_manual_lists_every_type():
    table = (ROOT / "docs/caffe-layers.md").read_text(encoding="utf-8").split("\n\n")[2]
    assert sorted(re.findall(r"`([A-Z]\w+)`", table)) == sorted(BUILT_IN)


def test_a_model_runs_on_torch_alone():
    folder = ROOT / "examples" / "caffe_digits"
    run_python("-c", WITHOUT_NUMPY, folder / "deploy.prototxt", folder / "digits.caffemodel")


@pytest.mark.slow
def test_the_example_adapts_the_model_and_exports_it(tmp_path, capsys):
    pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    runpy.run_path(str(ROOT / "examples" / "fine_tune_caffe.py"))["main"](tmp_path / "digits.onnx")
    lines = capsys.readouterr().out.splitlines()
    clean, before, after, difference = (float(line.split()[-1].rstrip("%")) for line in lines)
    assert clean > 90
    assert after > max(before + 15, 85)
    assert difference < 1e-4
