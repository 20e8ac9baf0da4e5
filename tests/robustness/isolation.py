"""For checks that change or measure a whole process."""

import contextlib
import platform
import resource
from pathlib import Path

import pytest

import torchops
from tests.processes import run_python

_LIBC, _VERSION = platform.libc_ver()
needs_own_allocator = pytest.mark.skipif(
    _LIBC != "glibc"
    or tuple(map(int, _VERSION.split("."))) < (2, 35)
    or torchops.info()["cpu"] in ("sanitized", "emulated"),
    reason="needs the allocator of glibc 2.35 or later",
)


def run_alone(check, *arguments, **environment):
    name = check.__name__
    run_python("-c", f"from {check.__module__} import {name}; {name}{arguments!r}", **environment)


@contextlib.contextmanager
def address_space_capped(room):
    """The process may map `room` more bytes."""
    before = resource.getrlimit(resource.RLIMIT_AS)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + room, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
