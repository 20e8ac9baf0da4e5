"""The ordinary tests, on the emulator, catch mistakes planted in a copy of the real kernels."""

import re
import subprocess
import sys

import pytest

from tests.emulator.mutants import build_mutant
from tools import emulate
from tools.native_build import ROOT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="the emulator needs Linux and g++"),
]


def run_tests_on_mutant(folder, kernel, *edit):
    """Runs the tests of the kernel's feature."""
    library = build_mutant(folder, kernel, *edit)
    tests = f"tests/{kernel.split('/')[0]}"
    command = emulate.pytest_command([tests, "-x", "-m", "sanitize", "-p", "no:cacheprovider"])
    environment = emulate.environment(library)
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


SPLAT = "lattice/cuda/splat.cu"
BLUR = "lattice/cuda/blur.cu"
MUTANTS = {
    "splat_barrier": (SPLAT, SPLAT, "__syncthreads();", "", "race on shared memory"),
    "blur_tail": (BLUR, BLUR, "index >= count", "index > count", "out-of-bounds"),
    "blur_neighbour": (BLUR, BLUR, "axes, previous)", "axes, next)", "assert .* < "),
}


@pytest.mark.parametrize("mutant", MUTANTS)
def test_a_planted_mistake_fails_the_tests(mutant, tmp_path):
    *mutation, message = MUTANTS[mutant]
    result = run_tests_on_mutant(tmp_path / mutant, *mutation)
    assert result.returncode == pytest.ExitCode.TESTS_FAILED, result.stdout
    assert re.search(f"^E .*{message}", result.stdout, re.MULTILINE), result.stdout
