"""The GPU report's handling of stages, with small Python commands in their place."""

import sys
import zipfile

import pytest

from tests.processes import ROOT, run_python
from tools import gpu_report, gpu_steps
from tools.gpu_steps import Step


def python_step(name, code, limit_seconds=30, **options):
    return Step(name, name, [sys.executable, "-c", code], limit_seconds, **options)


@pytest.fixture
def run(tmp_path):
    def run(*steps, budget=60, together=False):
        rounds = [list(steps)] if together else [[step] for step in steps]
        passed = gpu_steps.run_rounds(rounds, tmp_path, tmp_path / "out", budget)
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
    monkeypatch.setattr(gpu_steps, "GRACE_SECONDS", 0.1)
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
    assert zipfile.Path(tmp_path / "out/gpu-logs.zip", "long.log").read_text().startswith("0\n1\n")
    assert len(list((tmp_path / "out").iterdir())) == 2


def test_the_steps_of_a_round_run_side_by_side(run):
    meet = "import os\nopen('{}', 'w')\nwhile not os.path.exists('{}'): pass"
    steps = [python_step(own, meet.format(own, other)) for own, other in ("ab", "ba")]
    assert run(*steps, together=True)[0]


def test_every_cuda_benchmark_is_planned(tmp_path):
    (tmp_path / "benchmarks").mkdir()
    for name in ("a_cuda", "a_cpu", "b_cuda"):
        (tmp_path / "benchmarks" / f"{name}.py").touch()
    rounds = [steps for steps in gpu_report.plan(tmp_path) if steps[-1].stage == "benchmarks"]
    assert [[step.name for step in steps] for steps in rounds] == [["a_cuda"], ["b_cuda"]]


def test_the_benchmarks_get_their_time_even_if_every_step_hangs():
    rounds, left, given = gpu_report.plan(ROOT), gpu_report.BUDGET_SECONDS, {}
    for index, steps in enumerate(rounds):
        allowed = gpu_steps.allowance(rounds[index:], left)
        given |= {step.name: min(step.limit_seconds, max(allowed, 0)) for step in steps}
        left -= max(given[step.name] for step in steps) + gpu_steps.GRACE_SECONDS
    assert given["build"] == 240
    assert given["tests"] >= 120
    assert min(given[script.stem] for script in ROOT.glob("benchmarks/*_cuda.py")) >= 10
    assert gpu_report.BUDGET_SECONDS - left <= 600


def test_a_step_is_stopped_to_leave_a_later_one_its_reserve(run):
    slow = python_step("slow", "import time; time.sleep(60)")
    _, report = run(slow, python_step("next", "pass", reserved_seconds=59.8))
    assert "| slow | FAILED (stopped after 0 s)" in report
    assert "| next | passed |" in report


def test_a_stage_runs_alone_and_its_failure_is_the_exit_status(tmp_path):
    command = ["-m", "tools.gpu_report", "--out", tmp_path, "--budget=0"]
    assert run_python(*command, "racecheck", check=False).returncode == 1
    report = (tmp_path / "gpu-report.md").read_text()
    assert "## racecheck" in report
    assert "memcheck" not in report
    assert "stages must be among" in run_python(*command, "race", check=False).stdout


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the emulator needs Linux and g++")
def test_the_benchmarks_run_on_the_emulator(tmp_path):
    run_python("-m", "tools.gpu_report", "build", "benchmarks", "--out", tmp_path, "--rehearse")
    report = (tmp_path / "gpu-report.md").read_text()
    for title in ("The target, ms", "`linear_kl_div`", "One shard of a vocabulary", "Direct sums"):
        assert f"### {title}" in report


SPOILING_TESTS = """
import torch

def test_before(): pass

def test_crash():
    def synchronize(): raise RuntimeError("an illegal memory access")
    torch.cuda.is_initialized, torch.cuda.synchronize = lambda: True, synchronize

def test_after(): pass
"""


@pytest.mark.slow
def test_a_crashing_kernel_fails_only_its_own_test(tmp_path):
    (tmp_path / "test_spoil.py").write_text(SPOILING_TESTS)
    command = ["-m", "pytest", "-n1", "-p", "tests.conftest", "-c", ROOT / "pyproject.toml"]
    output = run_python(*command, tmp_path, check=False).stdout
    assert "test_crash spoilt the CUDA context: an illegal memory access" in output
    assert "1 failed, 2 passed" in output
