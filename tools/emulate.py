"""Runs the tests on the CUDA kernels without a GPU: `python -m tools.emulate [pytest arguments]`.

The library is the real bindings, under the CPU dispatch key, and the real .cu files, compiled by
g++ against the stand-in CUDA headers of tests/emulator.
"""

import os
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from tools.build_table import CXX_FLAGS, library_sources
from tools.native_build import BUILD, CXX, ROOT, SOURCES, BuildError, Ninja, torch_folder

EMULATOR = ROOT / "tests" / "emulator"
FOLDER = BUILD / "emulator"
LIBRARY = FOLDER / "emulated.so"
COMPILER = [*CXX, *CXX_FLAGS, "-fPIC", "-fno-strict-aliasing"]
CUDA_HEADERS = [f"-I{EMULATOR / 'include'}"]
KERNEL_FLAGS = [
    *CUDA_HEADERS,
    *["-x", "c++", "-include", "cuda_runtime.h", "-O1"],
    *["-gdwarf-4", "-g1"],  # addr2line 2.40 names the wrong files with DWARF 5.
    # Instrumentation only: runtime/access_checks.cpp answers the calls that it inserts.
    "-fsanitize=thread,alignment,bounds,shift-exponent,integer-divide-by-zero",
    "-fno-sanitize-recover=all",
    "--param=tsan-instrument-func-entry-exit=0",
    "--param=tsan-distinguish-volatile=1",
]
LINK_FLAGS = ["-pthread", "-Wl,--no-undefined,--wrap=__assert_fail"]
DATA_GETTERS = ["aoti_torch_get_data_ptr", "torch_get_const_data_ptr", "torch_get_mutable_data_ptr"]


def compile_runtime(ninja: Ninja) -> list[Path]:
    command = [*COMPILER, *CUDA_HEADERS, "-O2", "-Wall", "-Wextra", "-Werror"]
    sources = sorted((EMULATOR / "runtime").glob("*.cpp"))
    return [ninja.compile(source, f"runtime/{source.name}", command) for source in sources]


def compile_source(ninja: Ninja, source: Path, name: str, source_root: Path = SOURCES) -> Path:
    flags = KERNEL_FLAGS if source.suffix == ".cu" else [*CUDA_HEADERS, "-O1"]
    includes = [f"-I{source_root}", f"-I{torch_folder() / 'include'}"]
    return ninja.compile(source, name, [*COMPILER, *flags, *includes])


def compile_sources(ninja: Ninja) -> dict[str, Path]:
    """The object of each source, by its path in csrc."""
    # Kernels last: of the copies of an inline function, host code should get an unchecked one.
    sources = sorted(library_sources(SOURCES, "cuda"), key=lambda path: path.suffix == ".cu")
    names = [str(source.relative_to(SOURCES)) for source in sources]
    return {name: compile_source(ninja, SOURCES / name, name) for name in names}


def link_library(ninja: Ninja, name: str, objects: Iterable[Path]) -> Path:
    torch = torch_folder()
    # An allocator needs more of torch than its stable ABI.
    command = [*COMPILER, *CUDA_HEADERS, "-O1", f"-I{torch / 'include'}", "-UTORCH_TARGET_VERSION"]
    allocator = ninja.compile(EMULATOR / "torch_memory.cpp", "torch_memory", command)
    wrappers = [f"-Wl,--wrap={getter}" for getter in DATA_GETTERS]
    flags = ["-shared", *LINK_FLAGS, *wrappers, f"-L{torch / 'lib'}", "-lc10", "-ltorch_cpu"]
    return ninja.link(name, [*compile_runtime(ninja), allocator, *objects], flags)


def build_library() -> Path:
    ninja = Ninja(FOLDER)
    library = link_library(ninja, LIBRARY.name, compile_sources(ninja).values())
    ninja.run()
    return library


def environment(library: Path) -> dict[str, str]:
    """Makes torchops load `library` in place of its CPU kernels."""
    return {**os.environ, "_TORCHOPS_CPU_LIBRARY": str(library), "CUDA_VISIBLE_DEVICES": ""}


def pytest_command(arguments: Sequence[str]) -> list[str]:
    return [sys.executable, "-m", "pytest", "--device=cpu", *arguments]


def main() -> int:
    try:
        library = build_library()
    except BuildError as error:
        raise SystemExit(str(error)) from None
    command = pytest_command(sys.argv[1:])
    return subprocess.run(command, cwd=ROOT, env=environment(library)).returncode


if __name__ == "__main__":
    sys.exit(main())
