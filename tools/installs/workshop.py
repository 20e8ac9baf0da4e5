"""What the install checks share: a copy of the sources, torch, and the one wheel."""

import shutil
import tempfile
from pathlib import Path

from tools.checklist import Failed, Skipped, expect, run
from tools.installs.environments import Environment, Torch
from tools.native_build import ROOT

CPU_TORCH = Torch("2.13.0", "cpu")
CUDA_TORCH = Torch("2.14.1", "cuda")
BUILD_TOOLS = ["setuptools>=77", "ninja"]  # As docs/install.md has them.


class Workshop:
    def __init__(self, folder: Path, cache: Path | None, wheel: Path | None) -> None:
        self.folder = folder
        self.scratch = folder / "scratch"
        self.scratch.mkdir()
        self.cache = cache
        self.is_wheel_given = wheel is not None
        self._wheel: Path | Exception | None = wheel

    def clear(self) -> None:
        """Frees the disk of what one check made."""
        shutil.rmtree(self.scratch)
        self.scratch.mkdir()

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def sources(self) -> Path:
        """A repository whose one commit is the working tree, less what git ignores."""
        copy = self.new_folder()
        listing = run(["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"], ROOT)
        for name in listing.split("\0"):
            if (ROOT / name).is_file():
                (copy / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(ROOT / name, copy / name)
        settings = ["-c", "user.name=torchops", "-c", "user.email=", "-c", "commit.gpgsign=false"]
        for command in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "Snapshot"]):
            run(["git", *settings, *command], copy)
        return copy

    def environment(self, torch: Torch | None = None) -> Environment:
        """A fresh one with `torch`. By default that is a CPU build, if pip can find one."""
        if torch is None:
            try:
                return self.environment(CPU_TORCH)
            except Skipped:
                return self.environment(CUDA_TORCH)
        environment = Environment(self.new_folder() / "venv", torch.python)
        is_reused = torch in (CPU_TORCH, CUDA_TORCH)
        cache = self.cache or (self.folder if is_reused else self.scratch)
        environment.share(torch.fetch(cache, environment))
        return environment

    def wheel(self) -> Path:
        """Built once, from the sdist, with the default switches and a CUDA build of torch."""
        if self._wheel is None:
            try:
                self._wheel = self._build_wheel()
            except (Failed, Skipped) as error:
                self._wheel = type(error)("the wheel was not built")
                raise
        if isinstance(self._wheel, Exception):
            raise self._wheel
        return self._wheel

    def _build_wheel(self) -> Path:
        sources = self.sources()
        # What an earlier build in place leaves among the sources.
        for stale in ("torchops/_cpu_stale.abi3.so", "torchops/_build.json", "csrc/stale.o"):
            (sources / stale).write_text("stale")
        builder = self.environment(CUDA_TORCH)
        builder.install(*BUILD_TOOLS, "build")
        # With neither --sdist nor --wheel, this makes the sdist and then the wheel out of it.
        builder.run("-m", "build", "--no-isolation", "--outdir", self.folder / "dist", sources)
        wheels = list((self.folder / "dist").glob("*.whl"))
        expect(len(wheels) == 1, f"expected one wheel, got {wheels}")
        return wheels[0]
