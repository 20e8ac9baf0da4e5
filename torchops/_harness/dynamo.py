"""What Dynamo must not look into. Marking it so imports Dynamo, which takes two seconds.

So this module is imported only by code that is being compiled: Dynamo runs imports for real.
"""

from typing import Any

import torch

from torchops._harness import modes, private
from torchops._harness.operator import OPERATORS


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def apply(name: str, *flat: Any) -> Any:
    """Dynamo refuses a Function that has a `jvp`. The next stage of the compiler traces this."""
    return OPERATORS[name].apply_flat(flat)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def has_transforms() -> bool:
    return bool(private.transforms())


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_exporting() -> bool:
    """Asked for real: when torch 2.11's Dynamo traces that question, it always says yes."""
    return modes.is_exported()
