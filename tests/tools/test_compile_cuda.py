"""The nvcc check passes a clean kernel and refuses each kind of unclean one."""

import shutil

import pytest

from tools import compile_cuda
from tools.native_build import BuildError

pytestmark = pytest.mark.slow
needs_nvcc = pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs nvcc")

CLEAN = """namespace torchops { __global__ void reverse(float* x) {
  __shared__ float tile[64];
  tile[threadIdx.x] = x[threadIdx.x];
  __syncthreads();
  x[threadIdx.x] = tile[63 - threadIdx.x];
} }"""
SPILLING = """namespace torchops {
__global__ void __launch_bounds__(1024, 1) hoard(volatile float* x) {
  float kept[96];
  _Pragma("unroll") for (int i = 0; i < 96; ++i) kept[i] = x[i];
  _Pragma("unroll") for (int i = 0; i < 96; ++i) x[i] = kept[95 - i];
} }"""


@pytest.fixture
def compile_source(tmp_path):
    def compile_source(source):
        path = tmp_path / "c src" / "feature" / "cuda" / "kernel.cu"
        path.parent.mkdir(parents=True)
        path.write_text(source)
        return compile_cuda.compile_sources(tmp_path / "c src", tmp_path / "build")

    return compile_source


@needs_nvcc
def test_a_clean_kernel_passes_for_both_architectures(compile_source):
    kernels = compile_source(CLEAN)
    assert [(kernel.architecture, kernel.shared_bytes) for kernel in kernels] == [
        ("sm_75", 256),
        ("sm_90", 256),
    ]
    assert compile_cuda.find_problems(kernels) == []


@needs_nvcc
@pytest.mark.parametrize(
    ("source", "problem"),
    [(SPILLING, "register spill"), (CLEAN.replace("torchops", "other"), "outside namespace")],
    ids=["spill", "namespace"],
)
def test_problems_are_found(compile_source, source, problem):
    problems = compile_cuda.find_problems(compile_source(source))
    assert len(problems) == 2
    assert all(text.startswith(problem) for text in problems)


@needs_nvcc
@pytest.mark.parametrize(
    "source",
    ["__global__ void kernel() { int unused; }", "void launcher(int unused) {}"],
    ids=["device", "host"],
)
def test_warnings_are_errors(compile_source, capfd, source):
    with pytest.raises(BuildError):
        compile_source(source)
    assert "unused" in capfd.readouterr().out


def test_an_unreadable_log_is_not_taken_for_a_clean_one():
    with pytest.raises(BuildError, match="could not read"):
        compile_cuda.read_kernels("Compiling entry function in some new format")


def test_a_missing_nvcc_is_announced(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("sys.argv", ["compile_cuda"])
    assert compile_cuda.main() == 0
    assert "SKIPPED: nvcc" in capsys.readouterr().out
