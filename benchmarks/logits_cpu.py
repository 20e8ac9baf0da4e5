"""Times cross-entropy and softmax on the CPU, beside eager torch and torch.compile.

Page faults on fresh buffers can cost more than the kernels, and depend on the allocator. So the
tables come twice: with glibc told to keep its memory, and as it comes. GB/s counts the least
traffic that the job needs: each full-size tensor read or written once a direction.
"""

import argparse
import ctypes
import platform
import resource
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from statistics import geometric_mean

import torch
import torch.nn.functional as F
from logits_inputs import Input, verify_cross_entropy, verify_softmax
from timing import describe, print_table, time_cpu
from torch import Tensor

import torchops

HEADLINE = [Input((4096, 32000)), Input((4096, 32000), torch.bfloat16), Input((8, 21, 512, 512))]
OTHERS = [Input((8, 21, 512, 512), channels_last=True)]
REPEATS = 5
Row = list[object]


def keep_freed_memory() -> None:
    trim_threshold, mmap_max = -1, -4  # from malloc.h
    libc = ctypes.CDLL("libc.so.6")
    libc.mallopt(mmap_max, 0)
    libc.mallopt(trim_threshold, -1)


def time_on_a_settled_heap(contenders: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """Fragments make a kept heap grow for a while; a run in which it grew is taken again."""
    for _ in range(4):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        times = time_cpu(contenders, REPEATS)
        if resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 1.01 * before:
            break
    return times


def step(loss: Callable[..., Tensor], logits: Tensor, labels: Tensor) -> None:
    torch.autograd.grad(loss(logits, labels), logits)


def loss_row(input: Input) -> Row:
    logits, labels = input.logits("cpu"), input.labels("cpu")
    verify_cross_entropy(torchops.cross_entropy, logits, labels)
    torch.compiler.reset()
    losses = {
        "ours": torchops.cross_entropy,
        "eager": F.cross_entropy,
        "compiled": torch.compile(lambda x, t: F.cross_entropy(x, t), dynamic=False),
    }
    steps = {name: partial(step, loss, logits, labels) for name, loss in losses.items()}
    steps["copy"] = partial(torch.zeros_like(logits).copy_, logits.detach())
    ours, eager, compiled, copy = time_on_a_settled_heap(steps).values()
    rates = [3 * logits.nbytes / ours / 1e6, 2 * logits.nbytes / copy / 1e6]
    return [input, ours, eager, compiled, *rates, eager / ours, compiled / ours]


def softmax_row(input: Input) -> Row:
    logits = input.logits("cpu")
    upstream = input.logits("cpu").detach()
    verify_softmax(torchops.softmax, logits, upstream)
    functions = {"ours": torchops.softmax, "eager": torch.softmax}
    forwards = {name: partial(softmax, logits, 1) for name, softmax in functions.items()}
    forward = time_on_a_settled_heap(forwards)
    backwards = {
        name: partial(torch.autograd.grad, run(), logits, upstream, retain_graph=True)
        for name, run in forwards.items()
    }
    backward = time_on_a_settled_heap(backwards)
    speedups = [times["eager"] / times["ours"] for times in (forward, backward)]
    return [input, *forward.values(), *backward.values(), *speedups]


def with_geometric_mean(row_for: Callable[[Input], Row]) -> Iterator[Row]:
    """The last two columns are speed-ups."""
    rows = []
    for input in HEADLINE:
        rows.append(row_for(input))
        yield rows[-1]
    means = [geometric_mean(row[column] for row in rows) for column in (-2, -1)]
    yield ["**Geometric mean**", *[""] * (len(rows[0]) - 3), *means]
    yield from map(row_for, OTHERS)


def overhead_rows() -> Iterator[Row]:
    input = Input((256, 10))
    logits, labels = input.logits("cpu"), input.labels("cpu")
    verify_cross_entropy(torchops.cross_entropy, logits, labels)
    jobs = {
        "Cross-entropy, forward and backward": lambda f: step(f.cross_entropy, logits, labels),
        "Cross-entropy, no gradient": lambda f: f.cross_entropy(logits.detach(), labels),
        "Softmax, no gradient": lambda f: f.softmax(logits.detach(), 1),
    }
    for name, job in jobs.items():
        times = time_cpu({"ours": partial(job, torchops), "eager": partial(job, F)}, calls=500)
        yield [name, *(1e3 * ms for ms in times.values())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--allocator", choices=["keeping", "default"], help="default: both")
    parser.add_argument("--only", choices=["loss", "softmax", "overhead"], help="default: all")
    arguments = parser.parse_args()
    if arguments.allocator is None:
        has_glibc = platform.libc_ver()[0] == "glibc"
        for allocator in ("keeping", "default") if has_glibc else ("default",):
            subprocess.run([sys.executable, *sys.argv, "--allocator", allocator], check=True)
        return
    if arguments.allocator == "keeping":
        keep_freed_memory()
    torch.manual_seed(0)
    faults = "without page faults" if arguments.allocator == "keeping" else "with page faults"
    print(f"\n{describe('cpu')}")
    if arguments.only in (None, "loss"):
        header = ["torchops, ms", "Eager, ms", "Compiled, ms", "Our GB/s", "Copy GB/s"]
        header = ["Logits", *header, "x eager", "x compiled"]
        print_table(f"Cross-entropy {faults}", header, with_geometric_mean(loss_row))
    if arguments.only in (None, "softmax"):
        header = ["Forward, ms", "Eager's", "Backward, ms", "Eager's", "x forward", "x backward"]
        print_table(f"Softmax {faults}", ["Logits", *header], with_geometric_mean(softmax_row))
    if arguments.only in (None, "overhead") and arguments.allocator == "default":
        print_table("Overhead", ["", "torchops, µs", "Eager, µs"], overhead_rows())


if __name__ == "__main__":
    main()
