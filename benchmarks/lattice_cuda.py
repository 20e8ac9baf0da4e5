"""The filter on a GPU: checked against the CPU kernels, then timed."""

import argparse
from collections.abc import Callable
from typing import Any

import torch
from lattice_cases import Case, cases
from timing import describe, print_table, time_cpu, time_cuda

import torchops


def wall_time(function: Callable[[], Any]) -> float:
    """From an idle GPU to a finished result, Python and launches included."""
    contender = {"call": lambda: (function(), torch.cuda.synchronize())}
    return time_cpu(contender, repeats=100)["call"]


def measure(case: Case) -> list[object]:
    data, pos = case.data().cuda(), case.pos.cuda()
    lattice = torchops.Lattice(pos)
    expected = torchops.permutohedral_filter(case.data(), case.pos, True)
    torch.testing.assert_close(lattice.filter(data, True).cpu(), expected, rtol=1e-4, atol=1e-6)

    inputs = data.clone().requires_grad_(), pos.clone().requires_grad_()
    cotangent = torch.randn_like(data)

    def training_step() -> Any:
        return torch.autograd.grad(torchops.permutohedral_filter(*inputs, True), inputs, cotangent)

    last = data.permute(0, *range(2, data.dim()), 1).contiguous().movedim(-1, 1)
    half = data.bfloat16()
    return [
        case.name,
        case.channels,
        lattice.num_vertices,
        wall_time(lambda: torchops.permutohedral_filter(data, pos, True)),
        wall_time(training_step),
        wall_time(lambda: lattice.filter(data, True)),
        *(time_cuda(lambda x=x: lattice.filter(x, True))[0] for x in (data, last, half)),
    ]


def print_profile(case: Case) -> None:
    inputs = case.data().cuda().requires_grad_(), case.pos.cuda().requires_grad_()
    repeats = 10
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for _ in range(repeats):
            torch.autograd.grad(torchops.permutohedral_filter(*inputs, True), inputs, inputs[0])
        torch.cuda.synchronize()
    rows = [
        (
            event.key.replace("(anonymous namespace)::", "").split("(")[0].split("<")[0],
            event.count // repeats,
            event.device_time,
        )
        for event in profiler.key_averages()
        if event.device_time > 0
    ]
    title = f"Forward and backward: {case.name}, {case.channels} channels"
    print_table(title, ["Kernel", "Launches", "µs each"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", action="store_true", help="also time each kernel")
    options = parser.parse_args()
    header = ["Case", "C", "Vertices", "Build and filter", "With backward", "Filter"]
    header += ["Filter, GPU time", "channels_last", "bfloat16"]
    print_table(f"Milliseconds on {describe('cuda')}", header, map(measure, cases()))
    for case in cases() if options.profile else ():
        print_profile(case)


if __name__ == "__main__":
    main()
