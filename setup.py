"""Builds one native library per CPU instruction set, and one for CUDA.

Whole libraries, rather than one with several copies of each kernel, leave the linker no chance to
give baseline code the AVX copy of a shared inline function. docs/install.md lists the switches.
"""

import json
import os
import platform
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from setuptools import setup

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


def cpu_extensions() -> list[Any]:
    available: dict[str, list[str]] = {"baseline": []}
    if platform.machine().lower() in ("x86_64", "amd64"):
        available |= X86_FLAGS
    chosen = os.environ.get("TORCHOPS_CPU", ",".join(available)).split(",")
    if not set(chosen) <= set(available):
        raise SystemExit(f"TORCHOPS_CPU must list some of {list(available)}, got {chosen}")
    return [
        cpp_extension.CppExtension(
            f"torchops._cpu_{name}",
            sources("cpu"),
            extra_compile_args=[*COMMON_FLAGS, *HOST_FLAGS, *available[name]],
            **shared_options(),
        )
        for name in chosen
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
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "probe.cu").write_text("__global__ void probe() {}\n")
        command = [str(home / "bin" / "nvcc"), *COMMON_FLAGS, *host_compiler, "-c", "probe.cu"]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if result.returncode == 0:
        return None
    lines = result.stderr.splitlines() or [f"exit status {result.returncode}"]
    return next((line for line in lines if "error" in line), lines[0]).strip()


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
    if complaint := nvcc_complaint(home):
        return f"nvcc {version} does not work here: {complaint}"
    cpp_extension.CUDA_HOME = str(home)
    if not os.environ.get("TORCH_CUDA_ARCH_LIST"):
        os.environ["TORCH_CUDA_ARCH_LIST"] = DEFAULT_CUDA_ARCHITECTURES
    return None


def why_no_cuda() -> str | None:
    switch = os.environ.get("TORCHOPS_CUDA", "auto")
    if switch not in ("auto", "0", "1"):
        raise SystemExit(f"TORCHOPS_CUDA must be auto, 0 or 1, got {switch!r}")
    reason = "built with TORCHOPS_CUDA=0" if switch == "0" else configure_cuda()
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


NO_CUDA_REASON = why_no_cuda()


class BuildLibraries(cpp_extension.BuildExtension):
    build_temp: str

    def build_extension(self, extension: Any) -> None:
        # The libraries share sources, so each needs its own folder of objects.
        shared = self.build_temp
        self.build_temp = os.path.join(shared, extension.name)
        try:
            super().build_extension(extension)
        finally:
            self.build_temp = shared

    def run(self) -> None:
        super().run()
        paths = {ext.name: Path(self.get_ext_fullpath(ext.name)) for ext in self.extensions}
        architectures = os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split()
        record = {
            "torch": torch.__version__,
            "libraries": {name.removeprefix("torchops._"): p.name for name, p in paths.items()},
            "cuda_architectures": None if NO_CUDA_REASON else architectures,
            "no_cuda_reason": NO_CUDA_REASON,
        }
        package = next(iter(paths.values())).parent
        # A build folder outlives a change of switches, and all that it holds goes into the wheel.
        for stale in set(package.glob("*.so")) - set(paths.values()):
            stale.unlink()
        (package / "_build.json").write_text(json.dumps(record, indent=2))


setup(
    ext_modules=cpu_extensions() + ([] if NO_CUDA_REASON else [cuda_extension()]),
    cmdclass={"build_ext": BuildLibraries},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
