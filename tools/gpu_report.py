"""Builds torchops in place, checks and times it on a GPU, and writes gpu-report.md and its logs.

Uses the Python that runs it, which needs a CUDA build of torch, setuptools, ninja and the test
dependencies. Installs nothing.
"""

import argparse
import importlib.util
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from tools import emulate
from tools.gpu_steps import Step, run_rounds
from tools.native_build import ROOT

BUDGET_SECONDS = 570  # Ten minutes, less the time to stop a step and write the report.
MAX_TEST_WORKERS = 8  # Each holds a CUDA context.
# Only what this machine runs: "native" is the architecture of each visible GPU.
BUILD_SWITCHES = {
    "TORCHOPS_CUDA": "1",
    "TORCHOPS_CPU": "baseline",
    "TORCH_CUDA_ARCH_LIST": "native",
}
# A test that needs a download then fails or skips at once.
TEST_SETTINGS = {"OMP_NUM_THREADS": "2", "HF_HUB_OFFLINE": "1"}


@dataclass(frozen=True)
class Target:
    """All that differs between a run on a GPU and its rehearsal."""

    device: str
    build_arguments: tuple[str, ...]
    loaded: str  # what `python -m torchops` then prints
    marks: str | None = None  # of the only tests to run


GPU = Target("cuda", ("setup.py", "build_ext", "--inplace"), "cuda: [")
EMULATOR = Target("cpu", ("-m", "tools.emulate", "--version"), "cpu: emulated", "sanitize")


def pytest_command(target: Target, marks: str) -> list[str]:
    options = ["-q", "--tb=short", "--maxfail=50", "--continue-on-collection-errors"]
    options += [f"--device={target.device}", "-m", target.marks or marks]
    return [sys.executable, "-m", "pytest", *options]


def pytest_step(stage: str, target: Target, marks: str, reserved_seconds: float = 0) -> Step:
    command = pytest_command(target, marks)
    if importlib.util.find_spec("xdist"):
        # A kernel's crash costs a worker, and by default few are replaced.
        command += ["-n", "auto", f"--maxprocesses={MAX_TEST_WORKERS}", "--max-worker-restart=50"]
    # pytest also exits with 0 when it has skipped every test.
    return Step(stage, stage, command, 180, TEST_SETTINGS, " passed", 10, reserved_seconds)


def sanitizer_step(tool: str, target: Target, clean_summary: str) -> Step:
    command = [
        *["compute-sanitizer", "--tool", tool, "--kernel-name", "kns=torchops"],
        *["--error-exitcode", "1", "--print-limit", "20", "--launch-timeout", "0"],
        # torch probes the driver with calls that may fail, and torchops checks each of its own.
        *["--report-api-errors", "no"],
        *pytest_command(target, "sanitize"),
    ]
    # Inside one of the caching allocator's blocks, an overrun would go unseen.
    return Step(tool, tool, command, 120, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}, clean_summary)


def benchmark_step(stage: str, script: Path, *arguments: str, reserved_seconds: float = 0) -> Step:
    command = [sys.executable, f"benchmarks/{script.name}", *arguments]
    name = script.stem + "".join(arguments)
    return Step(stage, name, command, 90, lines_if_passed=500, reserved_seconds=reserved_seconds)


def plan(root: Path, target: Target = GPU) -> list[list[Step]]:
    """Rounds of steps that run side by side, the most telling first. What is timed runs alone."""
    python = sys.executable
    build = [python, *target.build_arguments]
    scripts = sorted(root.glob("benchmarks/*_cuda.py"))
    return [
        [
            Step("environment", "driver", ["nvidia-smi"], 20, lines_if_passed=30),
            Step("environment", "nvcc", ["nvcc", "--version"], 20),
            Step(
                "build",
                "build",
                build,
                240,
                BUILD_SWITCHES,
                lines_if_passed=0,
                reserved_seconds=240,
            ),
        ],
        [
            Step("build", "import", [python, "-m", "torchops"], 60, {}, target.loaded, 20),
            pytest_step("tests", target, "not slow and not compiles", reserved_seconds=120),
            sanitizer_step("memcheck", target, "ERROR SUMMARY: 0 errors"),
        ],
        *([benchmark_step("benchmarks", script, reserved_seconds=35)] for script in scripts),
        [
            sanitizer_step("racecheck", target, "RACECHECK SUMMARY: 0 hazards"),
            pytest_step("slow-tests", target, "slow or compiles"),
        ],
        [benchmark_step("compiled", Path("logits_cuda.py"), "--compiled")],
    ]


def rehearsal_environment(library: Path) -> dict[str, str]:
    """An H100 that a crash spoils, and stand-ins for the programs that need a real one."""
    path = os.pathsep.join([str(emulate.EMULATOR / "programs"), *os.get_exec_path()])
    device = {"TORCHOPS_EMULATOR_GPU": "H100", "TORCHOPS_EMULATOR_SPOILS": "1"}
    return emulate.environment(library) | device | {"PATH": path}


def main() -> int:
    stages = list(dict.fromkeys(step.stage for steps in plan(ROOT) for step in steps))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"run only these of: {', '.join(stages)}")
    parser.add_argument("--out", type=Path, default=ROOT / "out", help="the report's folder")
    parser.add_argument("--budget", type=float, default=BUDGET_SECONDS, help="seconds in all")
    parser.add_argument(
        "--rehearse",
        nargs="?",
        const=emulate.LIBRARY,
        type=Path,
        metavar="LIBRARY",
        help="run on the emulator instead, or on a build of it with a planted fault",
    )
    options = parser.parse_args()
    if unknown := set(options.stages) - set(stages):
        parser.error(f"stages must be among {stages}, got {sorted(unknown)}")
    environment = rehearsal_environment(options.rehearse.resolve()) if options.rehearse else None
    slack = max(options.budget / BUDGET_SECONDS, 1)  # A slower machine needs longer for each step.
    rounds = [
        [step.stretched(slack) for step in steps if step.stage in (options.stages or stages)]
        for steps in plan(ROOT, EMULATOR if options.rehearse else GPU)
    ]
    return 0 if run_rounds(rounds, ROOT, options.out.resolve(), options.budget, environment) else 1


if __name__ == "__main__":
    sys.exit(main())
