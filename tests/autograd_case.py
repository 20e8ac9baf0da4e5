"""One row of the table of autograd tests. Each feature lists its rows in its `cases.py`."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Case:
    name: str
    # Takes the differentiable inputs and returns one tensor. It runs on their device and dtype.
    function: Callable
    # Returns those inputs: small, float64, on the CPU.
    make_inputs: Callable
    # The result's dtype for bfloat16 inputs under autocast; None keeps bfloat16. A dict gives it
    # by device.
    autocast_dtype: object = None
    # The inputs that vmap may batch; None is all of them.
    vmap_inputs: tuple | None = None
