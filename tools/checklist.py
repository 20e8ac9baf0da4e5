"""Runs named checks one after another, and reports each as passed, skipped or failed."""

import argparse
import os
import shlex
import shutil
import subprocess
import time
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path

from tools.native_build import BuildError, Words

OUTPUT_SHOWN = 6000  # characters, from the end


class Skipped(Exception):
    """This machine lacks something that the check needs."""


class Failed(Exception):
    pass


def expect(condition: object, message: str) -> None:
    if not condition:
        raise Failed(message)


def need(program: str, source: str) -> str:
    """The program's path. Without it, the check is skipped."""
    path = shutil.which(program)
    if path is None:
        raise Skipped(f"{program} is not on the PATH (it comes with {source})")
    return path


def run(
    command: Words, cwd: Path, environment: Mapping[str, str] = os.environ, *, fails: bool = False
) -> str:
    """Both streams of a command that must succeed, or with `fails` must not."""
    words = [str(word) for word in command]
    result = subprocess.run(
        words,
        cwd=cwd,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    expect(
        (result.returncode != 0) == fails,
        f"`{shlex.join(words)}` exited with {result.returncode}:\n{result.stdout[-OUTPUT_SHOWN:]}",
    )
    return result.stdout


def argument_parser(description: str | None, names: list[str]) -> argparse.ArgumentParser:
    def known(name: str) -> str:
        if name not in names:
            raise argparse.ArgumentTypeError(f"{name} is not one of {', '.join(names)}")
        return name

    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "checks", nargs="*", type=known, default=names, help=f"default: {' '.join(names)}"
    )
    parser.add_argument("--strict", action="store_true", help="count a skipped check as failed")
    return parser


def run_checks(names: list[str], check: Callable[[str], str], strict: bool) -> int:
    """`check(name)` returns what it found. The exit status is 0 if any passed and none failed."""
    outcomes: dict[str, list[str]] = {"passed": [], "SKIPPED": [], "FAILED": []}
    for name in names:
        print(f"{name} ...", end=" ", flush=True)
        start = time.monotonic()
        try:
            outcome, detail = "passed", check(name)
        except Skipped as reason:
            outcome, detail = "SKIPPED", str(reason)
        except (Failed, BuildError) as error:
            outcome, detail = "FAILED", str(error)
        except Exception:
            outcome, detail = "FAILED", traceback.format_exc()
        print(f"{outcome} in {time.monotonic() - start:.0f} s: {detail}", flush=True)
        outcomes[outcome].append(name)
    for outcome, checks in outcomes.items():
        if checks:
            print(f"{len(checks)} {outcome}: {' '.join(checks)}")
    unmet = outcomes["FAILED"] or (strict and outcomes["SKIPPED"])
    return 1 if unmet or not outcomes["passed"] else 0
