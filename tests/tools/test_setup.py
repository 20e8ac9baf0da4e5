"""Which libraries setup.py decides to build, with a shell script in nvcc's place."""

import os
import runpy
from types import SimpleNamespace

import pytest
import setuptools
import torch
from torch.utils import cpp_extension

from tools.native_build import LANGUAGE_FLAGS, ROOT

NVCC = """#!/bin/sh
case "$1" in
  --version) echo "Cuda compilation tools, release {version}, V{version}.88" ;;
  --dryrun) echo '#$ TOP={home}/bin/..' >&2 ;;
  *) {on_compile} ;;
esac
"""
REJECT_COMPILER = "printf 'In file:\\nerror: unsupported GNU version!\\n' >&2; exit 1"


@pytest.fixture
def configure(tmp_path, monkeypatch):
    def configure(toolkit="13.0", torch_cuda="13.0", on_compile="true", **switches):
        home = tmp_path / "toolkit"
        # The one on the PATH is a wrapper that lies outside the toolkit.
        for nvcc in [home / "bin" / "nvcc", tmp_path / "nvcc"] if toolkit else []:
            nvcc.parent.mkdir(parents=True, exist_ok=True)
            nvcc.write_text(NVCC.format(version=toolkit, home=home, on_compile=on_compile))
            nvcc.chmod(0o755)
        options = {}
        monkeypatch.chdir(ROOT)
        monkeypatch.setattr(os, "environ", {"PATH": str(tmp_path), **switches})
        monkeypatch.setattr(torch.version, "cuda", torch_cuda)
        monkeypatch.setattr(cpp_extension, "CUDA_HOME", None)
        monkeypatch.setattr(setuptools, "setup", lambda **given: options.update(given))
        names = runpy.run_path("setup.py")
        return SimpleNamespace(
            libraries={each.name.removeprefix("torchops._") for each in options["ext_modules"]},
            reason=names["NO_CUDA_REASON"],
            flags=names["COMMON_FLAGS"],
        )

    return configure


def test_a_matching_toolkit_builds_cuda_without_a_gpu(configure, tmp_path):
    assert "cuda" in configure(toolkit="13.2").libraries
    assert str((tmp_path / "toolkit").resolve()) == cpp_extension.CUDA_HOME
    assert os.environ["TORCH_CUDA_ARCH_LIST"] == "8.0;9.0+PTX"


def test_the_users_architectures_are_kept(configure):
    assert "cuda" in configure(TORCH_CUDA_ARCH_LIST="8.9").libraries
    assert os.environ["TORCH_CUDA_ARCH_LIST"] == "8.9"


OBSTACLES = pytest.mark.parametrize(
    ("machine", "reason"),
    [
        ({"torch_cuda": None}, "has no CUDA support"),
        ({"toolkit": None}, "no CUDA toolkit"),
        ({"toolkit": "12.8"}, "toolkit is 12.8, but torch was built for CUDA 13.0"),
        ({"on_compile": REJECT_COMPILER}, "error: unsupported GNU version"),
    ],
)


@OBSTACLES
def test_auto_falls_back_to_the_cpu_and_keeps_the_reason(configure, machine, reason):
    build = configure(**machine)
    assert "cuda" not in build.libraries
    assert reason in build.reason


@OBSTACLES
def test_demanding_cuda_fails_instead(configure, machine, reason):
    with pytest.raises(SystemExit, match=reason):
        configure(**machine, TORCHOPS_CUDA="1")


def test_switches_leave_libraries_out(configure):
    assert configure(TORCHOPS_CUDA="0", TORCHOPS_CPU="baseline").libraries == {"cpu_baseline"}


@pytest.mark.parametrize("switch", ["TORCHOPS_CUDA", "TORCHOPS_CPU"])
def test_an_unknown_value_is_refused(configure, switch):
    with pytest.raises(SystemExit, match=f"{switch} must"):
        configure(**{switch: "yes"})


def test_the_checks_compile_the_language_that_the_real_build_does(configure):
    assert set(LANGUAGE_FLAGS) <= set(configure().flags)
