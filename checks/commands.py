"""Running other programs."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
OUTPUT_SHOWN = 6000  # characters, from the end


def need(program: str, source: str) -> str:
    """The program's path. Without it, the check is skipped."""
    path = shutil.which(program)
    if path is None:
        pytest.skip(f"{program} is not on the PATH (it comes with {source})")
    return path


def run(
    command: Sequence[str | Path],
    cwd: Path = ROOT,
    environment: Mapping[str, str] = os.environ,
    *,
    fails: bool = False,
) -> str:
    """Both streams of a command that must succeed, or with `fails` must not."""
    result = subprocess.run(
        command,
        cwd=cwd,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if (result.returncode != 0) != fails:
        words = shlex.join(map(str, command))
        pytest.fail(f"`{words}` exited with {result.returncode}:\n{result.stdout[-OUTPUT_SHOWN:]}")
    return result.stdout
