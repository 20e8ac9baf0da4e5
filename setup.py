"""Builds one native library per CPU instruction set, and one for CUDA.

Whole libraries, rather than one with several copies of each kernel, leave the linker no chance to
give baseline code the AVX copy of a shared inline function. docs/install.md lists the switches.
"""

import importlib.util
import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

import setuptools
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

try:
    import torch
    from torch.utils import cpp_extension
except ModuleNotFoundError as error:
    raise SystemExit(
        f"Building torchops needs torch ({error}). Run `pip install torch setuptools ninja` first, "
        "or leave out --no-build-isolation."
    ) from error

SOURCE_ROOT = Path("csrc")
STABLE_ABI_VERSION = "0x020b000000000000"  # torch 2.11
DEFAULT_CUDA_ARCHITECTURES = "8.0;9.0+PTX"
COMMON_FLAGS = ["-O3", "-std=c++20", f"-DTORCH_TARGET_VERSION={STABLE_ABI_VERSION}"]
HOST_FLAGS = ["-g0", "-fvisibility=hidden", "-fno-math-errno", "-fno-wrapv", "-Wno-psabi"]
# GCC can rewrite a loop's addresses as offsets from null, conclude that the function's stores are
# unreachable, and drop every call to it. With g++ 12 that removed the float64 splat.
HOST_FLAGS += ["-fno-delete-null-pointer-checks"]
AVX2_FLAGS = ["-mavx2", "-mfma", "-mf16c"]
X86_FLAGS = {
    "avx2": AVX2_FLAGS,
    "avx512": [*AVX2_FLAGS, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"],
}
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


def sources(device: str) -> list[str]:
    """The bindings, each feature's device-independent code, and the kernels of one device."""
    patterns = ["*/*.cpp", f"*/{device}/*.cpp", f"*/{device}/*.cu"]
    return sorted(str(path) for pattern in patterns for path in SOURCE_ROOT.glob(pattern))


def shared_options() -> dict[str, Any]:
    return {
        "include_dirs": [str(SOURCE_ROOT.resolve())],
        "depends": sorted(str(path) for path in SOURCE_ROOT.rglob("*.h")),
        "py_limited_api": True,
    }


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


def instruction_sets() -> dict[str, list[str]]:
    """The ones that TORCHOPS_CPU asks for, with their flags."""
    available: dict[str, list[str]] = {"baseline": []}
    if platform.machine().lower() in ("x86_64", "amd64"):
        available |= X86_FLAGS
    switch = os.environ.get("TORCHOPS_CPU", ",".join(available))
    chosen = [] if switch == "none" else switch.split(",")
    if not set(chosen) <= set(available):
        raise SystemExit(
            f"TORCHOPS_CPU must list some of {list(available)}, or be none, got {chosen}"
        )
    return {name: available[name] for name in chosen}


def why_no_cpu(no_compiler: str | None) -> str | None:
    if not instruction_sets():
        return "built with TORCHOPS_CPU=none"
    if no_compiler and "TORCHOPS_CPU" in os.environ:
        raise SystemExit(f"TORCHOPS_CPU is set, but {no_compiler}")
    return no_compiler


def cpu_extensions() -> list[Any]:
    return [
        cpp_extension.CppExtension(
            f"torchops._cpu_{name}",
            sources("cpu"),
            extra_compile_args=[*COMMON_FLAGS, *HOST_FLAGS, *flags],
            **shared_options(),
        )
        for name, flags in instruction_sets().items()
    ]


def find_toolkit() -> tuple[Path, str] | None:
    """The CUDA toolkit's folder and version. nvcc is asked, as it may be a wrapper script."""
    home = cpp_extension.CUDA_HOME
    nvcc = shutil.which("nvcc", path=f"{home}/bin" if home else None) or shutil.which("nvcc")
    if nvcc is None:
        return None
    dry_run = subprocess.run([nvcc, "--dryrun", "-c", "none.cu"], capture_output=True, text=True)
    banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True)
    version = re.search(r"release (\d+\.\d+)", banner.stdout)
    if version is None:
        return None
    top = re.search(r"^#\$ TOP=(.+)$", dry_run.stderr, re.MULTILINE)
    return Path(top[1]).resolve() if top else Path(nvcc).parents[1], version[1]


def nvcc_complaint(home: Path) -> str | None:
    """Why nvcc cannot compile even an empty kernel: most often, it rejects the host compiler."""
    host_compiler = ["-ccbin", os.environ["CC"]] if "CC" in os.environ else []  # As torch does.
    command = [str(home / "bin" / "nvcc"), *COMMON_FLAGS, *host_compiler, "-c"]
    return complaint(command, "probe.cu", "__global__ void probe() {}\n")


def configure_cuda() -> str | None:
    """Points torch at the toolkit, or returns why the CUDA kernels cannot be built."""
    if torch.version.cuda is None:
        return f"built against torch {torch.__version__}, which has no CUDA support"
    toolkit = find_toolkit()
    if toolkit is None:
        return "no CUDA toolkit (nvcc) was found at build time"
    home, version = toolkit
    if version.split(".")[0] != torch.version.cuda.split(".")[0]:
        return f"the CUDA toolkit is {version}, but torch was built for CUDA {torch.version.cuda}"
    if problem := nvcc_complaint(home):
        return f"nvcc {version} does not work here: {problem}"
    cpp_extension.CUDA_HOME = str(home)
    if not os.environ.get("TORCH_CUDA_ARCH_LIST"):
        os.environ["TORCH_CUDA_ARCH_LIST"] = DEFAULT_CUDA_ARCHITECTURES
    return None


def why_no_cuda(no_compiler: str | None) -> str | None:
    switch = os.environ.get("TORCHOPS_CUDA", "auto")
    if switch not in ("auto", "0", "1"):
        raise SystemExit(f"TORCHOPS_CUDA must be auto, 0 or 1, got {switch!r}")
    reason = "built with TORCHOPS_CUDA=0" if switch == "0" else no_compiler or configure_cuda()
    if reason and switch == "1":
        raise SystemExit(f"TORCHOPS_CUDA=1, but the CUDA kernels cannot be built: {reason}")
    return reason


def cuda_extension() -> Any:
    flags = [*COMMON_FLAGS, "-DUSE_CUDA"]
    nvcc_flags = [*flags, "--threads=2", "-Xcompiler=-fvisibility=hidden"]
    return cpp_extension.CUDAExtension(
        "torchops._cuda",
        sources("cuda"),
        extra_compile_args={"cxx": [*flags, *HOST_FLAGS], "nvcc": nvcc_flags},
        **shared_options(),
    )


check_build_tools()
NO_COMPILER_REASON = configure_compiler()
NO_CPU_REASON = why_no_cpu(NO_COMPILER_REASON)
NO_CUDA_REASON = why_no_cuda(NO_COMPILER_REASON)
EXTENSIONS = [] if NO_CPU_REASON else cpu_extensions()
EXTENSIONS += [] if NO_CUDA_REASON else [cuda_extension()]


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
        architectures = os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split()
        record = {
            "torch": torch.__version__,
            "libraries": libraries,
            "cuda_architectures": None if NO_CUDA_REASON else architectures,
            "no_cpu_reason": NO_CPU_REASON,
            "no_cuda_reason": NO_CUDA_REASON,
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

setuptools.setup(
    ext_modules=EXTENSIONS,
    distclass=PlatformDistribution,
    cmdclass={"build_ext": BuildLibraries if EXTENSIONS else RecordBuild, "build_py": BuildModules},
    options={} if IS_FREE_THREADED else {"bdist_wheel": {"py_limited_api": "cp310"}},
)
