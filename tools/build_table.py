"""The sources, flags and instruction sets of every build: setup.py's, and those in tools/."""

from collections.abc import Iterable
from pathlib import Path

_LANGUAGE = ["-std=c++20", "-DTORCH_TARGET_VERSION=0x020b000000000000"]  # torch 2.11's ABI
_HOST = [
    "-fvisibility=hidden",
    "-fno-math-errno",
    "-fno-wrapv",  # Python's own flags, which setuptools passes on, have -fwrapv.
    "-Wno-psabi",
    # g++ 12 can rewrite a loop's addresses as offsets from null, conclude that its stores are
    # unreachable, and drop them. tests/tools/dropped_loop.cpp shows it.
    "-fno-delete-null-pointer-checks",
]

CXX_FLAGS = [*_LANGUAGE, *_HOST]  # for a build that picks its own level of optimisation
RELEASE_FLAGS = [*CXX_FLAGS, "-O3", "-g0"]
NVCC_FLAGS = [*_LANGUAGE, "-O3", "-DUSE_CUDA", f"-Xcompiler={','.join(_HOST)}"]

# Narrowest first: each runs wherever a later one does. All but the first are for x86-64, and are
# named as torch.backends.cpu.get_cpu_capability() names them.
_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
INSTRUCTION_SETS = {
    "baseline": [],
    "avx2": _AVX2,
    "avx512": [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"],
}

# Turing, Ampere and Ada, Hopper, and the two kinds of Blackwell. Each also runs on the later GPUs
# of its major version.
CUDA_ARCHITECTURES = ["7.5", "8.0", "9.0", "10.0", "12.0"]


def gencode_flags(architectures: Iterable[str]) -> list[str]:
    """nvcc's flags for names like those of TORCH_CUDA_ARCH_LIST: "8.6", "9.0a" or "12.0+PTX"."""
    flags = []
    for name in architectures:
        number = name.removesuffix("+PTX").replace(".", "")
        codes = ["sm", "compute"] if name.endswith("+PTX") else ["sm"]
        flags += [f"-gencode=arch=compute_{number},code={code}_{number}" for code in codes]
    return flags


def library_sources(source_root: Path, device: str) -> list[Path]:
    """The bindings, each feature's device-independent code, and the kernels of one device."""
    patterns = ["*/*.cpp", f"*/{device}/*.cpp", f"*/{device}/*.cu"]
    return sorted(path for pattern in patterns for path in source_root.glob(pattern))
