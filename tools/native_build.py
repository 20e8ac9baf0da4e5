"""What the builds that bypass setup.py share: their folders, torch's, and ninja."""

import fcntl
import importlib.util
import io
import os
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
SOURCES = ROOT / "csrc"
BUILD = ROOT / "build"
# Stands in for bindings/threads.cpp.
PLAIN_THREADS = ROOT / "tests" / "robustness" / "plain_threads.cpp"
CXX = shlex.split(os.environ.get("CXX", "g++"))

Words = Sequence[str | Path]


class BuildError(Exception):
    pass


def torch_folder() -> Path:
    """Found without importing torch, which would take longer than most rebuilds."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise BuildError(f"{sys.executable} has no torch; run `make install`")
    return Path(spec.origin).parent


class Ninja:
    """An incremental build in `folder`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.steps: list[tuple[str, Path, Sequence[Path], str]] = []  # rule, out, in, command

    def compile(self, source: Path, name: str, command: Words, log: Path | None = None) -> Path:
        """With `log`, the compiler's messages go there, and are shown only if it fails."""
        output = self.folder / f"{name}.o"
        shell = _join([*command, "-MMD", "-MF", f"{output}.d", "-c", source, "-o", output])
        if log:
            shell += f" > {_join([log])} 2>&1 || {{ cat {_join([log])}; exit 1; }}"
        self.steps.append(("compile", output, [source], shell))
        return output

    def link(self, name: str, objects: Sequence[Path], flags: Words, compiler: Words = CXX) -> Path:
        output = self.folder / name
        shell = _join([*compiler, *objects, *flags, "-o", output])
        self.steps.append(("link", output, objects, shell))
        return output

    def run(self) -> None:
        # Imported late: the tests import this module also where only a system's ninja is installed.
        from ninja import BIN_DIR
        from ninja.ninja_syntax import Writer, escape

        script: Any = io.StringIO()  # ninja's annotations wrongly ask for a str.
        writer = Writer(script, width=sys.maxsize)  # Wrapping a line can lose a path's spaces.
        writer.rule("compile", "$shell", "$out", depfile="$out.d", deps="gcc")
        writer.rule("link", "$shell", "$out")
        for rule, output, inputs, shell in self.steps:
            target, *needs = (escape(str(path)) for path in (output, *inputs))
            writer.build([target], rule, needs, variables={"shell": escape(shell)})

        self.folder.mkdir(parents=True, exist_ok=True)
        jobs = os.environ.get("MAX_JOBS", str(os.cpu_count()))
        command = [os.path.join(BIN_DIR, "ninja"), "--quiet", "-k0", f"-j{jobs}"]
        with (self.folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # pytest-xdist's workers share objects.
            (self.folder / "build.ninja").write_text(script.getvalue())
            if subprocess.run(command, cwd=self.folder).returncode != 0:
                raise BuildError(f"the build in {self.folder} failed")


def _join(words: Words) -> str:
    return shlex.join(map(str, words))
