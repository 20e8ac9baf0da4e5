"""The environment report."""

import platform
from typing import Any

import torch

from torchops import _native

__version__ = "0.3.0"


def info() -> dict[str, Any]:
    """Returns what a bug report needs. ``python -m torchops`` prints it.

    ``"cpu"`` is the instruction set of the kernels in use and ``"cuda"`` lists the architectures
    that were built. Where either is None, ``"cpu_reason"`` or ``"cuda_reason"`` says why. The
    latter also names each GPU that is left to the plain kernels; if all are, ``"cuda"`` is None.

    Examples:
        >>> torchops.info()["cpu"] in ("baseline", "avx2", "avx512")
        True
    """
    cpu, cuda = _native.kernels["cpu"], _native.kernels["cuda"]
    # Naming the GPUs starts CUDA, which is when they are checked.
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    unserved = list(_native.unserved_gpus.values())
    return {
        "torchops": __version__,
        "torch": str(torch.__version__),
        "built_with_torch": _native.build.get("torch"),
        "python": platform.python_version(),
        "platform": platform.platform(),
        "threads": torch.get_num_threads(),
        "cpu": cpu.loaded,
        "cpu_reason": cpu.failure,
        "cuda": None if gpus and len(unserved) == len(gpus) else cuda.loaded,
        "cuda_reason": cuda.failure or ". ".join(unserved) or None,
        "gpus": gpus,
    }
