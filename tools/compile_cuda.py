"""Compiles the CUDA library's sources with nvcc, failing on any warning or register spill.

Needs neither a GPU nor a CUDA build of torch, as nothing is linked.
"""

import argparse
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tools.build_table import CUDA_ARCHITECTURES, NVCC_FLAGS, gencode_flags, library_sources
from tools.native_build import BUILD, SOURCES, BuildError, Ninja, torch_folder

# The oldest, which has the tightest limits, and the one that the kernels were laid out for.
ARCHITECTURES = ["7.5", "9.0"]
# torch.utils.cpp_extension adds these to the real build.
TORCH_FLAGS = [
    "-D__CUDA_NO_HALF_OPERATORS__",
    "-D__CUDA_NO_HALF_CONVERSIONS__",
    "-D__CUDA_NO_BFLOAT16_CONVERSIONS__",
    "-D__CUDA_NO_HALF2_OPERATORS__",
    "--expt-relaxed-constexpr",
]
FLAGS = [
    *NVCC_FLAGS,
    *TORCH_FLAGS,
    "--Werror=all-warnings",
    "-Xcompiler=-Wall,-Wextra,-Werror",
    "-Xcompiler=-Wno-missing-field-initializers",  # Fields that are left out are zeroed.
    "-Xptxas=-v",
]
PTXAS_ENTRY = re.compile(
    r"Compiling entry function '(?P<symbol>\w+)' for '(?P<architecture>\w+)'"
    r".*?Function properties for (?P=symbol)\s+(?P<stack>\d+) bytes stack frame, "
    r"(?P<spilled>\d+) bytes spill stores.*?Used (?P<registers>\d+) registers(?P<rest>[^\n]*)",
    re.DOTALL,
)


@dataclass(frozen=True)
class Kernel:
    symbol: str
    architecture: str
    registers: int
    spilled_bytes: int
    stack_bytes: int
    shared_bytes: int

    def __str__(self) -> str:
        return (
            f"{self.architecture} {self.registers:3} registers, {self.spilled_bytes} B spilled, "
            f"{self.stack_bytes} B stack, {self.shared_bytes} B shared: {demangle(self.symbol)}"
        )


def demangle(symbol: str) -> str:
    if shutil.which("c++filt") is None:
        return symbol
    name = subprocess.check_output(["c++filt", "--no-params", symbol], text=True).strip()
    return name.replace("(anonymous namespace)::", "").replace("torchops::", "")


def read_kernels(log: str) -> list[Kernel]:
    """The kernels in the output of `ptxas -v`, apart from CUB's."""
    entries = list(PTXAS_ENTRY.finditer(log))
    if len(entries) != log.count("Compiling entry function"):
        raise BuildError(f"could not read what ptxas printed:\n{log}")
    kernels = []
    for entry in entries:
        if not entry["symbol"].startswith("_ZN3cub"):
            shared = re.search(r"(\d+) bytes smem", entry["rest"])
            figures = [int(entry[name]) for name in ("registers", "spilled", "stack")]
            figures.append(int(shared[1]) if shared else 0)
            kernels.append(Kernel(entry["symbol"], entry["architecture"], *figures))
    return kernels


def compile_sources(
    source_root: Path, folder: Path, architectures: Sequence[str] = ARCHITECTURES
) -> list[Kernel]:
    ninja = Ninja(folder)
    # By its path, so that another toolkit on the PATH compiles everything again.
    command = [shutil.which("nvcc") or "nvcc", *FLAGS, *gencode_flags(architectures)]
    command += [f"-I{source_root}", "-isystem", str(torch_folder() / "include")]
    logs = []
    for source in library_sources(source_root, "cuda"):
        name = str(source.relative_to(source_root))
        logs.append(folder / f"{name}.log")
        ninja.compile(source, name, command, log=logs[-1])
    ninja.run()
    return [kernel for log in logs for kernel in read_kernels(log.read_text())]


def find_problems(kernels: list[Kernel]) -> list[str]:
    problems = [f"register spill: {kernel}" for kernel in kernels if kernel.spilled_bytes]
    # gpu_report.py picks the kernels that compute-sanitizer checks by that name.
    strays = [kernel for kernel in kernels if "8torchops" not in kernel.symbol]
    return problems + [f"outside namespace torchops: {kernel}" for kernel in strays]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-v", "--verbose", action="store_true", help="list each kernel's resources")
    parser.add_argument(
        "architectures", nargs="*", help='such as 8.9, or "all" for those of a wheel'
    )
    parser.add_argument("--folder", type=Path, default=BUILD / "nvcc", help="for the objects")
    options = parser.parse_args()
    architectures = options.architectures or ARCHITECTURES
    architectures = CUDA_ARCHITECTURES if architectures == ["all"] else architectures
    if shutil.which("nvcc") is None:
        print("SKIPPED: nvcc is not on the PATH, so the CUDA sources were not compiled for a GPU.")
        return 0
    try:
        kernels = compile_sources(SOURCES, options.folder.resolve(), architectures)
    except BuildError as error:
        raise SystemExit(str(error)) from None
    if options.verbose:
        print(*kernels, sep="\n")
    if problems := find_problems(kernels):
        raise SystemExit("\n".join(problems))
    count, targets = len(kernels) // len(architectures), ", ".join(architectures)
    print(f"nvcc: {count} kernels compile for {targets} with no warnings and no spills.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
