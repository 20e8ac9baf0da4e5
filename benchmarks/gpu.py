"""What the GPU benchmarks share: timers, and a profile.

On the CUDA emulator they rehearse: the same lines run at small sizes, and the times mean nothing.
"""

import statistics
from collections.abc import Callable, Mapping
from itertools import pairwise
from time import perf_counter
from typing import Any

import torch
from timing import print_table, time_cpu
from torch import Tensor
from torch.profiler import DeviceType

import torchops
from torchops import _native
from torchops._harness.operator import OPERATORS

IS_REHEARSAL = torchops.info()["cpu"] == "emulated"
DEVICE = "cpu" if IS_REHEARSAL else "cuda"
synchronize = torch.get_device_module(DEVICE).synchronize
if torchops.info()[DEVICE] is None:
    raise SystemExit(f"no native kernels to time: {torchops.info()[f'{DEVICE}_reason']}")


class _HostEvent:
    """Stands in for a CUDA event on the emulator, whose kernels finish before they return."""

    def record(self) -> None:
        self.seconds = perf_counter()

    def elapsed_time(self, later: "_HostEvent") -> float:
        return 1e3 * (later.seconds - self.seconds)


def print_beside_plain_torch(name: str, function: Callable[[], Tensor], target_ms: float) -> None:
    """A script's last step, as the plain kernels then stay in use."""
    expected, ours = function(), wall_time(function)
    _native.unserved_gpus[DEVICE, expected.device.index] = "they are being timed"
    for operator in OPERATORS.values():
        operator.avoid_unserved_gpus()
    assert (function() - expected).norm() <= 1e-3 * expected.norm()
    row = [name, ours, wall_time(function, repeats=10), target_ms]
    print_table("The target, ms", ["Case", "torchops", "Plain torch", "Target on an H100"], [row])


def sized(full: int, in_rehearsal: int) -> int:
    return min(full, in_rehearsal) if IS_REHEARSAL else full


def on_device(picture: Tensor, side: int = 6) -> Tensor:
    """A rehearsal takes only the middle of the (B, C, *S) tensor, so many points to a side."""
    starts = [(length - sized(length, side)) // 2 for length in picture.shape[2:]]
    middle = [slice(start, start + side if IS_REHEARSAL else None) for start in starts]
    return picture[(..., *middle)].contiguous().to(DEVICE)


def wall_times(contenders: Mapping[str, Callable[[], Any]], repeats: int) -> dict[str, float]:
    """Median milliseconds from an idle GPU to a finished result, Python and launches included."""
    finished = {name: lambda f=f: (f(), synchronize()) for name, f in contenders.items()}
    return time_cpu(finished, sized(repeats, 1))


def wall_time(function: Callable[[], Any], repeats: int = 100) -> float:
    return wall_times({"call": function}, repeats)["call"]


def gpu_times(first: Callable[[], Any], *later: Callable[[Any], Any]) -> list[float]:
    """The median milliseconds that the GPU spends on each phase; a phase takes the last's result.

    Each repeat starts with nothing of its own in the L2 cache, and behind enough queued work that
    the GPU never waits for Python. So time code that waits for the GPU with `wall_time` instead.
    """
    ballast = torch.empty(sized(1 << 28, 1), device=DEVICE)
    samples = []
    for _ in range(sized(17, 3)):
        events = [_new_event() for _ in range(len(later) + 2)]
        for _ in range(4):
            ballast.sum()
        events[0].record()
        result = first()
        events[1].record()
        for phase, event in zip(later, events[2:], strict=True):
            result = phase(result)
            event.record()
        synchronize()
        samples.append([start.elapsed_time(end) for start, end in pairwise(events)])
    return [statistics.median(times[2:]) for times in zip(*samples, strict=True)]


def _new_event() -> Any:
    return _HostEvent() if IS_REHEARSAL else torch.cuda.Event(enable_timing=True)


def peak_mib(function: Callable[[], Any]) -> float:
    """The most memory that a call takes, beyond what was there before."""
    if IS_REHEARSAL:
        return float("nan")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    function()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def print_profile(title: str, function: Callable[[], Any]) -> None:
    """One call's kernels, the longest first, and how often it waits for the GPU."""
    repeats = sized(5, 1)
    function()
    with torch.profiler.profile() as profiler:
        for _ in range(repeats):
            function()
        synchronize()
    launches: dict[str, list[float]] = {}
    for event in profiler.events():
        if event.device_type == getattr(DeviceType, DEVICE.upper()):
            launches.setdefault(_short_name(event.name), []).append(event.time_range.elapsed_us())
    waits = sum(event.name == "cudaStreamSynchronize" for event in profiler.events()) // repeats
    rows = [(name, len(us) // repeats, sum(us) / repeats) for name, us in launches.items()]
    rows.sort(key=lambda row: -row[2])
    total = (f"All, with {waits} waits", *(sum(row[column] for row in rows) for column in (1, 2)))
    print_table(f"Profile: {title}", ["Kernel", "Launches", "µs in all"], [total, *rows[:12]])


def _short_name(kernel: str) -> str:
    name = kernel.replace("(anonymous namespace)::", "").split("<")[0].split("(")[0]
    return name.split("::")[-1].removeprefix("void ").strip()
