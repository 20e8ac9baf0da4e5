"""Importing, reporting, and what happens when the native library is missing."""

import re

import torch

import torchops
from tests.processes import ROOT, run_python

MISSING_LIBRARY = {"_TORCHOPS_CPU_LIBRARY": str(ROOT / "no_such_library.so")}

IMPORT_THEN_COMPILE = """
import sys, torch
before = set(sys.modules)
import torchops
added = {name.split(".")[0] for name in set(sys.modules) - before}
assert added <= {"torchops", *sys.stdlib_module_names}, added
data, pos = torch.randn(2, 1, 2, 9).requires_grad_()
expected = torchops.permutohedral_filter(data, pos, True)
expected.sum().backward()
assert "torch._dynamo" not in sys.modules and "torch.utils.cpp_extension" not in sys.modules

def run(data, pos):
    return torchops.PermutohedralFunction.apply(data, pos, True)[0]

assert torch.equal(torch.compile(run, fullgraph=True, backend="aot_eager")(data, pos), expected)
"""

USE_THE_FALLBACK = """
import warnings, torch, torchops
warnings.simplefilter("always")
inputs = [torch.randn(2, 2, count, dtype=torch.float64, requires_grad=True) for count in (6, 6, 3)]
mask = torch.arange(12).view(2, 6) % 4 > 0

def run(data, pos, query):
    return torchops.permutohedral_filter(data, pos, True, mask=mask, query=query)

assert torch.autograd.gradcheck(run, inputs, fast_mode=True)
assert torch.autograd.gradgradcheck(run, inputs, fast_mode=True)
print(torchops.info()["cpu"], torchops.info()["cpu_reason"])
"""


def test_importing_needs_only_torch_and_leaves_the_compiler_for_later():
    run_python("-c", IMPORT_THEN_COMPILE)


def test_the_report_gives_a_reason_for_what_is_missing():
    report = torchops.info()
    assert report["torch"] == torch.__version__
    for device in ("cpu", "cuda"):
        assert (report[device] is None) == bool(report[f"{device}_reason"])


def test_without_the_library_plain_torch_serves_and_says_so_once():
    output = run_python("-c", USE_THE_FALLBACK, **MISSING_LIBRARY).stdout
    assert len(re.findall("slow plain-torch kernels on cpu: no_such_library.so", output)) == 1
    assert "None no_such_library.so did not load" in output


def test_without_the_library_the_tests_fail():
    result = run_python(
        "-m", "pytest", "tests/lattice/test_lattice.py", check=False, **MISSING_LIBRARY
    )
    assert result.returncode != 0
    assert "no native cpu kernels" in result.stdout
