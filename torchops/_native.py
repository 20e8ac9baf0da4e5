"""Loads the native libraries, and keeps the reason for any that did not load."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

_PACKAGE = Path(__file__).parent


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


def runnable_instruction_sets() -> list[str]:
    """Those that this CPU can run, built or not, narrowest first."""
    names: list[str] = build["instruction_sets"]
    capability = torch.backends.cpu.get_cpu_capability().lower()
    return names[: names.index(capability) + 1] if capability in names else names[:1]


def _load_cpu() -> Kernels:
    # The tests substitute other builds of the same bindings, such as the CUDA emulator. A
    # variable reaches every process that they start, whatever its folder and its import path.
    if substitute := os.environ.get("_TORCHOPS_CPU_LIBRARY"):
        return _load(Path(substitute), Path(substitute).stem)
    if reason := build.get("no_cpu_reason"):
        return Kernels(failure=reason)
    runnable = runnable_instruction_sets()
    for name in reversed(runnable):
        if file_name := build["libraries"].get(f"cpu_{name}"):
            return _load(_PACKAGE / file_name, name)
    return Kernels(
        failure=f"none of the libraries that were built runs on this CPU ({runnable[-1]})"
    )


def _load_cuda() -> Kernels:
    if build["no_cuda_reason"]:
        return Kernels(failure=build["no_cuda_reason"])
    if torch.version.cuda is None:
        return Kernels(failure=f"the installed torch {torch.__version__} has no CUDA support")
    built, needed = (
        version.split(".")[0] for version in (build["cuda_version"], torch.version.cuda)
    )
    if built != needed:
        return Kernels(
            failure=f"torchops was built for CUDA {built}, but torch {torch.__version__} for CUDA "
            f"{needed}; install the +cu{needed} wheel, or build again"
        )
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


# Why the plain kernels run on a GPU, by its type and index. It is filled when torch starts CUDA:
# asking at import would start it, which breaks forked workers.
unserved_gpus: dict[tuple[str, int | None], str] = {}


def _runs_on(architecture: str, capability: tuple[int, int]) -> bool:
    """Machine code runs on later GPUs of its major version, and PTX on all later ones."""
    name = architecture.removesuffix("+PTX")
    major, minor = map(int, name.rstrip("af").split("."))
    if name.endswith("a"):
        return capability == (major, minor)
    has_ptx = name != architecture and not name.endswith("f")
    return capability >= (major, minor) and (has_ptx or capability[0] == major)


def _why_unserved(index: int) -> str | None:
    cuda = kernels["cuda"]
    if cuda.failure:
        return cuda.failure
    gpu = torch.cuda.get_device_properties(index)
    if any(_runs_on(architecture, (gpu.major, gpu.minor)) for architecture in cuda.loaded):
        return None
    remedy = "build again with that GPU visible" if gpu.major >= 7 else "they need 7.0 or later"
    return (
        f"GPU {index} ({gpu.name}) has compute capability {gpu.major}.{gpu.minor}, but the kernels "
        f"were built for {', '.join(cuda.loaded)}; {remedy}"
    )


def find_unserved_gpus() -> None:
    for index in range(torch.cuda.device_count()):
        if reason := _why_unserved(index):
            unserved_gpus["cuda", index] = reason


def failure_on(device: torch.device) -> str | None:
    """Why a CPU or a GPU has no native kernels, if it has none."""
    return kernels[device.type].failure or unserved_gpus.get((device.type, device.index))


def serves(device: torch.device) -> bool:
    """Whether native kernels, rather than the plain-torch ones, run on `device`."""
    return device.type in kernels and failure_on(device) is None
