"""Runs the CPU kernels' tests under the sanitizers: `python -m tools.sanitize`.

These are AddressSanitizer and UBSan, or with `--races` ThreadSanitizer. Other arguments go to
pytest. It needs Linux and g++; torch and Python are used as they are.
"""

import argparse
import os
import platform
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tools.build_table import CXX_FLAGS, INSTRUCTION_SETS, library_sources
from tools.native_build import (
    BUILD,
    CXX,
    PLAIN_THREADS,
    ROOT,
    SOURCES,
    BuildError,
    Ninja,
    torch_folder,
)

COMPILER = [*CXX, *CXX_FLAGS, "-O1", "-g1", "-fPIC"]
ADDRESS_OPTIONS = [
    "abort_on_error=1",  # so that pytest names the test
    "allocator_may_return_null=1",
    "detect_leaks=0",  # Python and torch never free much of what they hold.
    "malloc_context_size=8",
    # Memory that was never written reads as NaN, or as the index -1.
    "malloc_fill_byte=255",
    "max_malloc_fill_size=67108864",
]
THREAD_OPTIONS = [
    "abort_on_error=1",
    "halt_on_error=1",
    "allocator_may_return_null=1",
    "detect_deadlocks=0",  # The kernels take no locks.
]


class Sanitizer(NamedTuple):
    name: str
    flags: list[str]
    runtime: str
    variables: dict[str, str]
    tests: list[str]
    # Sources to compile in place of others, which are named by their path in csrc.
    replacements: dict[str, Path]


MEMORY = Sanitizer(
    "memory",
    [
        "-fsanitize=address,undefined,float-cast-overflow",
        "-fno-sanitize-recover=all",
        "-D_GLIBCXX_ASSERTIONS",
    ],
    "libasan.so",
    {
        "ASAN_OPTIONS": ":".join(ADDRESS_OPTIONS),
        "UBSAN_OPTIONS": "abort_on_error=1:print_stacktrace=1",
        "TORCHOPS_TEST_EFFORT": "10",
    },
    ["lattice", "direct", "bilateral", "crf", "logits", "compat", "robustness"],
    {},
)
RACES = Sanitizer(
    "races",
    ["-fsanitize=thread"],
    "libtsan.so",
    # It cannot see how OpenMP's threads take turns, so torch's own operators get none.
    {"TSAN_OPTIONS": ":".join(THREAD_OPTIONS), "OMP_NUM_THREADS": "1", "OMP_THREAD_LIMIT": "1"},
    # Those whose inputs are large enough for threads, and which neither fork nor start any.
    [
        "lattice/test_kernels.py",
        "logits/test_softmax.py",
        "logits/test_cross_entropy.py",
        "robustness/test_thread_counts.py",
    ],
    {"bindings/threads.cpp": PLAIN_THREADS},
)


def default_instruction_set() -> str:
    """Not AVX-512, whose masked loads and stores the sanitizers cannot see."""
    has_avx2 = platform.machine() == "x86_64" and " avx2" in Path("/proc/cpuinfo").read_text()
    return "avx2" if has_avx2 else "baseline"


def build(
    sanitizer: Sanitizer, instruction_set: str | None = None, mutant: tuple[str, Path] | None = None
) -> Path:
    """The library. `mutant` is one more replacement, and leaves the usual library as it is."""
    instruction_set = instruction_set or default_instruction_set()
    ninja = Ninja(BUILD / "sanitize" / sanitizer.name / instruction_set)
    command = [*COMPILER, *sanitizer.flags, *INSTRUCTION_SETS[instruction_set]]
    command += [f"-I{SOURCES}", f"-I{torch_folder() / 'include'}"]
    prefix = f"mutants/{mutant[0]}/" if mutant else ""
    objects = []
    for source in library_sources(SOURCES, "cpu"):
        name = str(source.relative_to(SOURCES))
        if mutant and name == mutant[0]:
            objects.append(ninja.compile(mutant[1], prefix + name, command))
        else:
            objects.append(ninja.compile(sanitizer.replacements.get(name, source), name, command))
    flags = ["-shared", *sanitizer.flags, f"-L{torch_folder() / 'lib'}", "-lc10", "-ltorch_cpu"]
    library = ninja.link(f"{prefix}sanitized.so", objects, flags)
    ninja.run()
    return library


def runtime_library(name: str) -> str:
    found = subprocess.run([*CXX, f"-print-file-name={name}"], capture_output=True, text=True)
    if not Path(found.stdout.strip()).is_absolute():
        raise BuildError(f"{CXX[0]} has no {name}")
    return found.stdout.strip()


def environment(sanitizer: Sanitizer, library: Path) -> dict[str, str]:
    """Makes torchops load `library`, in a Python whose every allocation is watched."""
    return {
        **sanitizer.variables,
        **os.environ,
        "_TORCHOPS_CPU_LIBRARY": str(library),
        "CUDA_VISIBLE_DEVICES": "",
        # The sanitizer looks for the C++ library's `throw` as it starts, and Python has none.
        "LD_PRELOAD": " ".join(map(runtime_library, [sanitizer.runtime, "libstdc++.so"])),
    }


def pytest_command(sanitizer: Sanitizer, arguments: Sequence[str]) -> list[str]:
    paths = " ".join(f"tests/{path}" for path in sanitizer.tests)
    options = ["-o", f"testpaths={paths}", "-m", "not slow and not compiles"]
    options += ["--ignore-glob=*/test_examples.py"]
    options += ["--capture=sys"]  # The usual capture would lose the report with the process.
    return [sys.executable, "-m", "pytest", *options, *arguments]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--instruction-set", choices=INSTRUCTION_SETS)
    parser.add_argument("--races", action="store_true", help="use ThreadSanitizer")
    options, arguments = parser.parse_known_args()
    sanitizer = RACES if options.races else MEMORY
    try:
        variables = environment(sanitizer, build(sanitizer, options.instruction_set))
    except BuildError as error:
        raise SystemExit(str(error)) from None
    return subprocess.run(pytest_command(sanitizer, arguments), cwd=ROOT, env=variables).returncode


if __name__ == "__main__":
    sys.exit(main())
