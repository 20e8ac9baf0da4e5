"""The GPU report's handling of stages, with small Python commands in their place."""

import subprocess
import sys

import pytest

from tools import gpu_report
from tools.gpu_report import Step


def python_step(name, code, limit_seconds=30, **options):
    return Step(name, name, [sys.executable, "-c", code], limit_seconds, **options)


@pytest.fixture
def run(tmp_path):
    def run(*steps, budget=60):
        passed = gpu_report.run_steps(list(steps), tmp_path, tmp_path / "out", budget)
        return passed, (tmp_path / "out" / "gpu-report.md").read_text()

    return run


def test_a_step_gets_its_environment_and_its_output_is_reported(run):
    code = "import os; print(os.environ['WORD'] * 2)"
    passed, report = run(python_step("echo", code, environment={"WORD": "ab"}, must_print="abab"))
    assert passed
    assert "| echo | echo | passed |" in report
    assert "\nabab\n" in report


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (python_step("bad", "raise SystemExit(3)"), "exit status 3"),
        (python_step("bad", "print('2 errors')", must_print="0 errors"), "did not print"),
        (python_step("bad", "import time; time.sleep(60)", 0.2), "stopped after"),
        (Step("bad", "bad", ["./absent"], 30), "could not start ./absent"),
    ],
)
def test_it_goes_on_after_a_failure(run, step, reason):
    passed, report = run(step, python_step("next", "pass"))
    assert not passed
    assert f"| bad | FAILED ({reason}" in report
    assert "| next | passed |" in report


def test_the_budget_caps_a_step_and_fails_the_rest(run):
    slow = python_step("slow", "import time; time.sleep(60)")
    passed, report = run(slow, python_step("next", "pass"), budget=0.2)
    assert not passed
    assert "| slow | FAILED (stopped after 0 s)" in report
    assert "| next | FAILED (not run" in report


@pytest.mark.slow
def test_a_step_that_ignores_the_interrupt_is_killed_with_its_children(run, monkeypatch):
    monkeypatch.setattr(gpu_report, "GRACE_SECONDS", 0.1)
    code = (
        "import fcntl, os, signal, time; signal.signal(signal.SIGINT, signal.SIG_IGN); "
        "lock = open('lock', 'w'); fcntl.flock(lock, fcntl.LOCK_EX); os.fork(); time.sleep(60)"
    )
    take_lock = "import fcntl; fcntl.flock(open('lock'), fcntl.LOCK_EX)"
    _, report = run(python_step("stubborn", code, 2), python_step("free", take_lock, 5))
    assert "| stubborn | FAILED (stopped after 2 s)" in report
    assert "| free | passed |" in report


def test_the_report_exists_before_the_run_ends(run):
    code = "print(open('out/gpu-report.md').read())"
    peek = python_step("peek", code, must_print="| peek | unfinished |")
    assert run(python_step("first", "pass"), peek)[0]


def test_long_output_keeps_its_end_and_names_its_log(run, tmp_path):
    _, report = run(python_step("long", "print(*range(100), sep='\\n')", lines_if_passed=2))
    assert "[98 earlier lines are in long.log]\n98\n99\n" in report
    assert (tmp_path / "out" / "long.log").read_text().startswith("0\n1\n")


def test_every_cuda_benchmark_is_planned(tmp_path):
    (tmp_path / "benchmarks").mkdir()
    for name in ("a_cuda", "a_cpu", "b_cuda"):
        (tmp_path / "benchmarks" / f"{name}.py").touch()
    names = [step.name for step in gpu_report.plan(tmp_path) if step.stage == "benchmarks"]
    assert names == ["a_cuda", "b_cuda"]


def test_a_stage_runs_alone_and_its_failure_is_the_exit_status(tmp_path):
    command = [sys.executable, gpu_report.__file__, "--out", tmp_path, "--budget=0"]
    assert subprocess.run([*command, "racecheck"], capture_output=True).returncode == 1
    report = (tmp_path / "gpu-report.md").read_text()
    assert "## racecheck" in report
    assert "memcheck" not in report
    assert b"stages must be among" in subprocess.run([*command, "race"], capture_output=True).stderr
