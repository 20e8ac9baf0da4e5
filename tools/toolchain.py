"""Finds a C++ compiler and a CUDA toolkit that work, for setup.py."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
from torch.utils import cpp_extension

from tools.build_table import CUDA_ARCHITECTURES, NVCC_FLAGS

OLDEST_ARCHITECTURE = 7.0  # The kernels use `__match_any_sync` and `__grid_constant__`.
COMPILERS = ["c++", "g++", "clang++"]
# What the kernels need of the language and its library. It has none of their code, so that an
# error in them cannot pass for the lack of a compiler.
COMPILER_PROBE = """
#include <numbers>
#include <span>
#include <vector>
typedef float Floats __attribute__((vector_size(16)));
typedef int Integers __attribute__((vector_size(16)));
std::vector<Integers> probe(std::span<Floats> x) {
  const auto scale = []<class T>(T value) { return value * std::numbers::pi_v<float>; };
  return {__builtin_convertvector(x[0] > 0 ? scale(x[0]) : x[1], Integers)};
}
"""


def complaint(command: list[str], file_name: str, source: str) -> str | None:
    """The line that best says why `command` fails on a small source file, if it does."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, file_name)
        path.write_text(source)
        command = [*command, str(path), "-o", str(path.with_suffix(".out"))]
        try:
            result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        except OSError as error:
            return error.strerror
    if result.returncode == 0:
        return None
    lines = result.stderr.replace(folder + os.sep, "").splitlines()
    lines = lines or [f"exit status {result.returncode}"]
    return next((line for line in lines if "error" in line), lines[0]).strip()


def compiler_complaint(compiler: str) -> str | None:
    command = [*shlex.split(compiler), "-std=c++20", "-fPIC", "-shared"]
    # The user's flags may be what makes a compiler work. If they break one, the build says so.
    flags = [os.environ.get(name, "") for name in ("CPPFLAGS", "CXXFLAGS", "LDFLAGS")]
    problem = complaint([*command, *shlex.split(" ".join(flags))], "probe.cpp", COMPILER_PROBE)
    if problem and any(flags) and not complaint(command, "probe.cpp", COMPILER_PROBE):
        return None
    return problem


def configure_compiler() -> str | None:
    """Points the build at a compiler that can build the kernels, or returns why there is none."""
    if sys.platform == "win32":
        return "MSVC, which torch builds with on Windows, lacks GCC's vector extensions"
    names = [os.environ["CXX"]] if os.environ.get("CXX", "").strip() else COMPILERS
    problems = []
    for name in (name for name in names if shutil.which(shlex.split(name)[0])):
        if problem := compiler_complaint(name):
            problems.append(f"{name} is not a working C++20 compiler: {problem}")
            continue
        # Otherwise torch compiles with c++, and setuptools links with whatever built Python.
        os.environ["CXX"] = name
        if sys.platform == "darwin":  # A universal Python would also ask for the other machine.
            os.environ.setdefault("ARCHFLAGS", f"-arch {platform.machine()}")
        return None
    return (
        problems[0]
        if problems
        else f"no C++ compiler was found at build time (tried {', '.join(names)})"
    )


def find_toolkit() -> tuple[Path, str] | None:
    """The CUDA toolkit's folder and version. nvcc is asked, as it may be a wrapper script."""
    home = os.environ.get("CUDA_HOME") or cpp_extension.CUDA_HOME  # A CPU torch ignores it.
    nvcc = shutil.which("nvcc", path=f"{home}/bin" if home else None) or shutil.which("nvcc")
    if nvcc is None:
        return None
    dry_run = subprocess.run([nvcc, "--dryrun", "-c", "none.cu"], capture_output=True, text=True)
    banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True)
    version = re.search(r"release (\d+\.\d+)", banner.stdout)
    if version is None:
        return None
    # Not its TOP: conda's is a subfolder, whose link to nvcc finds no headers.
    here = re.search(r"^#\$ _HERE_=(.+)$", dry_run.stderr, re.MULTILINE)
    return (Path(here[1]).resolve() if here else Path(nvcc).parent).parent, version[1]


def nvcc_complaint(home: Path) -> str | None:
    """Why nvcc cannot compile even an empty kernel: most often, it rejects the host compiler."""
    host_compiler = ["-ccbin", os.environ["CC"]] if "CC" in os.environ else []  # As torch does.
    command = [str(home / "bin" / "nvcc"), *NVCC_FLAGS, *host_compiler, "-c"]
    return complaint(command, "probe.cu", "__global__ void probe() {}\n")


def _number(architecture: str) -> float:
    return float(architecture.removesuffix("+PTX").rstrip("af"))


def default_architectures(home: Path) -> list[str]:
    """The usual GPUs and the visible ones, as far as the toolkit knows them; PTX for later ones."""
    wanted = set(CUDA_ARCHITECTURES)
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        wanted.add("{}.{}".format(*torch.cuda.get_device_capability(index)))
    known = subprocess.check_output([home / "bin" / "nvcc", "--list-gpu-code"], text=True).split()
    *older, newest = sorted((n for n in wanted if f"sm_{n.replace('.', '')}" in known), key=_number)
    return [*older, f"{newest}+PTX"]


def listed_architectures() -> list[str]:
    """Those of TORCH_CUDA_ARCH_LIST, with "Ampere", "native" and the like spelt out by torch."""
    if os.environ["TORCH_CUDA_ARCH_LIST"] == "native" and not torch.cuda.is_available():
        return []
    flags = " ".join(cpp_extension._get_cuda_arch_flags())
    names = [
        f"{major}.{minor}" + "+PTX" * (f"code=compute_{major}{minor} " in f"{flags} ")
        for major, minor in re.findall(r"code=sm_(\d+)(\d[af]?)", flags)
    ]
    return sorted(names, key=_number)


class Cuda(NamedTuple):
    """What the CUDA kernels are built with and for, or else why they cannot be."""

    reason: str | None
    version: str | None = None
    architectures: list[str] | None = None


def configure_cuda(major: str | None = None) -> Cuda:
    """Points torch at a toolkit of that `major` version, which by default is torch's own."""
    if major is None and torch.version.cuda is None:
        return Cuda(f"built against torch {torch.__version__}, which has no CUDA support")
    toolkit = find_toolkit()
    if toolkit is None:
        return Cuda("no CUDA toolkit (nvcc) was found at build time")
    home, version = toolkit
    if version.split(".")[0] != (major or str(torch.version.cuda).split(".")[0]):
        other = f"not {major}" if major else f"but torch was built for CUDA {torch.version.cuda}"
        return Cuda(f"the CUDA toolkit is {version}, {other}")
    if problem := nvcc_complaint(home):
        return Cuda(f"nvcc {version} does not work here: {problem}")
    asked = os.environ.get("TORCH_CUDA_ARCH_LIST")
    names = listed_architectures() if asked else default_architectures(home)
    names = [name for name in names if _number(name) >= OLDEST_ARCHITECTURE]
    if not names:
        return Cuda(f"TORCH_CUDA_ARCH_LIST={asked} names no GPU of {OLDEST_ARCHITECTURE} or later")
    cpp_extension.CUDA_HOME = str(home)
    if major:  # torch would refuse another version than its own, which the library does not use.
        torch.version.cuda = version
    return Cuda(None, version, names)
