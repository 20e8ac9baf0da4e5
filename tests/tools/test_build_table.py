"""Every build's flags keep the loop that g++ 12 would drop."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tools import compile_cuda, emulate, sanitize
from tools.build_table import NVCC_FLAGS, RELEASE_FLAGS
from tools.native_build import CXX

pytestmark = pytest.mark.unemulated

SOURCE = Path(__file__).with_name("dropped_loop.cpp")
WORKAROUND = "-fno-delete-null-pointer-checks"
NEEDS_NVCC = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")]


def splat_of_seven(command, folder):
    subprocess.run([*command, SOURCE, "-o", folder / "splat"], check=True)
    return float(subprocess.check_output([folder / "splat"]))


@pytest.mark.parametrize(
    "command",
    [
        pytest.param([*CXX, *RELEASE_FLAGS], id="release"),
        # Without their instrumentation, which happens to hide the bug in this loop.
        pytest.param([*emulate.COMPILER, "-O1"], id="emulator"),
        pytest.param(sanitize.COMPILER, id="sanitizers"),
        pytest.param(["nvcc", *NVCC_FLAGS, "-x", "cu"], id="nvcc", marks=NEEDS_NVCC),
        pytest.param(["nvcc", *compile_cuda.FLAGS, "-x", "cu"], id="nvcc-check", marks=NEEDS_NVCC),
    ],
)
def test_the_loop_is_kept(command, tmp_path):
    assert splat_of_seven(command, tmp_path) == 7


def test_without_the_workaround_the_loop_is_dropped(tmp_path):
    """Otherwise the test above could not fail."""
    macros = subprocess.check_output([*CXX, "-dM", "-E", "-x", "c++", "-"], input="", text=True)
    if '__VERSION__ "12.2.' not in macros or "__x86_64__" not in macros:
        pytest.skip("only g++ 12.2 for x86-64 is known to have the bug")
    flags = [flag for flag in RELEASE_FLAGS if flag != WORKAROUND]
    assert splat_of_seven([*CXX, *flags], tmp_path) == 0
