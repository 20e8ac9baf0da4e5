"""Which libraries setup.py decides to build, with shell scripts in the compilers' places."""

import contextlib
import json
import os
import platform
import re
import runpy
import sys
from types import SimpleNamespace

import pytest
import setuptools
import torch
from torch.utils import cpp_extension

from tools.build_table import INSTRUCTION_SETS, NVCC_FLAGS, RELEASE_FLAGS
from tools.native_build import ROOT

NVCC = """#!/bin/sh
case "$1" in
  --version) echo "Cuda compilation tools, release {version}, V{version}.88" ;;
  --dryrun) printf '#$ _HERE_={home}/bin\\n#$ TOP={home}/bin/../targets/x86_64-linux\\n' >&2 ;;
  --list-gpu-code) echo {codes} ;;
  *) {on_compile} ;;
esac
"""
CODES = {"12.4": [61, 70, 75, 80, 86, 89, 90], "12.8": [61, 70, 75, 80, 86, 89, 90, 100, 120]}
REJECT_COMPILER = "printf 'In file:\\nerror: unsupported GNU version!\\n' >&2; exit 1"
TOO_OLD = "echo \"error: unrecognized command line option '-std=c++20'\" >&2; exit 1"
NO_DEVELOPER_TOOLS = "echo 'xcrun: error: invalid active developer path' >&2; exit 1"
WORKING = {"c++": "true"}


def write_script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


@pytest.fixture
def configure(tmp_path, monkeypatch):
    def configure(
        toolkit="13.0", torch_cuda="13.0", on_compile="true", compilers=WORKING, gpus=(), **switches
    ):
        home = tmp_path / "toolkit"
        codes = " ".join(f"sm_{code}" for code in CODES.get(toolkit, CODES["12.8"][2:]))
        # The one on the PATH is a wrapper that lies outside the toolkit.
        for nvcc in [home / "bin" / "nvcc", tmp_path / "nvcc"] if toolkit else []:
            write_script(
                nvcc, NVCC.format(version=toolkit, home=home, on_compile=on_compile, codes=codes)
            )
        for name, body in compilers.items():
            write_script(tmp_path / name, f"#!/bin/sh\n{body}\n")
        options = {}
        monkeypatch.chdir(ROOT)
        monkeypatch.setattr(sys, "path", list(sys.path))
        monkeypatch.setattr(os, "environ", {"PATH": str(tmp_path), **switches})
        monkeypatch.setattr(torch.version, "cuda", torch_cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(gpus))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
        monkeypatch.setattr(torch.cuda, "get_device_capability", gpus.__getitem__)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_120"])
        monkeypatch.setattr(cpp_extension, "CUDA_HOME", None)
        monkeypatch.setattr(setuptools, "setup", lambda **given: options.update(given))
        names = runpy.run_path("setup.py")
        return SimpleNamespace(
            libraries={each.name.removeprefix("torchops._") for each in options["ext_modules"]},
            reason=names["CUDA"].reason,
            architectures=" ".join(names["CUDA"].architectures or ()),
            cpu_reason=names["NO_CPU_REASON"],
            options=options,
        )

    return configure


def test_a_matching_toolkit_builds_cuda_without_a_gpu(configure, tmp_path):
    assert "cuda" in configure(toolkit="13.2").libraries
    assert str((tmp_path / "toolkit").resolve()) == cpp_extension.CUDA_HOME


@pytest.mark.parametrize(
    ("machine", "architectures"),
    [
        ({}, "7.5 8.0 9.0 10.0 12.0+PTX"),
        ({"toolkit": "12.4", "gpus": [(12, 0)]}, "7.5 8.0 9.0+PTX"),
        (
            {"toolkit": "12.8", "gpus": [(8, 9), (7, 0), (6, 1)]},
            "7.0 7.5 8.0 8.9 9.0 10.0 12.0+PTX",
        ),
        ({"TORCH_CUDA_ARCH_LIST": "8.9", "gpus": [(7, 5)]}, "8.9"),
        ({"TORCH_CUDA_ARCH_LIST": "6.1 Ampere;10.0;9.0a"}, "8.0 8.6+PTX 9.0a 10.0"),
        ({"TORCH_CUDA_ARCH_LIST": "native", "gpus": [(9, 0)]}, "9.0+PTX"),
    ],
)
def test_the_architectures(configure, machine, architectures):
    assert (
        configure(torch_cuda=machine.get("toolkit", "13.0"), **machine).architectures
        == architectures
    )


def test_nvcc_is_given_the_architectures(configure):
    cuda = configure(TORCH_CUDA_ARCH_LIST="7.5;12.0+PTX").options["ext_modules"][-1]
    assert [flag for flag in cuda.extra_compile_args["nvcc"] if "arch" in flag] == [
        "-gencode=arch=compute_75,code=sm_75",
        "-gencode=arch=compute_120,code=sm_120",
        "-gencode=arch=compute_120,code=compute_120",
    ]


@pytest.mark.parametrize("torch_cuda", [None, "13.0"])
def test_any_torch_builds_for_a_named_cuda(configure, torch_cuda):
    assert "cuda" in configure("12.8", torch_cuda, TORCHOPS_CUDA="12").libraries
    with pytest.raises(SystemExit, match=r"the CUDA toolkit is 12\.8, not 13"):
        configure("12.8", torch_cuda, TORCHOPS_CUDA="13")


OBSTACLES = pytest.mark.parametrize(
    ("machine", "reason"),
    [
        ({"torch_cuda": None}, "has no CUDA support"),
        ({"toolkit": None}, "no CUDA toolkit"),
        ({"toolkit": "12.8"}, "toolkit is 12.8, but torch was built for CUDA 13.0"),
        ({"TORCH_CUDA_ARCH_LIST": "native"}, "native names no GPU of 7.0 or later"),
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


def test_each_library_has_the_flags_of_the_table(configure, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    *cpu, cuda = (each.extra_compile_args for each in configure().options["ext_modules"])
    assert cpu == [RELEASE_FLAGS + flags for flags in INSTRUCTION_SETS.values()]
    assert set(cuda["cxx"]) >= set(RELEASE_FLAGS)
    assert set(cuda["nvcc"]) >= set(NVCC_FLAGS)


NO_COMPILER = pytest.mark.parametrize(
    ("machine", "reason"),
    [
        ({"compilers": {}}, "no C++ compiler was found"),
        ({"CXX": "g++-99"}, "(tried g++-99)"),
        ({"compilers": {"c++": TOO_OLD}}, "c++ is not a working C++20 compiler: error: unrecog"),
        ({"compilers": {"c++": NO_DEVELOPER_TOOLS}}, "invalid active developer path"),
        ({"compilers": {"c++": "exit 3"}}, "exit status 3"),
    ],
)


@NO_COMPILER
def test_without_a_compiler_nothing_is_built_and_the_reason_is_kept(configure, machine, reason):
    build = configure(**machine)
    assert not build.libraries
    assert reason in build.cpu_reason
    assert reason in build.reason


@NO_COMPILER
@pytest.mark.parametrize("demand", [{"TORCHOPS_CPU": "baseline"}, {"TORCHOPS_CUDA": "1"}])
def test_demanding_a_library_fails_without_a_compiler(configure, machine, reason, demand):
    with pytest.raises(SystemExit, match=re.escape(reason)):
        configure(**machine, **demand)


def test_windows_gets_the_plain_kernels(configure, monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    build = configure()
    assert not build.libraries
    assert "MSVC" in build.cpu_reason


def test_macos_builds_for_its_own_machine(configure, monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    assert configure(torch_cuda=None).libraries == {"cpu_baseline"}
    assert os.environ["ARCHFLAGS"] == "-arch arm64"


@pytest.mark.parametrize("others", [{}, {"c++": TOO_OLD, "g++": TOO_OLD}])
def test_the_first_compiler_that_works_both_compiles_and_links(configure, others):
    assert "cpu_baseline" in configure(compilers={**others, "clang++": "true"}).libraries
    assert os.environ["CXX"] == "clang++"


def test_the_users_compiler_may_have_a_launcher(configure):
    build = configure(compilers={"launch": '"$@"', "g++": "true"}, CXX="launch g++")
    assert "cpu_baseline" in build.libraries
    assert os.environ["CXX"] == "launch g++"


@pytest.mark.parametrize("statuses", [(0, 1), (1, 0)], ids=["needed", "breaking"])
def test_the_users_flags_never_hide_a_compiler(configure, statuses):
    compiler = 'case "$*" in *--special*) exit {} ;; *) exit {} ;; esac'.format(*statuses)
    assert "cpu_baseline" in configure(compilers={"c++": compiler}, CXXFLAGS="--special").libraries


def test_the_cpu_libraries_can_be_left_out(configure):
    build = configure(TORCHOPS_CPU="none")
    assert build.libraries == {"cuda"}
    assert "TORCHOPS_CPU=none" in build.cpu_reason


def test_an_old_torch_is_refused_by_name(configure, monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.9.1+cu128")
    with pytest.raises(SystemExit, match=r"needs torch 2\.11 or later, but this is 2\.9\.1"):
        configure()


@pytest.mark.parametrize(
    ("version", "has_wheel", "needed"),
    [("59.6.0", True, "64.0"), ("65.5.0", False, "70.1"), ("68.1.2", True, None)],
)
def test_setuptools_is_refused_only_if_it_cannot_do_the_job(
    configure, monkeypatch, version, has_wheel, needed
):
    monkeypatch.setattr(setuptools, "__version__", version)
    monkeypatch.setitem(
        sys.modules, "wheel", SimpleNamespace(__spec__="a spec") if has_wheel else None
    )
    refusal = pytest.raises(SystemExit, match=f"needs setuptools {needed} or later")
    with refusal if needed else contextlib.nullcontext():
        assert configure().libraries


@pytest.mark.parametrize("version", ["2.11.0a0+git1234", "2.100.0", "3.0.0.dev20270101+cpu"])
def test_a_later_torch_is_accepted(configure, monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", version)
    assert "cpu_baseline" in configure().libraries


def run_command(build, name, folder):
    """Runs one of setup.py's commands with `folder` as its build folder."""
    options = dict(build.options, packages=["torchops"], script_name="setup.py")
    command = options.pop("distclass")(options).get_command_obj(name)
    command.build_lib = str(folder)
    command.ensure_finalized()
    command.run()


def test_nothing_of_an_earlier_build_stays_for_the_wheel(configure, tmp_path):
    package = tmp_path / "lib" / "torchops"
    stale = [package / "_cpu_avx2.abi3.so", package / "removed" / "module.py"]
    for path in stale:
        write_script(path, "")
    build = configure(compilers={})
    for name in ("build_py", "build_ext"):
        run_command(build, name, package.parent)
    assert not any(path.exists() for path in stale)
    assert (package / "_native.py").exists()
    record = json.loads((package / "_build.json").read_text())
    assert (record["libraries"], record["no_cpu_reason"]) == ({}, build.cpu_reason)
    assert record["instruction_sets"] == list(INSTRUCTION_SETS)
