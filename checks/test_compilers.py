"""Builds the CPU kernels with clang and for aarch64, and checks their results."""

import json
import os
import shlex
import sys

import pytest

from checks.commands import ROOT, need, run
from tools.build_table import CXX_FLAGS, RELEASE_FLAGS, library_sources
from tools.native_build import BUILD, PLAIN_THREADS, SOURCES, Ninja, torch_folder
from torchops._native import runnable_instruction_sets

DRIVER = ROOT / "tests" / "aarch64"
KERNEL_TESTS = ["--device=cpu", "-m", "not slow and not compiles and not unemulated"]
# Python's headers are not among them, as the libraries must build without.
INCLUDES = [f"-I{SOURCES}", "-isystem", torch_folder() / "include"]


def assert_tests_pass(arguments, **variables):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    # pytest also exits with 0 when it has skipped every test.
    assert " passed" in run([*command, *arguments], ROOT, os.environ | variables)


@pytest.fixture(scope="module")
def clang_libraries():
    """The real build, with the libraries that this CPU cannot run."""
    switches = {"CXX": need("clang++", "Debian's clang"), "TORCHOPS_CUDA": "0"}
    folder = BUILD / "clang"
    build = [sys.executable, "setup.py", "build_ext", "--build-lib", folder, "--build-temp", folder]
    run(build, ROOT, os.environ | switches)
    record = json.loads((folder / "torchops" / "_build.json").read_text())
    assert record["libraries"], record["no_cpu_reason"]
    libraries = {name: folder / "torchops" / file for name, file in record["libraries"].items()}
    assert [
        name for name in libraries if b"clang version" not in libraries[name].read_bytes()
    ] == []
    return libraries


@pytest.mark.parametrize("instruction_set", runnable_instruction_sets())
def test_clang(clang_libraries, instruction_set):
    library = clang_libraries[f"cpu_{instruction_set}"]
    assert_tests_pass(KERNEL_TESTS, _TORCHOPS_CPU_LIBRARY=str(library))


@pytest.mark.parametrize("name", ["gcc", "clang"])
def test_aarch64(name):
    """The kernels run in a driver that needs no torch for Arm. The bindings are only compiled."""
    # clang needs it too, for its linker and its libraries.
    compiler = [need("aarch64-linux-gnu-g++", "Debian's g++-aarch64-linux-gnu")]
    if name == "clang":
        compiler = [need("clang++", "Debian's clang"), "--target=aarch64-linux-gnu"]
    qemu = need("qemu-aarch64", "Debian's qemu-user")
    ninja = Ninja(BUILD / f"aarch64-{name}")
    command = [*compiler, *RELEASE_FLAGS, "-DNDEBUG", "-fPIC", *INCLUDES]
    objects = []
    for source in [*library_sources(SOURCES, "cpu"), *sorted(DRIVER.glob("*.cpp")), PLAIN_THREADS]:
        compiled = ninja.compile(source, str(source.relative_to(ROOT)), command)
        if not source.is_relative_to(SOURCES / "bindings"):
            objects.append(compiled)
    driver = ninja.link("driver", objects, ["-static", "-pthread"], compiler)
    ninja.run()
    # The oldest Arm v8, so that an instruction from a later one would show.
    launch = shlex.join([qemu, "-cpu", "cortex-a53", str(driver)])
    assert_tests_pass([DRIVER / "kernels.py"], _TORCHOPS_DRIVER=launch)


def test_macos():
    """Only compiles, with the headers of macOS and of libc++ that come with Zig's clang."""
    zig = need("python-zig", "`pip install ziglang`")
    ninja = Ninja(BUILD / "macos")
    command = [zig, "c++", "--target=aarch64-macos", *CXX_FLAGS, *INCLUDES, "-g0"]
    objects = [
        ninja.compile(source, str(source.relative_to(ROOT)), command)
        for source in library_sources(SOURCES, "cpu")
    ]
    ninja.run()
    assert {path.read_bytes()[:8].hex() for path in objects} == {
        "cffaedfe0c000001"
    }  # Mach-O, arm64
