"""`tools.sanitize` catches mistakes, planted in a copy of the kernels, that change no result."""

import re
import subprocess
import sys

import pytest

from tools import sanitize
from tools.native_build import ROOT, SOURCES

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="the sanitizers need Linux and g++"),
]

RANDOM = "tests/robustness/test_random_lattices.py::test_the_filter"
THREADS = "tests/lattice/test_kernels.py::test_a_large_table_on_any_number_of_threads"
MUTANTS = {
    "short_buffer": (
        sanitize.MEMORY,
        RANDOM,
        "lattice/cpu/connect.cpp",
        "witnesses(topology.vertices + 1)",
        "witnesses(topology.vertices)",
        r"AddressSanitizer: heap-buffer-overflow.*lattice/cpu/connect\.cpp",
    ),
    "signed_overflow": (
        sanitize.MEMORY,
        RANDOM,
        "lattice/build.cpp",
        "stride *= static_cast<uint64_t>(counts[axis])",
        "stride = static_cast<int64_t>(stride) * static_cast<int64_t>(counts[axis])",
        r"lattice/build\.cpp:\d+:\d+: runtime error: signed integer overflow",
    ),
    "shared_row": (
        sanitize.RACES,
        THREADS,
        "lattice/cpu/blur.cpp",
        "    before = own.masked(goes_on);\n",
        "    before = own.masked(goes_on);\n    Values{}.store(table, 0);\n",
        r"ThreadSanitizer: data race.*lattice/cpu/blur\.cpp",
    ),
}


@pytest.mark.parametrize("mutant", MUTANTS)
def test_a_planted_mistake_fails_the_run(mutant, tmp_path):
    sanitizer, test, name, old, new, report = MUTANTS[mutant]
    text = (SOURCES / name).read_text()
    assert old in text, f"{name} has changed: plant another mistake"
    planted = tmp_path / name
    planted.parent.mkdir(parents=True)
    planted.write_text(text.replace(old, new, 1))

    environment = sanitize.environment(sanitizer, sanitize.build(sanitizer, mutant=(name, planted)))
    command = sanitize.pytest_command(sanitizer, [test, "-p", "no:cacheprovider"])
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode != 0
    assert re.search(report, result.stderr, re.DOTALL), result.stderr
