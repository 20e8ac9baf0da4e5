"""A process loads one set of CPU kernels, so the tests run again in one process for each other."""

import pytest
import torch

import torchops
from tests.processes import run_python
from tools.build_table import INSTRUCTION_SETS
from torchops import _native

KERNEL_TESTS = ["-m", "pytest", "-q", "-x", "--device=cpu", "-p", "no:cacheprovider", "-m"]
SMALL = "not slow and not compiles and not unemulated"
LARGE = "not slow and not compiles and unemulated"


@pytest.mark.parametrize(
    "marks",
    [pytest.param(SMALL, id="small"), pytest.param(LARGE, id="large", marks=pytest.mark.slow)],
)
@pytest.mark.parametrize("name", list(INSTRUCTION_SETS)[:-1])
def test_a_narrower_instruction_set(name, marks):
    order = list(INSTRUCTION_SETS)
    if order.index(name) >= order.index(torchops.info()["cpu"]):
        pytest.skip(f"this process already runs the widest kernels, {torchops.info()['cpu']}")
    capability = {"ATEN_CPU_CAPABILITY": "default" if name == "baseline" else name}
    assert f"cpu: {name}\n" in run_python("-m", "torchops", **capability).stdout
    assert " passed" in run_python(*KERNEL_TESTS, marks, **capability).stdout


@pytest.mark.parametrize(
    ("capability", "built", "loaded"),
    [
        ("AVX512", ["baseline", "avx2", "avx512"], "avx512"),
        ("AVX512", ["avx2", "baseline"], "avx2"),
        ("AVX2", ["avx512", "baseline"], "baseline"),
        ("AVX2", ["avx512"], None),
        ("DEFAULT", ["avx2"], None),
        ("SVE256", ["baseline"], "baseline"),
    ],
)
def test_the_widest_library_that_runs_is_loaded(monkeypatch, capability, built, loaded):
    monkeypatch.delenv("_TORCHOPS_CPU_LIBRARY", raising=False)
    monkeypatch.setitem(_native.build, "libraries", {f"cpu_{name}": name for name in built})
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    monkeypatch.setattr(torch.ops, "load_library", lambda path: None)
    assert _native._load_cpu().loaded == loaded


@pytest.mark.slow
def test_sixteen_lanes_on_any_cpu(tmp_path):
    if torchops.info()["cpu"] == "avx512":
        pytest.skip("this process already runs 16 lanes")
    run_python(
        *["setup.py", "build_ext", "--build-lib", tmp_path, "--build-temp", tmp_path],
        CPPFLAGS="-DTORCHOPS_VECTOR_BYTES=64",
        TORCHOPS_CPU="baseline",
        TORCHOPS_CUDA="0",
    )
    (library,) = tmp_path.glob("torchops/_cpu_baseline*")
    assert " passed" in run_python(*KERNEL_TESTS, SMALL, _TORCHOPS_CPU_LIBRARY=str(library)).stdout
