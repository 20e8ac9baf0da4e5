"""A check in checks/ that could not run never looks like one that passed."""

import sys

import pytest

from checks.commands import need, run
from tests.processes import run_python

pytestmark = pytest.mark.unemulated

SAMPLES = """
import pytest
def test_passes(): assert True
def test_skips(): pytest.skip("no such compiler")
"""


@pytest.mark.parametrize(
    ("options", "status"),
    [([], 0), (["--no-skips"], 1), (["--no-skips", "-k", "passes"], 0), (["-k", "skips"], 1)],
)
def test_when_a_skip_fails_the_run(tmp_path, options, status):
    samples = tmp_path / "test_samples.py"
    samples.write_text(SAMPLES)
    command = ["-m", "pytest", "-p", "checks.conftest", "--rootdir", tmp_path, samples, *options]
    result = run_python(*command, check=False, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert result.returncode == status, result.stdout
    assert ("checks that were skipped" in result.stdout) == bool(status)


@pytest.mark.parametrize("status", [0, 1])
def test_a_command_must_end_as_expected(status):
    command = [sys.executable, "-c", f"print('its ' + 'words'); exit({status})"]
    assert run(command, fails=bool(status)) == "its words\n"
    with pytest.raises(pytest.fail.Exception, match="its words"):
        run(command, fails=not status)


def test_a_missing_program_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(pytest.skip.Exception, match=r"clang\+\+ is not on the PATH .*Debian"):
        need("clang++", "Debian's clang")
