"""Fresh virtual environments, and the builds of torch that they share."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from checks.commands import run

PROBE = Path(__file__).with_name("probe.py")
SUPPORTED_PYTHONS = [f"3.{minor}" for minor in range(10, 15)]
LIST_TORCH_VERSIONS = ["-m", "pip", "index", "versions", "torch"]
# What would let the checkout, or the caller's own build switches, reach into an environment.
WITHHELD = re.compile(r"PYTHON(PATH|HOME)|VIRTUAL_ENV|_?TORCHOPS_.*|ATEN_CPU_CAPABILITY|CC|CXX")


def python_version(python: str) -> str | None:
    script = "import sys; print('%d.%d' % sys.version_info[:2])"
    result = subprocess.run([python, "-c", script], capture_output=True, text=True)
    return result.stdout.strip() if result.returncode == 0 else None


def find_second_python() -> str:
    """The oldest supported Python of another version than this one."""
    for version in SUPPORTED_PYTHONS:
        if version == python_version(sys.executable):
            continue
        candidates = [shutil.which(f"python{version}")]
        if shutil.which("pyenv"):  # Its shims run only the version that is selected.
            command = ["pyenv", "whence", "--path", f"python{version}"]
            candidates += subprocess.run(command, capture_output=True, text=True).stdout.split("\n")
        for candidate in candidates:
            if candidate and python_version(candidate) == version:
                return candidate
    pytest.skip("no other Python 3.10 or later was found; name one with --second-python")


class Environment:
    """A new virtual environment, which is never activated."""

    def __init__(self, folder: Path, python: str = sys.executable) -> None:
        self.folder = folder
        self.python = folder / "bin" / "python"
        self.variables = {k: v for k, v in os.environ.items() if not WITHHELD.fullmatch(k)}
        self.variables["PIP_DISABLE_PIP_VERSION_CHECK"] = "1"
        run([python, "-m", "venv", folder], folder.parent, self.variables)
        (self.site_packages,) = folder.glob("lib/python*/site-packages")

    def run(self, *arguments: str | Path, fails: bool = False) -> str:
        return run([self.python, *arguments], self.folder, self.variables, fails=fails)

    def install(self, *arguments: str | Path, fails: bool = False) -> str:
        return self.run("-m", "pip", "install", *arguments, fails=fails)

    def share(self, packages: Path) -> None:
        """Makes a folder of packages count as installed, which spares a copy of several GB."""
        (self.site_packages / "shared.pth").write_text(f"{packages}\n")

    def hide(self, programs: str) -> None:
        """Takes the programs whose names match the pattern off the PATH."""
        links = self.folder / "programs"
        links.mkdir()
        for folder in map(Path, os.get_exec_path(self.variables)):
            for program in folder.absolute().glob("*"):
                link = links / program.name
                if not re.fullmatch(programs, program.name) and not link.is_symlink():
                    link.symlink_to(program)
        self.variables["PATH"] = str(links)

    def probe(self) -> dict[str, Any]:
        """Runs the operators there, and returns the probe's report."""
        lines = self.run("-I", PROBE).splitlines()
        return dict(json.loads(next(line for line in lines if line.startswith('{"torchops"'))))


@dataclass(frozen=True)
class Torch:
    version: str
    build: str  # cpu or cuda
    python: str = sys.executable

    @property
    def name(self) -> str:
        return f"torch-{self.version.rpartition('.')[0]}-{self.build}"

    def folder_in(self, cache: Path) -> Path:
        return cache / f"{self.name}-py{python_version(self.python)}"

    def fetch(self, cache: Path, environment: Environment) -> Path:
        """A folder that holds this torch and all it requires, from pip's own sources."""
        folder = self.folder_in(cache)
        if folder.exists():
            return folder
        version = self.version + ("+cpu" if self.build == "cpu" else "")
        # An index that does not answer fails here, and so is not taken for one without this build.
        if version not in re.split(r"[\s,]+", environment.run(*LIST_TORCH_VERSIONS)):
            pytest.skip(f"pip's sources have no torch {version}")
        partial = folder.with_name(f"{folder.name}-partial")
        shutil.rmtree(partial, ignore_errors=True)
        # With ==, a version would also match its +cpu build.
        environment.install("--no-compile", "--target", partial, f"torch==={version}")
        return partial.rename(folder)
