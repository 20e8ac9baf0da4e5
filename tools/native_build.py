"""What the builds that bypass setup.py share: the sources, torch's folders and ninja."""

import fcntl
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SOURCES = ROOT / "csrc"
BUILD = ROOT / "build"
# Stands in for bindings/threads.cpp.
PLAIN_THREADS = ROOT / "tests" / "robustness" / "plain_threads.cpp"
LANGUAGE_FLAGS = ["-std=c++20", "-DTORCH_TARGET_VERSION=0x020b000000000000"]
# The rest of what setup.py gives the baseline library.
RELEASE_FLAGS = [
    *["-O3", "-g0", "-fvisibility=hidden", "-fno-math-errno", "-fno-wrapv", "-Wno-psabi"],
    "-fno-delete-null-pointer-checks",
]
CXX = shlex.split(os.environ.get("CXX", "g++"))

Words = Sequence[str | Path]


class BuildError(Exception):
    pass


def library_sources(source_root: Path, device: str) -> list[Path]:
    patterns = ["*/*.cpp", f"*/{device}/*.cpp", f"*/{device}/*.cu"]
    return sorted(path for pattern in patterns for path in source_root.glob(pattern))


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
        self.lines = ["rule run", "  command = $shell", "  description = $label"]

    def compile(self, source: Path, name: str, command: Words, log: Path | None = None) -> Path:
        """With `log`, the compiler's messages go there, and are shown only if it fails."""
        output = self.folder / f"{name}.o"
        shell = _join([*command, "-MMD", "-MF", f"{output}.d", "-c", source, "-o", output])
        if log:
            shell += f" > {_join([log])} 2>&1 || {{ cat {_join([log])}; exit 1; }}"
        self._add(output, [source], shell, name)
        self.lines += [f"  depfile = {_escape(output)}.d", "  deps = gcc"]
        return output

    def link(self, name: str, objects: Sequence[Path], flags: Words, compiler: Words = CXX) -> Path:
        output = self.folder / name
        self._add(output, objects, _join([*compiler, *objects, *flags, "-o", output]), name)
        return output

    def run(self) -> None:
        ninja = shutil.which("ninja", path=Path(sys.executable).parent) or shutil.which("ninja")
        if ninja is None:
            raise BuildError("ninja was not found; run `pip install ninja`")
        self.folder.mkdir(parents=True, exist_ok=True)
        jobs = os.environ.get("MAX_JOBS", str(os.cpu_count()))
        with (self.folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # pytest-xdist's workers share objects.
            (self.folder / "build.ninja").write_text("\n".join([*self.lines, ""]))
            status = subprocess.run([ninja, "--quiet", "-k0", f"-j{jobs}"], cwd=self.folder)
        if status.returncode != 0:
            raise BuildError(f"the build in {self.folder} failed")

    def _add(self, output: Path, inputs: Sequence[Path], shell: str, label: str) -> None:
        self.lines += [
            f"build {_escape(output)}: run {' '.join(map(_escape, inputs))}",
            f"  shell = {shell.replace('$', '$$')}",
            f"  label = {label}",
        ]


def _join(words: Words) -> str:
    return shlex.join(map(str, words))


def _escape(path: Path) -> str:
    return str(path).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")
