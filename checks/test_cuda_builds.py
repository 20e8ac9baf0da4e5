"""The CUDA kernels with each toolkit, for every GPU, against the oldest torch. None needs a GPU.

Each takes several minutes. A toolkit that is not on the PATH comes from conda-forge.
"""

import platform
import sys

import pytest

from checks.commands import ROOT, run
from checks.environments import Environment, Torch
from tools.cuda_wheel import TOOLKITS, toolkit_environment
from tools.native_build import BUILD

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CUDA needs Linux")
each_toolkit = pytest.mark.parametrize("major", TOOLKITS, ids=lambda major: f"cuda-{major}")

# torch 2.11 is on PyPI only for CUDA 13, so that for CUDA 12 its oldest runtime stands in.
LOAD_WITH_CUDA_12 = """
import ctypes, glob, sysconfig, torch
site = sysconfig.get_path("purelib")
ctypes.CDLL(f"{site}/nvidia/cuda_runtime/lib/libcudart.so.12")
import torchops
assert "install the +cu13 wheel" in torchops.info()["cuda_reason"]
torch.ops.load_library(*glob.glob(f"{site}/torchops/_cuda*.so"))
assert "CUDA: registered" in torch._C._dispatch_dump("torchops::lattice_build")
"""


@pytest.fixture
def environment(major, pytestconfig, tmp_path, tmp_path_factory):
    """With torch 2.11 for CUDA 13, and that toolkit."""
    try:
        toolkit = toolkit_environment(major)
    except SystemExit as error:
        pytest.skip(str(error))
    environment = Environment(tmp_path / "environment")
    cache = pytestconfig.getoption("torch_cache") or tmp_path_factory.getbasetemp()
    environment.share(Torch("2.11.0", "cuda").fetch(cache, environment))
    environment.variables.pop("CUDA_HOME", None)
    environment.variables |= {n: toolkit[n] for n in ("PATH", "CUDA_HOME") if n in toolkit}
    environment.install("pip>=25.1")
    environment.install("--group", f"{ROOT / 'pyproject.toml'}:wheels")
    return environment


def run_tool(environment, name, *arguments):
    output = run(
        [environment.python, "-m", f"tools.{name}", *arguments], ROOT, environment.variables
    )
    print(output.splitlines()[-1])  # for -rA
    return output


@each_toolkit
def test_every_architecture_compiles_cleanly(major, environment):
    output = run_tool(environment, "compile_cuda", "--folder", BUILD / f"nvcc-{major}", "all")
    assert "no warnings and no spills" in output


@each_toolkit
def test_the_wheel(major, environment, tmp_path, pytestconfig):
    out = pytestconfig.getoption("keep_dist") or tmp_path
    run_tool(environment, "cuda_wheel", major, "--out", out)
    (wheel,) = out.glob(f"torchops-*+cu{major}-cp310-abi3-manylinux*_{platform.machine()}.whl")
    if major == "12":
        environment.install("--no-deps", wheel, "nvidia-cuda-runtime-cu12==12.6.77")
        environment.run("-c", LOAD_WITH_CUDA_12)
    with_cpu_torch = Environment(tmp_path / "cpu")
    cache = pytestconfig.getoption("torch_cache") or tmp_path
    with_cpu_torch.share(Torch("2.13.0", "cpu").fetch(cache, with_cpu_torch))
    with_cpu_torch.install("--no-deps", wheel)
    report = with_cpu_torch.probe()
    assert report["cpu"]
    assert "has no CUDA support" in report["cuda_reason"]
    assert not report["warnings_at_import"] + report["warnings_in_use"]
