"""Times cross-entropy and softmax on a GPU, beside eager torch and torch.compile.

TB/s counts the least traffic that the job needs: each full-size tensor read or written once.
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from gpu import DEVICE, gpu_times, sized
from logits_inputs import Input, verify_cross_entropy, verify_softmax
from timing import describe, print_table, time_cpu
from torch import Tensor

import torchops

HALF = torch.bfloat16
SEGMENTATION = [
    Input((8, 21, 512, 512)),
    Input((8, 21, 512, 512), HALF),
    Input((8, 21, 512, 512), channels_last=True),
]
LOSS_INPUTS = [
    Input((32768, 8192)),
    Input((32768, 8192), HALF),
    Input((4096, 32000)),
    Input((8192, 50257), HALF),
    Input((8192, 128256), HALF),
    *SEGMENTATION,
]
SOFTMAX_INPUTS = [
    *(
        Input((2**28 // classes, classes), dtype)
        for classes in (128, 1024, 8192, 32000, 50257, 128256)
        for dtype in (torch.float32, HALF)
    ),
    *SEGMENTATION,
]


def tensors(input: Input) -> tuple[Tensor, Tensor]:
    rows, classes, *image = input.shape
    shape = sized(rows, 2), sized(classes, 300), *(sized(length, 8) for length in image)
    input = replace(input, shape=shape)
    return input.logits(DEVICE), input.labels(DEVICE)


def both_directions(forward: Callable[[], Tensor], logits: Tensor, upstream: Tensor) -> list[float]:
    return gpu_times(forward, lambda output: torch.autograd.grad(output, logits, upstream))


def pair(forward: float, backward: float) -> str:
    return f"{forward:.3f} + {backward:.3f}"


def rates(logits: Tensor, times: list[float], passes: tuple[int, int]) -> str:
    forward, backward = (logits.nbytes * n / ms / 1e9 for n, ms in zip(passes, times, strict=True))
    return f"{forward:.2f}, {backward:.2f}"


def loss_row(input: Input, peer: Callable[..., Tensor]) -> list[object]:
    logits, labels = tensors(input)
    verify_cross_entropy(torchops.cross_entropy, logits, labels)
    ours, theirs = (
        both_directions(partial(loss, logits, labels), logits, logits.new_ones(()))
        for loss in (torchops.cross_entropy, peer)
    )
    return [input, pair(*ours), pair(*theirs), rates(logits, ours, (1, 2)), sum(theirs) / sum(ours)]


def compiled_loss() -> Callable[..., Tensor]:
    torch.compiler.reset()
    return torch.compile(lambda x, t: F.cross_entropy(x, t), dynamic=False)


def softmax_row(input: Input) -> list[object]:
    logits, _ = tensors(input)
    upstream = torch.randn_like(logits)
    verify_softmax(torchops.softmax, logits, upstream)
    ours, eager = (
        both_directions(partial(softmax, logits, 1), logits, upstream)
        for softmax in (torchops.softmax, torch.softmax)
    )
    return [input, pair(*ours), pair(*eager), rates(logits, ours, (2, 3)), sum(eager) / sum(ours)]


def overhead_row() -> list[object]:
    input = Input((256, 10))
    logits, labels = tensors(input)

    def step(loss: Callable[..., Tensor]) -> None:
        torch.autograd.grad(loss(logits, labels), logits)

    steps = {"ours": partial(step, torchops.cross_entropy), "eager": partial(step, F.cross_entropy)}
    return [input, *(1e3 * ms for ms in time_cpu(steps, calls=sized(200, 1)).values())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compiled", action="store_true", help="only beside torch.compile (slow)")
    options = parser.parse_args()
    torch.manual_seed(0)
    source = torch.randn(sized(2**28, 1024), device=DEVICE)
    (copy,) = gpu_times(source.clone)
    print(f"{describe(DEVICE)}. A 1 GiB copy moves {2 * source.nbytes / copy / 1e9:.2f} TB/s.")
    if options.compiled:
        print_table(
            "Cross-entropy beside torch.compile: forward + backward, ms",
            ["Logits", "torchops", "Compiled", "Our TB/s", "x compiled"],
            (loss_row(input, compiled_loss()) for input in LOSS_INPUTS[: sized(8, 1)]),
        )
        return
    print_table(
        "Cross-entropy: forward + backward, ms",
        ["Logits", "torchops", "Eager", "Our TB/s", "x eager"],
        (loss_row(input, F.cross_entropy) for input in LOSS_INPUTS),
    )
    print_table(
        "Softmax: forward + backward, ms",
        ["Logits", "torchops", "Eager", "Our TB/s", "x eager"],
        map(softmax_row, SOFTMAX_INPUTS),
    )
    print_table(
        "Cross-entropy's cost to the host: forward and backward, microseconds",
        ["Logits", "torchops", "Eager"],
        [overhead_row()],
    )


if __name__ == "__main__":
    main()
