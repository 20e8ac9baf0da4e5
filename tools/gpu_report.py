"""Builds torchops in place, checks and times it on a GPU, and writes gpu-report.md.

Uses the Python that runs it, which needs a CUDA build of torch, setuptools, ninja and the test
dependencies. Installs nothing.
"""

import argparse
import contextlib
import importlib.util
import os
import shlex
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUDGET_SECONDS = 570  # Ten minutes, less the time to stop a stage and write the report.
GRACE_SECONDS = 5
MAX_TEST_WORKERS = 8  # Each holds a CUDA context.
PYTEST = [sys.executable, "-m", "pytest", "-q", "--device=cuda", "--tb=short", "--maxfail=25"]
DESCRIBE_TORCH = (
    "import sys, torch; print('Python', sys.version.split()[0], 'with torch', torch.__version__); "
    "print(torch.cuda.get_device_properties(0))"
)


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


@dataclass(frozen=True)
class Result:
    step: Step
    failure: str | None
    seconds: float
    output: str


def pytest_step(stage: str, marks: str, limit_seconds: float) -> Step:
    command = [*PYTEST, "-m", marks]
    if importlib.util.find_spec("xdist"):
        command += ["-n", "auto", f"--maxprocesses={MAX_TEST_WORKERS}"]
    # pytest also exits with 0 when it has skipped every test.
    return Step(stage, stage, command, limit_seconds, {"OMP_NUM_THREADS": "2"}, " passed")


def sanitizer_step(tool: str, clean_summary: str) -> Step:
    command = [
        *["compute-sanitizer", "--tool", tool, "--kernel-name", "kns=torchops"],
        *["--error-exitcode", "1", "--print-limit", "20", "--launch-timeout", "0"],
        # torch probes the driver with calls that may fail, and torchops checks each of its own.
        *["--report-api-errors", "no"],
        *PYTEST,
        *["-m", "sanitize"],
    ]
    # Inside one of the caching allocator's blocks, an overrun would go unseen.
    return Step(tool, tool, command, 90, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}, clean_summary)


def plan(root: Path) -> list[Step]:
    """Every step, with the one that can best be spared last."""
    python = sys.executable
    build = [python, "setup.py", "build_ext", "--inplace"]
    benchmarks = sorted(root.glob("benchmarks/*_cuda.py"))
    return [
        Step("environment", "driver", ["nvidia-smi"], 20, lines_if_passed=30),
        Step("environment", "nvcc", ["nvcc", "--version"], 20),
        Step("environment", "torch", [python, "-c", DESCRIBE_TORCH], 60),
        Step("build", "build", build, 300, {"TORCHOPS_CUDA": "1"}, lines_if_passed=0),
        Step("build", "import", [python, "-m", "torchops"], 60, {}, "cuda: [", lines_if_passed=20),
        pytest_step("tests", "not slow", 180),
        sanitizer_step("memcheck", "ERROR SUMMARY: 0 errors"),
        sanitizer_step("racecheck", "RACECHECK SUMMARY: 0 hazards"),
        *(
            Step("benchmarks", path.stem, [python, str(path.relative_to(root))], 120, {}, "", 500)
            for path in benchmarks
        ),
        pytest_step("slow-tests", "slow", 180),
    ]


def stop(process: subprocess.Popen[bytes]) -> None:
    """Interrupts first, which lets pytest list the failures so far."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def execute(step: Step, root: Path, log: Path, limit_seconds: float) -> str | None:
    """Runs the step's command, and returns why it failed, if it did."""
    environment = {**os.environ, **step.environment, "PYTHONUNBUFFERED": "1"}
    for name, folder in [("PYTHONPATH", root), ("PATH", Path(sys.executable).parent)]:
        environment[name] = os.pathsep.join(filter(None, [str(folder), os.environ.get(name)]))
    with log.open("wb") as output:
        if limit_seconds <= 0:
            return "not run: the time budget was spent"
        try:
            process = subprocess.Popen(
                step.command,
                cwd=root,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            return f"could not start {step.command[0]}: {error.strerror}"
        try:
            status = process.wait(limit_seconds)
        except subprocess.TimeoutExpired:
            return f"stopped after {limit_seconds:.0f} s"
        finally:
            stop(process)
    return f"exit status {status}" if status else None


def run_step(step: Step, root: Path, folder: Path, seconds_left: float) -> Result:
    log = folder / f"{step.name}.log"
    start = time.monotonic()
    failure = execute(step, root, log, min(step.limit_seconds, seconds_left))
    output = log.read_text(errors="replace")
    if failure is None and step.must_print not in output:
        failure = f"did not print `{step.must_print}`"
    return Result(step, failure, time.monotonic() - start, output)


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


def render(steps: list[Step], results: list[Result]) -> str:
    lines = ["# torchops on a GPU", "", "| Stage | Step | Result | Seconds |", "|---|---|---|--:|"]
    for result in results:
        cells = [result.step.stage, result.step.name, verdict(result), f"{result.seconds:.0f}"]
        lines.append(f"| {' | '.join(cells)} |")
    lines += [f"| {step.stage} | {step.name} | unfinished | |" for step in steps[len(results) :]]
    for result in results:
        lines += ["", f"## {result.step.name}", "", "```", excerpt(result), "```"]
    return "\n".join([*lines, ""])


def run_steps(steps: list[Step], root: Path, folder: Path, budget_seconds: float) -> bool:
    """Returns whether all passed. The report is kept current, in case this process is killed."""
    folder.mkdir(parents=True, exist_ok=True)
    report = folder / "gpu-report.md"
    deadline = time.monotonic() + budget_seconds
    results: list[Result] = []
    report.write_text(render(steps, results))
    for step in steps:
        results.append(run_step(step, root, folder, deadline - time.monotonic()))
        report.write_text(render(steps, results))
        print(f"{step.name}: {verdict(results[-1])} in {results[-1].seconds:.0f} s", flush=True)
    print(f"Wrote {report}")
    return not any(result.failure for result in results)


def main() -> int:
    steps = plan(ROOT)
    stages = list(dict.fromkeys(step.stage for step in steps))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"run only these of: {', '.join(stages)}")
    parser.add_argument("--out", type=Path, default=ROOT / "out", help="the report's folder")
    parser.add_argument("--budget", type=float, default=BUDGET_SECONDS, help="seconds in all")
    options = parser.parse_args()
    if unknown := set(options.stages) - set(stages):
        parser.error(f"stages must be among {stages}, got {sorted(unknown)}")
    chosen = [step for step in steps if step.stage in (options.stages or stages)]
    return 0 if run_steps(chosen, ROOT, options.out.resolve(), options.budget) else 1


if __name__ == "__main__":
    sys.exit(main())
