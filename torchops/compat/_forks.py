"""Keeps the NumPy drop-ins from hanging in a forked process, such as a Pool's worker.

OpenMP's threads do not survive a fork. If the thread that forked had used them, its copy in the
child waits for them forever, and nothing tells whether it had. So that thread works alone.
"""

import functools
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import ParamSpec, TypeVar

import torch

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC


def _is_known_to_be_forked() -> bool:
    try:
        status = Path("/proc/self/stat").read_bytes()
    except OSError:
        return False
    flags = status.rpartition(b")")[2].split()[6]  # The name, in brackets, may hold anything.
    return bool(int(flags) & _FORKED_WITHOUT_EXEC)


# A worker may be the first to import this, long after the fork.
_unforked_pid = None if _is_known_to_be_forked() else os.getpid()


def safe_after_fork(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    @functools.wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        # In a child, Python's main thread is the one that forked.
        if os.getpid() == _unforked_pid or threading.current_thread() != threading.main_thread():
            return function(*args, **kwargs)
        threads = torch.get_num_threads()
        if threads == 1:
            return function(*args, **kwargs)
        torch.set_num_threads(1)
        try:
            return function(*args, **kwargs)
        finally:
            torch.set_num_threads(threads)

    return call
