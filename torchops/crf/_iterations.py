"""The number of mean-field updates."""

from torchops._checks import check_count

MAX_ITERATIONS = 2**63 - 1  # the kernels count them in 64 bits


def checked_iterations(name: str, iterations: int) -> int:
    count = check_count(name, iterations, 0)
    if count > MAX_ITERATIONS:
        raise ValueError(f"{name} must be below 2^63, got a number of {count.bit_length()} bits")
    return count
