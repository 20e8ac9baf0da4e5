"""Argument checks whose errors name the argument, what was expected and what came."""

import numbers
import os
from collections.abc import Sequence

import torch
from torch import Tensor

FLOAT_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
INTEGER_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32, torch.int64)
# Kernels hold numbers in float32, which ends at 3e38, and go on to multiply them.
LARGEST_FACTOR = 1e30


def check_tensor(name: str, value: object, dtypes: Sequence[torch.dtype] = FLOAT_DTYPES) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got a sparse or nested one")
    if value.dtype not in dtypes:
        expected = " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
        raise TypeError(f"{name} must have dtype {expected}, got {value.dtype}")


def check_result_dtype(dtype: object) -> None:
    if dtype is not None and dtype not in FLOAT_DTYPES:
        raise TypeError(f"dtype must be None, float32, float64, float16 or bfloat16, got {dtype!r}")


def check_device(name: str, value: Tensor, other_name: str, device: torch.device) -> None:
    if value.device != device:
        raise ValueError(f"{name} must be on {other_name}'s device, {device}, got {value.device}")


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        expected = " or ".join(repr(choice) for choice in choices)
        raise ValueError(f"{name} must be {expected}, got {value!r}")


def check_flag(name: str, value: object) -> None:
    # NumPy's booleans count, and so do 0 and 1; a string or a misplaced tensor does not.
    is_array = isinstance(value, Tensor) or (
        not isinstance(value, int) and getattr(value, "ndim", 0) > 0
    )
    if is_array or value not in (False, True):
        raise TypeError(f"{name} must be True or False, got {type(value).__name__}")


def check_integer(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral)):
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
    return int(value)


def check_count(name: str, value: int, least: int) -> int:
    if check_integer(name, value) < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    return int(value)


def check_number(name: str, value: object) -> float:
    if type(value) is float:
        return value
    # A tensor would lose its gradient here, and True is most often a switch put in the wrong place.
    if isinstance(value, bool) or not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    return float(value)


def check_factor(name: str, value: object) -> float:
    factor = check_number(name, value)
    if not -LARGEST_FACTOR <= factor <= LARGEST_FACTOR:
        raise ValueError(f"{name} must be finite, from -1e30 to 1e30, got {value}")
    return factor


def check_path(name: str, value: object) -> str:
    if not isinstance(value, (str, os.PathLike)):
        raise TypeError(f"{name} must be a path, got {type(value).__name__}")
    return os.fsdecode(value)


def check_callable(name: str, value: object) -> None:
    if not callable(value) or isinstance(value, type):
        raise TypeError(f"{name} must be a Module instance or a function, got {value!r}")
