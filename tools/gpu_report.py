"""Builds torchops in place, checks and times it on a GPU, and writes gpu-report.md and its logs.

Uses the Python that runs it, which needs a CUDA build of torch, setuptools, ninja and the test
dependencies. Installs nothing.
"""

import argparse
import importlib.util
import sys
from pathlib import Path

from tools import emulate
from tools.gpu_steps import Step, run_rounds
from tools.native_build import ROOT

BUDGET_SECONDS = 570  # Ten minutes, less the time to stop a step and write the report.
MAX_TEST_WORKERS = 8  # Each holds a CUDA context.
DESCRIBE_TORCH = (
    "import sys, torch; print('Python', sys.version.split()[0], 'with torch', torch.__version__); "
    "print(torch.cuda.get_device_properties(0))"
)
# Only what this machine runs: "native" is the architecture of each visible GPU.
BUILD_SWITCHES = {
    "TORCHOPS_CUDA": "1",
    "TORCHOPS_CPU": "baseline",
    "TORCH_CUDA_ARCH_LIST": "native",
}


def pytest_command(device: str, marks: str) -> list[str]:
    options = ["-q", f"--device={device}", "--tb=short", "--maxfail=50", "-m", marks]
    return [sys.executable, "-m", "pytest", *options]


def pytest_step(stage: str, device: str, marks: str, limit_seconds: float) -> Step:
    command = pytest_command(device, marks)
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
        *pytest_command("cuda", "sanitize"),
    ]
    # Inside one of the caching allocator's blocks, an overrun would go unseen.
    return Step(tool, tool, command, 120, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}, clean_summary)


def benchmark_step(stage: str, script: Path, *arguments: str) -> Step:
    command = [sys.executable, f"benchmarks/{script.name}", *arguments]
    return Step(stage, script.stem + "".join(arguments), command, 90, lines_if_passed=500)


def benchmark_rounds(root: Path) -> list[list[Step]]:
    return [[benchmark_step("benchmarks", s)] for s in sorted(root.glob("benchmarks/*_cuda.py"))]


def plan(root: Path) -> list[list[Step]]:
    """Rounds of steps that run side by side, the most telling first. What is timed runs alone."""
    python = sys.executable
    build = [python, "setup.py", "build_ext", "--inplace"]
    return [
        [
            Step("environment", "driver", ["nvidia-smi"], 20, lines_if_passed=30),
            Step("environment", "nvcc", ["nvcc", "--version"], 20),
            Step("environment", "torch", [python, "-c", DESCRIBE_TORCH], 60),
            Step("build", "build", build, 240, BUILD_SWITCHES, lines_if_passed=0),
        ],
        [
            Step("build", "import", [python, "-m", "torchops"], 60, {}, "cuda: [", 20),
            pytest_step("tests", "cuda", "not slow", 180),
            sanitizer_step("memcheck", "ERROR SUMMARY: 0 errors"),
        ],
        *benchmark_rounds(root),
        [
            sanitizer_step("racecheck", "RACECHECK SUMMARY: 0 hazards"),
            pytest_step("slow-tests", "cuda", "slow", 150),
        ],
        [benchmark_step("compiled", Path("logits_cuda.py"), "--compiled")],
    ]


def rehearsal_plan(root: Path) -> list[list[Step]]:
    """The steps that need no hardware, for the emulator, on which the benchmarks shrink."""
    tests = pytest_step("tests", "cpu", "sanitize", 300)
    compiled = benchmark_step("compiled", Path("logits_cuda.py"), "--compiled")
    return [[tests], *benchmark_rounds(root), [compiled]]


def main() -> int:
    stages = list(dict.fromkeys(step.stage for steps in plan(ROOT) for step in steps))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"run only these of: {', '.join(stages)}")
    parser.add_argument("--out", type=Path, default=ROOT / "out", help="the report's folder")
    parser.add_argument("--budget", type=float, default=BUDGET_SECONDS, help="seconds in all")
    parser.add_argument("--rehearse", action="store_true", help="run on the emulator instead")
    options = parser.parse_args()
    if unknown := set(options.stages) - set(stages):
        parser.error(f"stages must be among {stages}, got {sorted(unknown)}")
    rounds = rehearsal_plan(ROOT) if options.rehearse else plan(ROOT)
    environment = emulate.environment(emulate.build_library()) if options.rehearse else None
    chosen = [[s for s in steps if s.stage in (options.stages or stages)] for steps in rounds]
    return 0 if run_rounds(chosen, ROOT, options.out.resolve(), options.budget, environment) else 1


if __name__ == "__main__":
    sys.exit(main())
