"""Runs commands under time limits, and keeps a report and one archive of logs up to date."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

GRACE_SECONDS = 5
POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Step:
    """One command. A stage is one or more of them."""

    stage: str
    name: str
    command: list[str]
    limit_seconds: float
    environment: dict[str, str] = field(default_factory=dict)
    must_print: str = ""
    lines_if_passed: int = 10
    reserved_seconds: float = 0  # Earlier rounds are stopped in time to leave its round so long.

    def stretched(self, factor: float) -> "Step":
        return replace(self, limit_seconds=self.limit_seconds * factor)


@dataclass(frozen=True)
class Result:
    step: Step
    failure: str | None
    seconds: float
    output: str


class Running:
    """A step, from its start until `poll` returns its result."""

    def __init__(
        self, step: Step, root: Path, environment: Mapping[str, str], seconds_left: float
    ) -> None:
        self.step, self.start = step, time.monotonic()
        self.limit_seconds = min(step.limit_seconds, seconds_left)
        self.log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115 (`poll` closes it)
        self.process: subprocess.Popen[bytes] | None = None
        self.why_not_started = "not run: the time budget was spent"
        if self.limit_seconds <= 0:
            return
        variables = {**environment, **step.environment, "PYTHONUNBUFFERED": "1"}
        for name, folder in [("PYTHONPATH", root), ("PATH", Path(sys.executable).parent)]:
            variables[name] = os.pathsep.join(filter(None, [str(folder), environment.get(name)]))
        try:
            self.process = subprocess.Popen(
                step.command,
                cwd=root,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=self.log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            self.why_not_started = f"could not start {step.command[0]}: {error.strerror}"

    def poll(self) -> Result | None:
        seconds = time.monotonic() - self.start
        failure: str | None
        if self.process is None:
            failure = self.why_not_started
        elif (status := self.process.poll()) is not None:
            failure = f"exit status {status}" if status else None
        elif seconds > self.limit_seconds:
            failure = f"stopped after {self.limit_seconds:.0f} s"
        else:
            return None
        self.stop()
        with self.log:
            self.log.seek(0)
            output = self.log.read()
        if failure is None and self.step.must_print not in output:
            failure = f"did not print `{self.step.must_print}`"
        return Result(self.step, failure, seconds, output)

    def stop(self) -> None:
        """Interrupts first, which lets pytest list the failures so far."""
        process, self.process = self.process, None
        if process is None:
            return
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def excerpt(result: Result) -> str:
    lines = [line[:300] for line in result.output.rstrip().splitlines()]
    keep = max(result.step.lines_if_passed, 80 if result.failure else 0)
    if len(lines) > keep:
        omitted = len(lines) - keep
        lines = [f"[{omitted} earlier lines are in {result.step.name}.log]", *lines[omitted:]]
    settings = [f"{name}={value}" for name, value in result.step.environment.items()]
    return "\n".join([f"$ {shlex.join([*settings, *result.step.command])}", *lines])


def verdict(result: Result) -> str:
    return f"FAILED ({result.failure})" if result.failure else "passed"


def render(steps: list[Step], results: Mapping[str, Result]) -> str:
    table = ["# torchops on a GPU", "", "| Stage | Step | Result | Seconds |", "|---|---|---|--:|"]
    sections = []
    for step in steps:
        result = results.get(step.name)
        cells = [verdict(result), f"{result.seconds:.0f}"] if result else ["unfinished", ""]
        table.append(f"| {' | '.join([step.stage, step.name, *cells])} |")
        sections += ["", f"## {step.name}", "", "```", excerpt(result), "```"] if result else []
    return "\n".join([*table, *sections, ""])


def write_report(folder: Path, steps: list[Step], results: Mapping[str, Result]) -> None:
    (folder / "gpu-report.md").write_text(render(steps, results))
    with zipfile.ZipFile(folder / "gpu-logs.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, result in results.items():
            archive.writestr(f"{name}.log", result.output)


def allowance(rounds: list[list[Step]], seconds_left: float) -> float:
    """For the first of the rounds that are left. If time is short, the earlier reserve wins."""
    own, *later = (max((step.reserved_seconds for step in steps), default=0) for steps in rounds)
    return max(seconds_left - sum(later), min(own, seconds_left))


def run_rounds(
    rounds: list[list[Step]],
    root: Path,
    folder: Path,
    budget_seconds: float,
    environment: Mapping[str, str] | None = None,
) -> bool:
    """Returns whether all passed. The report is kept current, in case this process is killed."""
    folder.mkdir(parents=True, exist_ok=True)
    all_steps = [step for steps in rounds for step in steps]
    deadline = time.monotonic() + budget_seconds
    results: dict[str, Result] = {}
    write_report(folder, all_steps, results)
    for index, steps in enumerate(rounds):
        seconds_left = allowance(rounds[index:], deadline - time.monotonic())
        running = [Running(step, root, environment or os.environ, seconds_left) for step in steps]
        try:
            while unfinished := [run for run in running if run.step.name not in results]:
                time.sleep(POLL_SECONDS)
                for result in filter(None, map(Running.poll, unfinished)):
                    results[result.step.name] = result
                    write_report(folder, all_steps, results)
                    name, seconds = result.step.name, result.seconds
                    print(f"{name}: {verdict(result)} in {seconds:.0f} s", flush=True)
        finally:
            for run in running:
                run.stop()
    print(f"Wrote {folder / 'gpu-report.md'}")
    return not any(result.failure for result in results.values())
