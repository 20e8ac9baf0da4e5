"""Builds one native library per CPU instruction set, and one for CUDA.

Whole libraries, rather than one with several copies of each kernel, leave the linker no chance to
give baseline code the AVX copy of a shared inline function. docs/install.md lists the switches.
"""

import importlib.util
import json
import os
import platform
import sys
import sysconfig
from pathlib import Path
from typing import Any

import setuptools
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

sys.path.insert(0, str(Path(__file__).resolve().parent))  # pip leaves this folder off the path.

try:
    import torch
    from torch.utils import cpp_extension
except ModuleNotFoundError as error:
    raise SystemExit(
        f"Building torchops needs torch ({error}). Run `pip install torch setuptools ninja` first, "
        "or leave out --no-build-isolation."
    ) from error

from tools import build_table
from tools.toolchain import Cuda, configure_compiler, configure_cuda

SOURCE_ROOT = Path("csrc")
NAMED_CUDAS = ("12", "13")  # TORCHOPS_CUDA builds for one of these whatever torch is installed.


def require_version(package: Any, oldest: str) -> None:
    def release(version: str) -> list[int]:
        return [int(number) for number in version.split(".")[:2]]

    if release(package.__version__) < release(oldest):
        raise SystemExit(
            f"Building torchops needs {package.__name__} {oldest} or later, but this is "
            f"{package.__version__}. Run `pip install --upgrade {package.__name__}` first."
        )


def check_build_tools() -> None:
    """pip checks none of them under --no-build-isolation."""
    require_version(torch, "2.11")
    # An older one installs an empty package named UNKNOWN, or cannot make a wheel by itself.
    has_wheel = importlib.util.find_spec("wheel") is not None
    require_version(setuptools, "64.0" if has_wheel or "build_ext" in sys.argv else "70.1")


def extension_options(device: str) -> dict[str, Any]:
    return {
        "sources": [str(path) for path in build_table.library_sources(SOURCE_ROOT, device)],
        "include_dirs": [str(SOURCE_ROOT.resolve())],
        "depends": sorted(str(path) for path in SOURCE_ROOT.rglob("*.h")),
        "py_limited_api": True,
    }


def instruction_sets() -> list[str]:
    """The ones that TORCHOPS_CPU asks for."""
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    available = list(build_table.INSTRUCTION_SETS) if is_x86 else ["baseline"]
    switch = os.environ.get("TORCHOPS_CPU", ",".join(available))
    chosen = [] if switch == "none" else switch.split(",")
    if not set(chosen) <= set(available):
        raise SystemExit(f"TORCHOPS_CPU must list some of {available}, or be none, got {chosen}")
    return [name for name in available if name in chosen]


def why_no_cpu(no_compiler: str | None) -> str | None:
    if not instruction_sets():
        return "built with TORCHOPS_CPU=none"
    if no_compiler and "TORCHOPS_CPU" in os.environ:
        raise SystemExit(f"TORCHOPS_CPU is set, but {no_compiler}")
    return no_compiler


def plan_cuda(no_compiler: str | None) -> Cuda:
    switch = os.environ.get("TORCHOPS_CUDA", "auto")
    if switch not in ("auto", "0", "1", *NAMED_CUDAS):
        raise SystemExit(f"TORCHOPS_CUDA must be auto, 0, 1, 12 or 13, got {switch!r}")
    if switch == "0":
        return Cuda("built with TORCHOPS_CUDA=0")
    major = switch if switch in NAMED_CUDAS else None
    cuda = Cuda(no_compiler) if no_compiler else configure_cuda(major)
    if cuda.reason and switch != "auto":
        raise SystemExit(
            f"TORCHOPS_CUDA={switch}, but the CUDA kernels cannot be built: {cuda.reason}"
        )
    return cuda


def cpu_extension(instruction_set: str) -> Any:
    flags = [*build_table.RELEASE_FLAGS, *build_table.INSTRUCTION_SETS[instruction_set]]
    return cpp_extension.CppExtension(
        f"torchops._cpu_{instruction_set}", extra_compile_args=flags, **extension_options("cpu")
    )


def cuda_extension(architectures: list[str]) -> Any:
    flags = {
        "cxx": [*build_table.RELEASE_FLAGS, "-DUSE_CUDA"],
        "nvcc": [*build_table.NVCC_FLAGS, *build_table.gencode_flags(architectures), "--threads=2"],
    }
    extension = cpp_extension.CUDAExtension(
        "torchops._cuda", extra_compile_args=flags, **extension_options("cuda")
    )
    # libtorch brings the two along where the library is loaded, so any torch can build it.
    extension.libraries = [n for n in extension.libraries if n not in ("c10_cuda", "torch_cuda")]
    extension.extra_link_args += ["-Wl,--no-as-needed", "-ltorch"]
    return extension


check_build_tools()
NO_COMPILER_REASON = configure_compiler()
NO_CPU_REASON = why_no_cpu(NO_COMPILER_REASON)
CUDA = plan_cuda(NO_COMPILER_REASON)
EXTENSIONS = [] if NO_CPU_REASON else [cpu_extension(name) for name in instruction_sets()]
EXTENSIONS += [cuda_extension(CUDA.architectures)] if CUDA.architectures else []


class RecordBuild(build_ext):  # type: ignore[misc]
    """Writes the record that torchops/_native.py reads, also where there is nothing to compile."""

    def record_paths(self) -> tuple[Path, Path]:
        """Its place in the build folder, and among the sources."""
        return Path(self.build_lib, "torchops", "_build.json"), Path("torchops", "_build.json")

    def get_output_mapping(self) -> dict[str, str]:
        built, in_place = map(str, self.record_paths())
        return {**super().get_output_mapping(), **({built: in_place} if self.inplace else {})}

    def run(self) -> None:
        super().run()
        libraries = {
            extension.name.removeprefix("torchops._"): Path(
                self.get_ext_filename(extension.name)
            ).name
            for extension in EXTENSIONS
        }
        record = {
            "torch": torch.__version__,
            "instruction_sets": list(build_table.INSTRUCTION_SETS),
            "libraries": libraries,
            "cuda_version": CUDA.version,
            "cuda_architectures": CUDA.architectures,
            "no_cpu_reason": NO_CPU_REASON,
            "no_cuda_reason": CUDA.reason,
        }
        built, in_place = self.record_paths()
        path = in_place if self.inplace else built
        path.parent.mkdir(parents=True, exist_ok=True)
        # A build folder outlives a change of switches, and all that it holds goes into the wheel.
        for library in path.parent.glob("*.so"):
            if library.name not in libraries.values():
                library.unlink()
        path.write_text(json.dumps(record, indent=2))
        if NO_CPU_REASON:
            self.warn(f"torchops will use its slow plain-torch kernels: {NO_CPU_REASON}")


class BuildLibraries(RecordBuild, cpp_extension.BuildExtension):
    build_temp: str

    def get_ext_filename(self, name: str) -> str:
        # Not a module's name. A tool that imports every module would load each library over the
        # last, whether or not this CPU can run it.
        return os.path.join(*name.split(".")) + ".kernels.so"

    def build_extension(self, extension: Any) -> None:
        # The libraries share sources, so each needs its own folder of objects.
        shared = self.build_temp
        self.build_temp = os.path.join(shared, extension.name)
        try:
            super().build_extension(extension)
        except Exception as error:
            raise SystemExit(
                f"{extension.name} did not compile with {os.environ['CXX']}: {error}\n"
                "The compiler's messages are above. Set CXX to try another compiler, or "
                "TORCHOPS_CPU=none TORCHOPS_CUDA=0 to install only the slow plain-torch kernels."
            ) from error
        finally:
            self.build_temp = shared


class BuildModules(build_py):  # type: ignore[misc]
    def run(self) -> None:
        # A module that was removed since an earlier build would otherwise go into the wheel.
        for module in Path(self.build_lib, "torchops").rglob("*.py"):
            if not module.relative_to(self.build_lib).exists():
                module.unlink()
        super().run()


class PlatformDistribution(setuptools.Distribution):  # type: ignore[misc]
    def has_ext_modules(self) -> bool:
        """Runs build_ext even with no libraries, and keeps such a wheel from other platforms."""
        return True


# pip run by its path, in an environment that is not activated, leaves ninja off the PATH.
os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
# The libraries use nothing of Python's. Only a free-threaded Python has no tag that says so.
IS_FREE_THREADED = sysconfig.get_config_var("Py_GIL_DISABLED")
OPTIONS = {} if IS_FREE_THREADED else {"bdist_wheel": {"py_limited_api": "cp310"}}
if os.environ.get("TORCHOPS_CUDA") in NAMED_CUDAS:
    OPTIONS["egg_info"] = {"tag_build": f"+cu{os.environ['TORCHOPS_CUDA']}"}  # as torch's wheels

setuptools.setup(
    ext_modules=EXTENSIONS,
    distclass=PlatformDistribution,
    cmdclass={"build_ext": BuildLibraries if EXTENSIONS else RecordBuild, "build_py": BuildModules},
    options=OPTIONS,
)
