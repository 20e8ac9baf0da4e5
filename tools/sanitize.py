"""Runs the CPU kernels' tests under AddressSanitizer and UBSan: `python -m tools.sanitize`.

Other arguments go to pytest. It needs Linux and g++; torch and Python are used as they are.
"""

import argparse
import os
import platform
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from tools.native_build import (
    BUILD,
    CXX,
    LANGUAGE_FLAGS,
    ROOT,
    SOURCES,
    BuildError,
    Ninja,
    library_sources,
    torch_folder,
)

SANITIZERS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
COMPILER = [
    *[*CXX, *LANGUAGE_FLAGS, *SANITIZERS, "-D_GLIBCXX_ASSERTIONS"],
    *["-O1", "-g1", "-fPIC", "-fvisibility=hidden", "-fno-math-errno", "-Wno-psabi"],
]
INSTRUCTION_SETS = {
    "baseline": [],
    "avx2": ["-march=x86-64-v3"],
    "avx512": ["-march=x86-64-v4"],
}
ADDRESS_OPTIONS = [
    "abort_on_error=1",  # so that pytest names the test
    "allocator_may_return_null=1",
    "detect_leaks=0",  # Python and torch never free much of what they hold.
    "malloc_context_size=8",
    # Memory that was never written reads as NaN, or as the index -1.
    "malloc_fill_byte=255",
    "max_malloc_fill_size=67108864",
]
FEATURES = ["lattice", "crf", "logits", "compat", "robustness"]


def default_instruction_set() -> str:
    """Not AVX-512, whose masked loads and stores AddressSanitizer cannot see."""
    has_avx2 = platform.machine() == "x86_64" and " avx2" in Path("/proc/cpuinfo").read_text()
    return "avx2" if has_avx2 else "baseline"


def compile_source(ninja: Ninja, source_root: Path, name: str, prefix: str = "") -> Path:
    includes = [f"-I{source_root}", f"-I{torch_folder() / 'include'}"]
    command = [*COMPILER, *INSTRUCTION_SETS[ninja.folder.name], *includes]
    return ninja.compile(source_root / name, prefix + name, command)


def compile_sources(instruction_set: str) -> tuple[Ninja, dict[str, Path]]:
    """The build, and the object of each source by its path in csrc."""
    ninja = Ninja(BUILD / "sanitize" / instruction_set)
    sources = library_sources(SOURCES, "cpu")
    names = [str(source.relative_to(SOURCES)) for source in sources]
    return ninja, {name: compile_source(ninja, SOURCES, name) for name in names}


def link_library(ninja: Ninja, objects: Iterable[Path], prefix: str = "") -> Path:
    flags = ["-shared", *SANITIZERS, f"-L{torch_folder() / 'lib'}", "-lc10", "-ltorch_cpu"]
    library = ninja.link(f"{prefix}sanitized.so", list(objects), flags)
    ninja.run()
    return library


def runtime_library(name: str) -> str:
    found = subprocess.run([*CXX, f"-print-file-name={name}"], capture_output=True, text=True)
    if not Path(found.stdout.strip()).is_absolute():
        raise BuildError(f"{CXX[0]} has no {name}")
    return found.stdout.strip()


def environment(library: Path) -> dict[str, str]:
    """Makes torchops load `library`, in a Python whose every allocation is guarded."""
    return {
        **os.environ,
        "_TORCHOPS_CPU_LIBRARY": str(library),
        "CUDA_VISIBLE_DEVICES": "",
        "TORCHOPS_TEST_EFFORT": os.environ.get("TORCHOPS_TEST_EFFORT", "10"),
        # The sanitizer looks for the C++ library's `throw` as it starts, and Python has none.
        "LD_PRELOAD": " ".join(map(runtime_library, ["libasan.so", "libstdc++.so"])),
        "ASAN_OPTIONS": ":".join(ADDRESS_OPTIONS),
        "UBSAN_OPTIONS": "abort_on_error=1:print_stacktrace=1",
    }


def pytest_command(arguments: Sequence[str]) -> list[str]:
    paths = " ".join(f"tests/{feature}" for feature in FEATURES)
    options = ["-o", f"testpaths={paths}", "-m", "not slow and not compiles"]
    options += ["--ignore-glob=*/test_examples.py"]
    options += ["--capture=sys"]  # The usual capture would lose the report with the process.
    return [sys.executable, "-m", "pytest", *options, *arguments]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--instruction-set", choices=INSTRUCTION_SETS)
    options, arguments = parser.parse_known_args()
    try:
        ninja, objects = compile_sources(options.instruction_set or default_instruction_set())
        variables = environment(link_library(ninja, objects.values()))
    except BuildError as error:
        raise SystemExit(str(error)) from None
    return subprocess.run(pytest_command(arguments), cwd=ROOT, env=variables).returncode


if __name__ == "__main__":
    sys.exit(main())
