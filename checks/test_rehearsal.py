"""The whole GPU report, on the emulator, with a fault that only the cloud's kernels have."""

import re
import sys

import pytest

from tests.emulator.mutants import build_mutant
from tests.processes import run_python

CLOUD = "direct/cuda/cloud.cu"


@pytest.mark.skipif(sys.platform != "linux", reason="the emulator needs Linux and g++")
def test_a_crashing_kernel_fails_the_steps_that_launch_it_and_no_others(tmp_path):
    unguarded = "  if (!target.exists()) return;\n"
    library = build_mutant(tmp_path / "cloud_tail", CLOUD, CLOUD, unguarded, "")
    out = tmp_path / "out"
    command = ["-m", "tools.gpu_report", "--budget=1800", "--out", out, "--rehearse", library]
    assert run_python(*command, check=False).returncode == 1
    report = (out / "gpu-report.md").read_text()
    results = dict(
        re.findall(r"^\| [\w-]+ \| ([\w-]+) \| (passed|FAILED.*) \| \d+ \|$", report, re.M)
    )
    failures = {step: result for step, result in results.items() if result != "passed"}
    crashing = ["tests", "memcheck", "direct_cuda", "racecheck", "slow-tests"]
    assert failures == dict.fromkeys(crashing, "FAILED (exit status 1)"), report
    assert {"build", "import", "crf_cuda", "linear_cuda", "logits_cuda--compiled"} < set(results)
    assert re.search(r"spoilt the CUDA context: out-of-bounds .*\n.*cloud\.cu", report)
    assert re.search(r"^\d failed, \d\d+ passed", report, re.M), (
        "the tests must go on after a crash"
    )
    assert sorted(path.name for path in out.iterdir()) == ["gpu-logs.zip", "gpu-report.md"]
