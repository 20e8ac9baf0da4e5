"""Builds the CPU kernels with clang and for aarch64, and checks their results. For Linux."""

import json
import os
import re
import shlex
import sys
from collections.abc import Callable

from tools.build_table import CXX_FLAGS, INSTRUCTION_SETS, RELEASE_FLAGS, library_sources
from tools.checklist import Failed, argument_parser, expect, need, run, run_checks
from tools.native_build import (
    BUILD,
    PLAIN_THREADS,
    ROOT,
    SOURCES,
    Ninja,
    torch_folder,
)

DRIVER = ROOT / "tests" / "aarch64"
KERNEL_TESTS = ["--device=cpu", "-m", "not slow and not compiles and not unemulated"]
CROSS_COMPILER = "aarch64-linux-gnu-g++", "Debian's g++-aarch64-linux-gnu"


def run_tests(arguments: list[str], **variables: str) -> str:
    """pytest's count of the tests that passed."""
    pytest = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    output = run([*pytest, *arguments], ROOT, os.environ | variables)
    if passed := re.search(r"\d+ passed", output):
        return passed[0]
    raise Failed(f"no test passed:\n{output}")


def version(compiler: str) -> str:
    return run([compiler, "--version"], ROOT).splitlines()[0]


def include_flags() -> list[str]:
    """Python's headers are not among them, as the libraries must build without."""
    return [f"-I{SOURCES}", "-isystem", str(torch_folder() / "include")]


def clang() -> str:
    """The real build, and the kernels' tests on each library that this CPU can run."""
    compiler, folder = need("clang++", "Debian's clang"), BUILD / "clang"
    folders = ["--build-lib", str(folder), "--build-temp", str(folder)]
    build = [sys.executable, "setup.py", "build_ext", *folders]
    run(build, ROOT, os.environ | {"CXX": compiler, "TORCHOPS_CUDA": "0"})
    record = json.loads((folder / "torchops" / "_build.json").read_text())
    expect(record["libraries"], f"nothing was built: {record['no_cpu_reason']}")
    script = "import torch; print(torch.backends.cpu.get_cpu_capability().lower())"
    capability = run([sys.executable, "-c", script], ROOT).split()[-1]
    widest = list(INSTRUCTION_SETS).index(capability) if capability in INSTRUCTION_SETS else 0
    results = []
    for name, file_name in record["libraries"].items():
        library = folder / "torchops" / file_name
        expect(b"clang version" in library.read_bytes(), f"clang did not compile {library}")
        if list(INSTRUCTION_SETS).index(name.removeprefix("cpu_")) > widest:
            results.append(f"{name} compiled, but this CPU cannot run it")
        else:
            results.append(f"{name} {run_tests(KERNEL_TESTS, _TORCHOPS_CPU_LIBRARY=str(library))}")
    return f"{version(compiler)}: {', '.join(results)}"


def aarch64(name: str, compiler: list[str]) -> str:
    """The kernels run in a driver that needs no torch for Arm. The bindings are only compiled."""
    qemu = need("qemu-aarch64", "Debian's qemu-user")
    ninja = Ninja(BUILD / name)
    command = [*compiler, *RELEASE_FLAGS, "-DNDEBUG", "-fPIC", *include_flags()]
    objects = []
    for source in [*library_sources(SOURCES, "cpu"), *sorted(DRIVER.glob("*.cpp")), PLAIN_THREADS]:
        compiled = ninja.compile(source, str(source.relative_to(ROOT)), command)
        if not source.is_relative_to(SOURCES / "bindings"):
            objects.append(compiled)
    driver = ninja.link("driver", objects, ["-static", "-pthread"], compiler)
    ninja.run()
    # The oldest Arm v8, so that an instruction from a later one would show.
    launch = shlex.join([qemu, "-cpu", "cortex-a53", str(driver)])
    passed = run_tests([str(DRIVER / "kernels.py")], _TORCHOPS_DRIVER=launch)
    return f"{version(compiler[0])}: {passed} under qemu"


def aarch64_gcc() -> str:
    return aarch64("aarch64-gcc", [need(*CROSS_COMPILER)])


def aarch64_clang() -> str:
    need(*CROSS_COMPILER)  # For its linker and its libraries.
    return aarch64(
        "aarch64-clang", [need("clang++", "Debian's clang"), "--target=aarch64-linux-gnu"]
    )


def macos() -> str:
    """Only compiles, with the headers of macOS and of libc++ that come with Zig's clang."""
    zig = need("python-zig", "`pip install ziglang`")
    ninja = Ninja(BUILD / "macos")
    command = [zig, "c++", "--target=aarch64-macos", *CXX_FLAGS, *include_flags(), "-g0"]
    sources = library_sources(SOURCES, "cpu")
    for source in sources:
        ninja.compile(source, str(source.relative_to(ROOT)), command)
    ninja.run()
    return f"{len(sources)} sources compile for Apple silicon; nothing was linked or run"


CHECKS: dict[str, Callable[[], str]] = {
    "clang": clang,
    "aarch64-gcc": aarch64_gcc,
    "aarch64-clang": aarch64_clang,
    "macos": macos,
}


def main() -> int:
    options = argument_parser(__doc__, list(CHECKS)).parse_args()
    return run_checks(options.checks, lambda name: CHECKS[name](), options.strict)


if __name__ == "__main__":
    sys.exit(main())
