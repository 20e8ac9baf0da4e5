"""The incremental build, in a folder whose name needs escaping."""

import os
import subprocess

import pytest

from tools.native_build import CXX, BuildError, Ninja

pytestmark = pytest.mark.unemulated


def test_only_a_change_rebuilds_and_an_error_is_raised(tmp_path):
    folder = tmp_path / "two  spaces, $dollar"
    folder.mkdir()
    source, header = folder / "main.cpp", folder / "status.h"
    source.write_text('#include "status.h"\nint main() { return STATUS; }\n')
    ninja = Ninja(folder / "build")
    program = ninja.link("program", [ninja.compile(source, "main", CXX)], [])

    def build_with(status):
        header.write_text(f"#define STATUS {status}\n")
        ninja.run()
        return subprocess.run([program]).returncode

    assert build_with(3) == 3
    built_at = os.path.getmtime(program)
    ninja.run()
    assert os.path.getmtime(program) == built_at
    assert build_with(4) == 4
    with pytest.raises(BuildError):
        build_with("undeclared")
