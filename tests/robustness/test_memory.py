"""Leaks and failed allocations. Each check runs in a Python of its own, on Linux with glibc."""

import ctypes
import gc
import itertools
import os
import platform
import re
import subprocess
import threading
from pathlib import Path

import pytest
import torch

from tests.robustness.isolation import address_space_capped, needs_own_allocator, run_alone
from tests.robustness.workloads import Workloads, assert_same
from tools.native_build import CXX

pytestmark = needs_own_allocator

OUT_OF_MEMORY = "CPU out of memory|can't allocate memory|bad_alloc"


class MallocStatistics(ctypes.Structure):
    _fields_ = [("fields", ctypes.c_size_t * 10)]


def allocated_bytes():
    """Unlike the resident size, this shows a leak of a few bytes a call."""
    read = ctypes.CDLL(None).mallinfo2
    read.restype = MallocStatistics
    fields = read().fields
    return fields[4] + fields[7]  # mapped blocks, and the heap's


def growth(call, count):
    """Bytes a call, with the cycle collector off: tensors must not wait for it."""
    for _ in range(50):
        call()
    gc.collect()
    gc.disable()
    before = allocated_bytes()
    for _ in range(count):
        call()
    return (allocated_bytes() - before) / count


def check_flat_memory(*names):
    workloads, kept = Workloads(side=24), []
    assert growth(lambda: kept.append(torch.empty(1)), 1000) > 16, "the measure is blind"
    for name in names:
        bytes_a_call = growth(lambda name=name: workloads.run(name), 1000)
        assert bytes_a_call < 16, f"{name} leaks {bytes_a_call} bytes a call"


@pytest.mark.slow
def test_a_thousand_calls_leave_memory_flat():
    # Without the threads' caches of freed blocks, which count as in use.
    run_alone(check_flat_memory, *Workloads.NAMES, GLIBC_TUNABLES="glibc.malloc.tcache_count=0")


def check_each_failed_allocation(*names):
    fail_after = ctypes.CDLL(None).fail_after
    torch.set_num_threads(2)
    workloads, threads = Workloads(side=48), set()
    for name in names:
        expected = {name: workloads.run(name)}
        for count in itertools.count():
            message = None
            fail_after(count)
            try:
                results = {name: workloads.run(name)}
            except (MemoryError, RuntimeError) as error:
                message = str(error)
            failed_thread = fail_after(-1)
            if message is not None:
                assert re.search(OUT_OF_MEMORY, message), f"{name}, allocation {count}: {message}"
                results = {name: workloads.run(name)}
            assert_same(results, expected)
            if not failed_thread:
                break
            threads.add(failed_thread)
        assert count > 20, f"{name} met only {count} failures"
    assert threads - {threading.get_native_id()}, "nothing failed inside a parallel region"


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="torch may bring its own allocator")
def test_each_allocation_fails_in_turn_and_the_next_call_works(tmp_path):
    source, library = Path(__file__).with_name("failing_allocator.cpp"), tmp_path / "failing.so"
    subprocess.run([*CXX, "-O1", "-shared", "-fPIC", source, "-o", library], check=True)
    # The CRF's training and loss are made of the other workloads' kernels.
    names = [name for name in Workloads.NAMES if name not in ("trained_crf", "crf_loss")]
    run_alone(check_each_failed_allocation, *names, LD_PRELOAD=os.fspath(library))


def check_running_out_of_memory():
    workloads = Workloads(side=200)
    for name in ("filter", "strided_filter", "fused_crf", "strided_loss"):
        expected, failures = {name: workloads.run(name)}, 0
        for room in (int(2**19 * 1.5**step) for step in itertools.count()):
            try:
                with address_space_capped(room):
                    results = {name: workloads.run(name)}
                break
            except (MemoryError, RuntimeError) as error:
                message, failures = str(error), failures + 1
            assert re.search(OUT_OF_MEMORY, message), message
        assert failures > 0, name
        assert_same(results, expected)


def test_running_out_of_memory_is_an_exception():
    # Freed memory goes straight back to the system, so that the cap is what counts.
    run_alone(check_running_out_of_memory, MALLOC_MMAP_THRESHOLD_="65536", MALLOC_ARENA_MAX="1")
