"""A check that could not run never looks like one that passed."""

import sys

import pytest

from tools import check_compilers
from tools.checklist import Failed, Skipped, expect, run, run_checks


def check(name):
    if name == "skips":
        raise Skipped("no such compiler")
    expect(name != "fails", "wrong number")
    return str(1 / (name != "crashes"))


@pytest.mark.parametrize(
    ("names", "strict", "status", "printed"),
    [
        (["passes"], True, 0, "1 passed: passes"),
        (["passes", "skips"], False, 0, "1 SKIPPED: skips"),
        (["passes", "skips"], True, 1, "no such compiler"),
        (["skips"], False, 1, "no such compiler"),
        (["fails", "passes"], False, 1, "wrong number"),
        (["crashes", "passes"], False, 1, "ZeroDivisionError"),
    ],
)
def test_status_and_report(capsys, names, strict, status, printed):
    assert run_checks(names, check, strict) == status
    output = capsys.readouterr().out
    assert printed in output
    assert all(f"{name} ..." in output for name in names)


@pytest.mark.parametrize("status", [0, 1])
def test_a_command_must_end_as_expected(tmp_path, status):
    command = [sys.executable, "-c", f"print('its ' + 'words'); exit({status})"]
    assert run(command, tmp_path, fails=bool(status)) == "its words\n"
    with pytest.raises(Failed, match="its words"):
        run(command, tmp_path, fails=not status)


@pytest.mark.parametrize("name", check_compilers.CHECKS)
def test_a_missing_compiler_is_named(monkeypatch, tmp_path, name):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(Skipped, match="is not on the PATH"):
        check_compilers.CHECKS[name]()
