"""Launches, waits and bytes for each case of the GPU benchmarks, beside their floors.

It runs itself on the emulator, with fewer rows or points. docs/cuda-counts.md defines the floors.
"""

import math
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parents[1]))

from tools import emulate, emulated_gpu

if not emulated_gpu.IS_LOADED:
    environment = emulate.environment(emulate.build_library()) | {"TORCHOPS_EMULATOR_GPU": "H100"}
    sys.exit(subprocess.run([sys.executable, *sys.argv], env=environment).returncode)

import crf_cases
import direct_cuda
import lattice_cases
import linear_cuda
import logits_cuda
import torch
from direct_cases import noisy, photo
from gpu import on_device
from logits_inputs import Input
from timing import print_table
from torch import Tensor

import torchops
from torchops.logits._linear_chunks import default_chunk_size

Row = list[object]
HEADER = ["Case", "Launches", "Floor", "Waits", "Floor", "MB", "Floor, MB", "Bytes / floor"]
SIDES = {4: 128, 5: 24}  # of an image and of a volume, by their tensors' axes
BUILD_LAUNCHES = FILTER_LAUNCHES = 3


def row(name: object, call: Callable[[], Any], launches: int, waits: int, least: int) -> Row:
    """The last three are the floors."""
    counts = emulated_gpu.count(call)
    traffic = counts.bytes / 1e6, least / 1e6, counts.bytes / least
    return [name, counts.launches, launches, counts.waits, waits, *traffic]


def part_of(picture: Tensor) -> Tensor:
    return on_device(picture, SIDES[picture.dim()])


def both_ways(function: Callable[..., Tensor], *tensors: Tensor, upstream: Tensor) -> Any:
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    return lambda: torch.autograd.grad(function(*leaves), leaves, upstream)


def fewer_rows(input: Input) -> Input:
    _, classes, *image = input.shape
    shape = (1, classes, *[SIDES[4]] * len(image)) if image else (2**20 // classes, classes)
    return replace(input, shape=shape)


def logits_rows() -> Iterator[Row]:
    for input in logits_cuda.LOSS_INPUTS:
        logits, labels = fewer_rows(input).logits("cpu"), fewer_rows(input).labels("cpu")
        loss = partial(torchops.cross_entropy, target=labels)
        step = both_ways(loss, logits, upstream=logits.new_ones(()))
        yield row(f"Cross-entropy, {input}", step, 2, 0, 3 * logits.nbytes + 2 * labels.nbytes)
    for input in logits_cuda.SOFTMAX_INPUTS:
        logits = fewer_rows(input).logits("cpu")
        step = both_ways(partial(torchops.softmax, dim=1), logits, upstream=torch.ones_like(logits))
        yield row(f"Softmax, {input}", step, 2, 0, 5 * logits.nbytes)


def linear_row(name: str, loss: linear_cuda.Loss, head: linear_cuda.Head) -> Row:
    """A sixteenth of each size, in as many chunks as the whole would have."""
    chunk_size = default_chunk_size(head.features, torch.bfloat16, head.classes)
    input, weight, target = head.tensors(
        (head.rows // 16, head.features // 16, head.classes // 1024 * 64)
    )
    step = partial(
        linear_cuda.step, partial(loss, chunk_size=chunk_size // 16), input, weight, target
    )
    least = 2 * (input.nbytes + weight.nbytes)
    return row(f"{name}, {head.name}", step, 4 * math.ceil(head.rows / chunk_size), 0, least)


def linear_rows() -> Iterator[Row]:
    for head in linear_cuda.HEADS:
        yield linear_row("`linear_cross_entropy`", torchops.linear_cross_entropy, head)
    shard = Input((64, 16032), torch.bfloat16)
    logits, labels = shard.logits("cpu"), shard.labels("cpu")
    loss = partial(torchops.vocab_parallel_cross_entropy, target=labels)
    step = both_ways(loss, logits, upstream=torch.ones(()))
    with linear_cuda.only_rank():
        step()  # A group's first call waits.
        yield row("`vocab_parallel_cross_entropy`", step, 3, 0, 3 * logits.nbytes)
        for name, losses in linear_cuda.OTHER_LOSSES.items():
            yield from (
                linear_row(name, losses["torchops"], head) for head in linear_cuda.HEADS[:2]
            )


def lattice_rows() -> Iterator[Row]:
    for case in lattice_cases.cases():
        data, pos = part_of(case.data()), part_of(case.pos)
        name, least = f"{case.name}, C = {case.channels}", 2 * data.nbytes + pos.nbytes
        filter = partial(torchops.permutohedral_filter, normalize=True)
        launches = BUILD_LAUNCHES + FILTER_LAUNCHES
        yield row(name, partial(filter, data, pos), launches, 1, least)
        step = both_ways(filter, data, pos, upstream=data)
        least += 3 * data.nbytes + 2 * pos.nbytes
        yield row("The same, with backward", step, launches + FILTER_LAUNCHES, 1, least)


def crf_row(name: str, case: crf_cases.Case, logits: Tensor, image: Tensor) -> Row:
    launches = BUILD_LAUNCHES + FILTER_LAUNCHES * (1 + case.iterations)
    least = (3 * case.iterations - 1) * logits.nbytes + image.nbytes
    return row(
        name, partial(torchops.dense_crf, logits, image, **case.options()), launches, 1, least
    )


def crf_rows() -> Iterator[Row]:
    first = crf_cases.CASES[0]
    yield crf_row(f"{first.name}, at the full 512 x 512", first, *first.tensors())
    for case in crf_cases.CASES:
        yield crf_row(case.name, case, *map(part_of, case.tensors()))


def direct_rows() -> Iterator[Row]:
    image = on_device(noisy(photo("astronaut")), 48)
    for name, case in direct_cuda.cases_for(image, direct_cuda.cloud_of(1024), 4).items():
        function, *tensors = case
        least = sum(tensor.nbytes for tensor in (*tensors, function(*tensors)))
        launches = BUILD_LAUNCHES + FILTER_LAUNCHES if "lattice" in name else 1
        yield row(name, partial(*case), launches, 1, least)


def main() -> None:
    torch.manual_seed(0)
    tables = {
        "Softmax and cross-entropy": logits_rows,
        "Large vocabularies": linear_rows,
        "The lattice": lattice_rows,
        "Dense CRF": crf_rows,
        "Direct sums": direct_rows,
    }
    for title in sys.argv[1:] or tables:
        print_table(title, HEADER, tables[title]())


if __name__ == "__main__":
    main()
