"""What the benchmarks share: timers that treat every contender alike, and Markdown tables."""

import platform
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

import torchops


def time_cpu(
    contenders: Mapping[str, Callable[[], Any]], repeats: int = 7, calls: int = 1
) -> dict[str, float]:
    """Each contender's median milliseconds a call, after a warm-up.

    They take turns, so that a disturbance falls on all alike. Raise `calls` for very short ones.
    """
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(repeats + 1):
        for name, contender in contenders.items():
            start = time.perf_counter()
            for _ in range(calls):
                contender()
            samples[name].append((time.perf_counter() - start) * 1e3 / calls)
    return {name: statistics.median(times[1:]) for name, times in samples.items()}


def describe(device: str) -> str:
    """The hardware and the versions that a table's figures belong to."""
    if device == "cuda":
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return (
        f"{models[0] if models else platform.machine()}, {torch.get_num_threads()} threads, "
        f"{torchops.info()['cpu']} kernels, torch {torch.__version__}"
    )


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints each row as soon as it is there; floats get three significant digits."""
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|---|{'--:|' * (len(header) - 1)}")
    for row in rows:
        print(f"| {' | '.join(map(_cell, row))} |", flush=True)


def _cell(value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"
