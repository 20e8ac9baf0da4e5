"""The emulator on small CUDA programs: it passes the right ones and stops the wrong ones."""

import os
import re
import subprocess
import sys

import pytest
import torch

from tools import emulate
from tools.native_build import Ninja

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="the emulator needs Linux and g++"),
]

SAMPLES = emulate.EMULATOR / "samples"


def build(name, source=None, folder=emulate.FOLDER):
    ninja = Ninja(folder)
    kernels = emulate.compile_source(ninja, source or SAMPLES / f"{name}.cu", f"samples/{name}")
    objects = [*emulate.compile_runtime(ninja), kernels]
    program = ninja.link(f"samples/{name}", objects, emulate.LINK_FLAGS)
    ninja.run()
    return program


def run(program, *arguments, seed=0):
    environment = {**os.environ, "TORCHOPS_EMULATOR_SEED": str(seed)}
    command = [program, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=60)


@pytest.mark.parametrize("name", ["row_sums", "collectives", "distinct_keys"])
def test_correct_programs_pass_in_any_order(name):
    program = build(name)
    for seed in range(5):
        result = run(program, seed=seed)
        assert result.returncode == 0, result.stderr


def test_the_fiber_switch_of_other_processors(monkeypatch):
    monkeypatch.setattr(emulate, "COMPILER", [*emulate.COMPILER, "-DEMULATOR_PORTABLE_SWITCH"])
    program = build("row_sums", folder=emulate.FOLDER / "portable")
    assert b"swapcontext" in program.read_bytes()
    assert run(program).returncode == 0


def test_blocks_and_threads_run_in_a_seeded_random_order():
    program = build("arrival_order")
    output = run(program).stdout
    first, second = ([int(word) for word in line.split()] for line in output.splitlines())
    assert sorted(first) == list(range(256))
    assert first[:32] != sorted(first[:32])
    assert [thread // 32 for thread in first[::32]] != list(range(8))
    assert first != second
    assert run(program).stdout == output != run(program, seed=1).stdout


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_half_types_round_as_torch_does(name):
    dtype = getattr(torch, name)
    exact = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).float()
    ties = exact[:-1] + exact.diff() / 2
    near_ties = [ties.nextafter(torch.tensor(limit)) for limit in (-torch.inf, torch.inf)]
    values = torch.cat([exact, ties, *near_ties, torch.tensor([65519.9, 65520, 3.4e38, 1e-40])])
    output = subprocess.check_output([build("half_types"), name], input=values.numpy().tobytes())
    actual = torch.frombuffer(bytearray(output), dtype=torch.float32)
    torch.testing.assert_close(actual, values.to(dtype).float(), rtol=0, atol=0, equal_nan=True)


FAULTS = {
    "past_the_end": r"out-of-bounds write of 4 bytes at offset 36 of .* 36 bytes.*\n.*faults.cu:9",
    "before_the_start": "out-of-bounds write of 4 bytes at offset -4",
    "after_free": "freed",
    "host_pointer": "not device memory",
    "host_access": "write of device memory by host code",
    "vector_tail": "out-of-bounds read",
    "misaligned": "misaligned address",
    "long_fill": "out-of-bounds fill",
    "long_copy": "out-of-bounds copy",
    "divergent_barrier": "divergent barrier",
    "deadlock": "deadlock .* lanes 0xffffffff .* waits at .*faults.cu",
    "wrong_mask": "missing from its own mask",
    "missing_lane": "out-of-bounds write",
    "unwritten_shared": "out-of-bounds write",
    "unwritten_dynamic": "out-of-bounds write",
    "read_after_atomic": "race .* this atomic and the read",
    "write_after_read": "race .* this write and the read",
    "zero_divisor": "division by zero",
    "long_shift": "shift by 32 bits",
    "assert": "device-side assert `value > 0`",
    "trap": "trap",
    "no_threads": "invalid launch: 0 threads",
    "many_threads": "invalid launch: 1025 threads",
    "much_dynamic": "invalid launch: 50176 bytes of shared memory",
    "much_static": "static and dynamic shared memory together",
    "more_than_a_t4": "more shared memory than the device has",
    "no_room_for_static": "static and dynamic shared memory together",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_faults_are_reported(fault):
    result = run(build("faults"), fault)
    assert result.returncode != 0
    assert re.search(FAULTS[fault], result.stderr), result.stderr


def test_the_limits_themselves_are_allowed():
    assert run(build("faults"), "none").returncode == 0


MUTATIONS = {
    "no_staging_barrier": ("row_sums", "__syncthreads();  // The row is staged.", "", "race"),
    "no_summing_barrier": ("row_sums", "__syncthreads();  // The warps' sums", "//", "race"),
    "no_warp_barrier": ("collectives", "__syncwarp();", "", "race|assert"),
    "global_index": ("row_sums", "row * columns + column", "row * columns + column + 1", "bounds"),
    "dynamic_index": ("row_sums", "columns - 1 - column", "columns - column", "bounds|race"),
    "static_index": ("row_sums", "warp_sums[2]", "warp_sums[kWarps]", "array index 3"),
    "no_zeroing": ("distinct_keys", "fill_bytes(counts, 0, kSlots);", "", "wrong result"),
    "lost_insertion": (
        "distinct_keys",
        "found = atomicCAS(&table[slot], kEmpty, key)",
        "atomicCAS(&table[slot], kEmpty, key)",
        "wrong result",
    ),
}


@pytest.mark.parametrize("mutation", MUTATIONS)
def test_mutations_are_caught(mutation, tmp_path):
    sample, old, new, message = MUTATIONS[mutation]
    source = (SAMPLES / f"{sample}.cu").read_text()
    assert source.count(old) == 1
    (tmp_path / "sample.h").symlink_to(SAMPLES / "sample.h")
    (tmp_path / "mutant.cu").write_text(source.replace(old, new))
    result = run(build(mutation, tmp_path / "mutant.cu"))
    assert result.returncode != 0
    assert re.search(message, result.stderr), result.stderr
