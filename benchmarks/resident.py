"""Peak resident memory, on Linux with glibc."""

import ctypes
import multiprocessing
from collections.abc import Callable
from pathlib import Path
from typing import Any


def _status_mib(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def in_fresh_process(function: Callable[..., float], *arguments: Any) -> float:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def peak_resident_mib(function: Callable[[], Any]) -> float:
    """How far one call raises the process's resident memory, its result included."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _status_mib("VmRSS")
    function()
    return _status_mib("VmHWM") - before
