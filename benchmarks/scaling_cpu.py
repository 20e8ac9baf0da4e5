"""What ten times the pixels, voxels, points, classes or rows cost in time and memory, on a CPU."""

import argparse
import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from lattice_cases import ellipsoids, load_photo
from resident import peak_resident_mib
from timing import describe, print_table, time_cpu
from torch import Tensor

import torchops

Call = Callable[[], Any]
M_MMAP_THRESHOLD = -3


def trained(function: Callable[..., Tensor], *inputs: Tensor) -> Call:
    inputs = tuple(tensor.requires_grad_() for tensor in inputs)

    def call() -> Any:
        output = function(*inputs)
        return torch.autograd.grad(output, inputs, output.detach())

    return call


def photos(count: int) -> Tensor:
    """Copies side by side, so that the lattice grows with the pixels."""
    rows, columns = (2, count // 2) if count > 1 else (1, 1)
    return load_photo("astronaut").repeat(1, 1, rows, columns)


def bilateral(image: Tensor, sigma_spatial: float, sigma_color: float) -> Call:
    sigmas = {"sigma_spatial": sigma_spatial, "sigma_color": sigma_color}
    return trained(lambda input: torchops.bilateral_filter(input, **sigmas), image)


def point_cloud(points: int) -> Call:
    """In random order, and equally dense at any size."""
    pos = torch.rand(1, 3, points) * (points / 10) ** (1 / 3)
    return trained(torchops.permutohedral_filter, torch.randn(1, 16, points), pos)


def crf(count: int, classes: int) -> Call:
    image = photos(count).byte()
    logits = torch.randn(1, classes, *image.shape[2:])
    return lambda: torchops.dense_crf(logits, image, iterations=5)


def loss(*shape: int) -> Call:
    labels = torch.randint(shape[1], (shape[0], *shape[2:]))
    return trained(lambda logits: torchops.cross_entropy(logits, labels), torch.rand(shape))


def softmax(*shape: int) -> Call:
    return trained(lambda logits: torchops.softmax(logits, 1), torch.rand(shape))


@dataclass(frozen=True)
class Case:
    name: str
    grows: str
    make: Callable[[int], Call]  # from 1 or 10


CASES = [
    Case("`bilateral_filter`, 512² RGB", "pixels", lambda n: bilateral(photos(n), 8, 8)),
    Case(
        "`bilateral_filter`, 96³",
        "voxels",
        lambda n: bilateral(ellipsoids().repeat(1, 1, n, 1, 1), 5, 10),
    ),
    Case("`permutohedral_filter`, 200,000 x 16", "points", lambda n: point_cloud(200_000 * n)),
    Case("`dense_crf`, 512², 21 classes", "pixels", lambda n: crf(n, 21)),
    Case("`dense_crf`, 512², 21 classes", "classes", lambda n: crf(1, 21 * n)),
    Case("`cross_entropy`, (1024, 32000)", "rows", lambda n: loss(1024 * n, 32000)),
    Case("`cross_entropy`, (1024, 32000)", "classes", lambda n: loss(1024, 32000 * n)),
    Case("`cross_entropy`, (4, 21, 512, 512)", "pixels", lambda n: loss(4, 21, 512 * n, 512)),
    Case("`cross_entropy`, (4, 21, 512, 512)", "classes", lambda n: loss(4, 21 * n, 512, 512)),
    Case("`softmax`, (1024, 32000)", "rows", lambda n: softmax(1024 * n, 32000)),
    Case("`softmax`, (1024, 32000)", "classes", lambda n: softmax(1024, 32000 * n)),
]


def measure(case: Case) -> list[object]:
    calls = {"usual": case.make(1), "tenfold": case.make(10)}
    usual, tenfold = time_cpu(calls, repeats=3).values()
    small, large = map(peak_resident_mib, calls.values())
    return [case.name, case.grows, tenfold / usual, large / small]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="only the cases with this in their name")
    only = parser.parse_args().only
    # glibc would otherwise reuse the small case's memory, and map only the large case's afresh.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 20)
    torch.manual_seed(0)
    print(describe("cpu"))
    print_table(
        "Ten times the size",
        ["Usual size", "Ten times the", "Time grows by", "Memory grows by"],
        (measure(case) for case in CASES if only in case.name),
    )


if __name__ == "__main__":
    main()
