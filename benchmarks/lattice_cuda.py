"""The filter on a GPU: checked against the CPU kernels, then timed beside plain torch."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from gpu import (
    DEVICE,
    gpu_times,
    on_device,
    print_beside_plain_torch,
    print_profile,
    sized,
    wall_time,
)
from lattice_cases import Case, cases
from timing import describe, print_table
from torch import Tensor

import torchops
from torchops.lattice import _reference, build_lattice


def calls(case: Case) -> dict[str, Callable[[], Any]]:
    data, pos = on_device(case.data()), on_device(case.pos)
    lattice = torchops.Lattice(pos)
    inputs = data.clone().requires_grad_(), pos.clone().requires_grad_()
    cotangent = torch.randn_like(data)
    last = data.movedim(1, -1).contiguous().movedim(-1, 1)
    half = data.bfloat16()
    # The plain kernels gather and scatter with torch's operators, on the same built lattice.
    route = build_lattice(pos).route(torch.float32)

    def with_backward() -> tuple[Tensor, ...]:
        return torch.autograd.grad(torchops.permutohedral_filter(*inputs, True), inputs, cotangent)

    return {
        "Build and filter": lambda: torchops.permutohedral_filter(data, pos, True),
        "With backward": with_backward,
        "Filter": lambda: lattice.filter(data, True),
        "Filter in plain torch": lambda: _reference.filter(data, route, True)[0],
        "Filter, GPU time": lambda: lattice.filter(data, True),
        "channels_last": lambda: lattice.filter(last, True),
        "bfloat16": lambda: lattice.filter(half, True),
    }


WALL_TIMES = ["Build and filter", "With backward", "Filter", "Filter in plain torch"]
GPU_TIMES = ["Filter, GPU time", "channels_last", "bfloat16"]


def measure(case: Case) -> list[object]:
    functions = calls(case)
    data, pos = on_device(case.data()), on_device(case.pos)
    expected = torchops.permutohedral_filter(data.cpu(), pos.cpu(), True)
    for name in ("Build and filter", "Filter in plain torch", "channels_last"):
        torch.testing.assert_close(functions[name]().cpu(), expected, rtol=1e-3, atol=1e-6)
    times = [wall_time(functions[name]) for name in WALL_TIMES]
    times += [gpu_times(functions[name])[0] for name in GPU_TIMES]
    return [case.name, case.channels, torchops.Lattice(pos).num_vertices, *times]


def flat_image() -> list[object]:
    """Every point falls on the same few vertices: the longest sums that splat can meet."""
    side = sized(4096, 40)
    data = torch.rand(1, 3, side, side, device=DEVICE)
    lattice = torchops.Lattice(torch.zeros_like(data))
    expected = data.double().mean((2, 3), keepdim=True).float().expand_as(data)
    torch.testing.assert_close(lattice.filter(data, True), expected, rtol=1e-4, atol=0)
    return [f"{side} x {side}, one colour", *gpu_times(lambda: lattice.filter(data, True))]


def main() -> None:
    print(describe(DEVICE))
    all_cases = list(cases())
    header = ["Case", "C", "Vertices", *WALL_TIMES, *GPU_TIMES]
    print_table("The filter, ms", header, map(measure, all_cases))
    print_table("A flat image, ms", ["Case", "Filter, GPU time"], [flat_image()])
    for case in (replace(all_cases[index], channels=21) for index in (0, 2)):
        for name in WALL_TIMES[:2]:
            print_profile(f"{name.lower()}, {case.name}, C = 21", calls(case)[name])
    build_and_filter = calls(all_cases[1])["Build and filter"]
    print_beside_plain_torch(f"{all_cases[1].name}, C = 21", build_and_filter, target_ms=0.6)


if __name__ == "__main__":
    main()
