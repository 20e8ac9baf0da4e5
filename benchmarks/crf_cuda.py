"""Dense CRF inference on a GPU, builds included: checked against the CPU kernels, then timed."""

from collections.abc import Callable
from typing import Any

from crf_cases import CASES, Case
from gpu import DEVICE, on_device, peak_mib, print_beside_plain_torch, print_profile, wall_time
from timing import describe, print_table

import torchops


def calls(case: Case) -> dict[str, Callable[[], Any]]:
    logits, image = map(on_device, case.tensors())
    labels, learned = logits.argmax(1), logits.clone().requires_grad_()
    module = torchops.DenseCRF(case.classes, **case.options()).to(DEVICE)
    return {
        "`dense_crf`": lambda: torchops.dense_crf(logits, image, **case.options()),
        "With a graph for backward": lambda: torchops.dense_crf(learned, image, **case.options()),
        "A training step": lambda: torchops.cross_entropy(
            module(learned, image), labels
        ).backward(),
    }


def measure(case: Case) -> list[object]:
    functions = calls(case)
    logits, image = (on_device(tensor).cpu() for tensor in case.tensors())
    expected = torchops.dense_crf(logits, image, **case.options()).exp()
    for name in ("`dense_crf`", "With a graph for backward"):
        assert (functions[name]().exp().cpu() - expected).abs().sum(1).mean() < 1e-4
    times = [wall_time(function, repeats=20) for function in functions.values()]
    return [case.name, *times, peak_mib(functions["`dense_crf`"])]


def main() -> None:
    print(describe(DEVICE))
    header = ["Case", *(f"{name}, ms" for name in calls(CASES[0])), "`dense_crf`, MiB"]
    print_table("Dense CRF", header, map(measure, CASES))
    for case in CASES[:2]:
        print_profile(f"`dense_crf`, {case.name}", calls(case)["`dense_crf`"])
    print_beside_plain_torch(CASES[0].name, calls(CASES[0])["`dense_crf`"], target_ms=3.0)


if __name__ == "__main__":
    main()
