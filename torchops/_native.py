"""Loads the native libraries, and keeps the reason for any that did not load."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

_PACKAGE = Path(__file__).parent
_INSTRUCTION_SETS = ("baseline", "avx2", "avx512")  # each runs wherever a later one does


@dataclass(frozen=True)
class Kernels:
    """What serves one device type: exactly one of the two fields is set."""

    loaded: Any = None
    failure: str | None = None


def _read_build_record() -> dict[str, Any]:
    try:
        return dict(json.loads((_PACKAGE / "_build.json").read_text()))
    except FileNotFoundError:
        return {}


def _load(path: Path, description: Any) -> Kernels:
    try:
        torch.ops.load_library(str(path))
    except OSError as error:
        return Kernels(failure=f"{path.name} did not load: {error.__cause__ or error}")
    return Kernels(loaded=description)


def _load_cpu() -> Kernels:
    # The tests substitute other builds of the same bindings, such as the CUDA emulator.
    if substitute := os.environ.get("_TORCHOPS_CPU_LIBRARY"):
        return _load(Path(substitute), Path(substitute).stem)
    if reason := build.get("no_cpu_reason"):
        return Kernels(failure=reason)
    capability = torch.backends.cpu.get_cpu_capability().lower()
    best = _INSTRUCTION_SETS.index(capability) if capability in _INSTRUCTION_SETS else 0
    for name in reversed(_INSTRUCTION_SETS[: best + 1]):
        if file_name := build["libraries"].get(f"cpu_{name}"):
            return _load(_PACKAGE / file_name, name)
    return Kernels(failure=f"none of the libraries that were built runs on this CPU ({capability})")


def _load_cuda() -> Kernels:
    if build["no_cuda_reason"]:
        return Kernels(failure=build["no_cuda_reason"])
    if torch.version.cuda is None:
        return Kernels(failure=f"the installed torch {torch.__version__} has no CUDA support")
    return _load(_PACKAGE / build["libraries"]["cuda"], build["cuda_architectures"])


build = _read_build_record()
if build:
    kernels = {"cpu": _load_cpu(), "cuda": _load_cuda()}
else:
    _unbuilt = Kernels(
        failure=f"{_PACKAGE} holds no native library. If that is a source folder, start Python "
        "elsewhere, or build in place with `pip install --no-build-isolation -e .`"
    )
    kernels = {"cpu": _unbuilt, "cuda": _unbuilt}


def serves(device: torch.device) -> bool:
    """Whether native kernels, rather than the plain-torch ones, run on `device`."""
    return device.type in kernels and kernels[device.type].failure is None
