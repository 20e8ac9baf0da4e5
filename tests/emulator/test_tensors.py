"""The emulator inside torch: kernels are held to the bounds of tensors."""

import subprocess
import sys

import pytest

from tools import emulate
from tools.native_build import SOURCES, Ninja

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="the emulator needs Linux and g++"),
]

# In a process of its own, as the library replaces torch's allocator.
SCRIPT = """
import sys, numpy, pytest, torch

torch.ops.load_library(sys.argv[1])
copy = torch.ops.sample.copy
for tensor in torch.arange(5.0), torch.from_numpy(numpy.arange(5, dtype="float32")):
    assert copy(tensor[2:], 3, 3).tolist() == [2, 3, 4]
    with pytest.raises(RuntimeError, match="out-of-bounds read"):
        copy(tensor[2:], 4, 4)
    with pytest.raises(RuntimeError, match=r"out-of-bounds write.*thread 2 .*\\n.*operator.cu"):
        copy(tensor, 3, 2)
    assert copy(tensor, 1, 2).isnan().tolist() == [False, True]
"""


def test_tensors_are_bounded_and_poisoned_whoever_allocated_them():
    ninja = Ninja(emulate.FOLDER)
    objects = [
        emulate.compile_source(ninja, SOURCES / "bindings/runtime.cpp", "bindings/runtime.cpp"),
        emulate.compile_source(ninja, SOURCES / "bindings/python.cpp", "bindings/python.cpp"),
        emulate.compile_source(
            ninja, emulate.EMULATOR / "samples/copy_operator.cu", "samples/copy"
        ),
    ]
    library = emulate.link_library(ninja, "samples/copy.so", objects)
    ninja.run()
    result = subprocess.run([sys.executable, "-c", SCRIPT, library], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
