"""`tools.sanitize` catches mistakes, planted in a copy of the kernels, that change no result."""

import re
import shutil
import subprocess
import sys

import pytest

from tools import sanitize
from tools.native_build import ROOT, SOURCES

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="the sanitizers need Linux and g++"),
]

MUTANTS = {
    "short_buffer": (
        "lattice/cpu/connect.cpp",
        "witnesses(topology.vertices + 1)",
        "witnesses(topology.vertices)",
        r"AddressSanitizer: heap-buffer-overflow.*lattice/cpu/connect\.cpp",
    ),
    "signed_overflow": (
        "lattice/build.cpp",
        "stride *= static_cast<uint64_t>(counts[axis])",
        "stride = static_cast<int64_t>(stride) * static_cast<int64_t>(counts[axis])",
        r"lattice/build\.cpp:\d+:\d+: runtime error: signed integer overflow",
    ),
}


@pytest.mark.parametrize("mutant", MUTANTS)
def test_a_planted_mistake_fails_the_run(mutant, tmp_path):
    name, old, new, report = MUTANTS[mutant]
    sources = shutil.copytree(SOURCES, tmp_path / "csrc")
    text = (sources / name).read_text()
    assert old in text, f"{name} has changed: plant another mistake"
    (sources / name).write_text(text.replace(old, new, 1))

    ninja, objects = sanitize.compile_sources(sanitize.default_instruction_set())
    objects[name] = sanitize.compile_source(ninja, sources, name, f"{mutant}/")
    environment = sanitize.environment(sanitize.link_library(ninja, objects.values(), f"{mutant}/"))
    test = "tests/robustness/test_random_lattices.py::test_the_filter"
    command = sanitize.pytest_command([test, "-p", "no:cacheprovider"])
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode != 0
    assert re.search(report, result.stderr, re.DOTALL), result.stderr
