"""Numbers and sigmas as scripts for pydensecrf and rloss write them."""

import inspect
import math
import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from torchops._checks import check_count, check_number


def warn_of_mistake(message: str) -> None:
    """Points at the script's own line, however deep in the drop-in it is called."""
    level, frame = 1, inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("torchops.compat"):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, UserWarning, stacklevel=level)


def _unwrapped(value: Any) -> Any:
    return value.item() if getattr(value, "ndim", None) == 0 else value


def real_number(name: str, value: Any) -> float:
    """A number of Python's or NumPy's, or an array or tensor with no axis."""
    return check_number(name, _unwrapped(value))


def real_numbers(name: str, values: Any) -> list[float]:
    """All entries, in order. As objects, so that a bool among numbers does not become one."""
    if isinstance(values, Tensor):
        values = values.tolist()
    return [real_number(name, value) for value in np.asarray(values, dtype=object).flat]


def refuse_bools(name: str, values: Any) -> None:
    if isinstance(values, (list, tuple)):
        for value in values:
            refuse_bools(name, value)
    elif type(values) is not float and np.asarray(values).dtype == bool:
        raise TypeError(f"{name} must hold numbers, got bool")


def truncated_count(name: str, value: Any, least: int) -> int:
    """pydensecrf takes a float for an integer, and drops its fraction."""
    value = _unwrapped(value)
    if isinstance(value, float):
        if not math.isfinite(value):
            raise ValueError(f"{name} must be finite, got {value}")
        if not value.is_integer():
            warn_of_mistake(f"{name}={value} is read as {int(value)}, as in pydensecrf")
        value = int(value)
    return check_count(name, value, least)


def _sigmas(name: str, values: list[float], count: int) -> NDArray[np.float32]:
    if len(values) not in (1, count):
        expected = "1 value" if count == 1 else f"1 value or {count}"
        raise ValueError(f"{name} must have {expected}, got {len(values)}")
    for value in values:
        if not value > 0:
            raise ValueError(f"{name} must be positive, got {value}")
    return np.array(values * count if len(values) == 1 else values, np.float32)


def checked_sigmas(name: str, sigmas: Any, count: int) -> NDArray[np.float32]:
    """One for all, or one each."""
    return _sigmas(name, real_numbers(name, sigmas), count)


def first_sigmas(name: str, sigmas: Any, count: int) -> NDArray[np.float32]:
    """As `checked_sigmas`, but pydensecrf's methods ignore any that are left over."""
    values = real_numbers(name, sigmas)
    if len(values) > count:
        warn_of_mistake(
            f"{name} has {len(values)} values, and only the first {count} are used, as in "
            "pydensecrf; this is probably a mistake"
        )
    return _sigmas(name, values[:count], count)


def padded_sigmas(
    name: str, sigmas: Any, count: int, units: str, hint: str = ""
) -> NDArray[np.float32]:
    """As `checked_sigmas`, but pydensecrf's utils leave unscaled what a short sequence misses."""
    values = real_numbers(name, sigmas)
    if np.ndim(sigmas) > 0 and len(values) < count:
        warn_of_mistake(
            f"{name} has {len(values)} value(s) for {count} {units}, so the rest get a sigma of 1, "
            f"as in pydensecrf; this is probably a mistake. One plain number scales them all.{hint}"
        )
        values += [1.0] * (count - len(values))
    return _sigmas(name, values, count)
