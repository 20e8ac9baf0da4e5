"""The exception for a kernel's failed allocation. csrc/bindings/python.cpp calls this."""

import math
from typing import NoReturn

import torch

# torch's CPU allocator raises a plain RuntimeError.
_CPU_IS_FULL = "can't allocate memory"


def raise_failure(device: str, shape: str, element_bytes: int) -> NoReturn:
    """The stable ABI drops torch's exception, so torch is asked again. Another cause will recur."""
    sizes = [*map(int, shape.split(" x ")), element_bytes]
    try:
        torch.empty(sizes, dtype=torch.uint8, device=device)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        if _CPU_IS_FULL not in str(error):
            raise
    # Batch size finders look for torch's first words.
    raise torch.OutOfMemoryError(
        f"{torch.device(device).type.upper()} out of memory. torchops tried to allocate "
        f"{math.prod(sizes) / 2**20:.2f} MiB on {device}, beside the call's other buffers."
    )
