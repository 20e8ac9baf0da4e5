"""Dense CRF inference on a CPU beside pydensecrf, builds included."""

import argparse
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
from crf_cases import CASES, Case
from pydensecrf import densecrf as peer
from resident import in_fresh_process, peak_resident_mib
from timing import describe, print_table, time_cpu

import torchops
from torchops.compat.pydensecrf import densecrf as drop_in
from torchops.compat.pydensecrf import utils

TRAINING = {"The logits": False, "The logits and all of `DenseCRF`": True}


def contenders(case: Case) -> dict[str, Callable[[], Any]]:
    logits, image = case.tensors()
    shape = image.shape[2:]
    energies = (-logits.flatten(2)).numpy()
    pixels = image.movedim(1, -1).contiguous().numpy()
    smooth_sigma, smooth_weight, sigma_spatial, sigma_color, weight = case.parameters
    options = case.options()

    def run_item(module: ModuleType, item: int) -> Any:
        if case.is_volume:
            crf = module.DenseCRF(shape.numel(), case.classes)
            crf.addPairwiseEnergy(
                utils.create_pairwise_gaussian(smooth_sigma, shape), smooth_weight
            )
            features = utils.create_pairwise_bilateral(sigma_spatial, sigma_color, pixels[item], 3)
            crf.addPairwiseEnergy(features, weight)
        else:
            crf = module.DenseCRF2D(shape[1], shape[0], case.classes)
            crf.addPairwiseGaussian(smooth_sigma, smooth_weight)
            crf.addPairwiseBilateral(sigma_spatial, sigma_color, pixels[item], weight)
        crf.setUnaryEnergy(energies[item])
        return crf.inference(case.iterations)

    labels = logits.argmax(1)

    def training_step(learnable: bool) -> Any:
        module = torchops.DenseCRF(case.classes, learnable=learnable, **options)
        loss = torchops.cross_entropy(module(logits.detach().requires_grad_(), image), labels)
        return loss.backward()

    return {
        "pydensecrf": lambda: [run_item(peer, item) for item in range(case.batch)],
        "dense_crf": lambda: torchops.dense_crf(logits, image, **options),
        "drop-in": lambda: [run_item(drop_in, item) for item in range(case.batch)],
        **{name: partial(training_step, learnable) for name, learnable in TRAINING.items()},
    }


def peak_mib(case: Case, name: str) -> float:
    torchops.dense_crf(torch.zeros(1, 2, 8, 8), torch.zeros(1, 3, 8, 8).byte())  # loads the code
    return peak_resident_mib(contenders(case)[name])


def measure(case: Case) -> list[object]:
    functions = contenders(case)
    functions = {name: call for name, call in functions.items() if name not in TRAINING}
    expected = np.array(functions["pydensecrf"]()[0])
    assert np.abs(functions["drop-in"]()[0] - expected).mean() < 1e-4
    # dense_crf's lattice is shifted, so it makes other errors of the same size.
    labels = functions["dense_crf"]()[0].argmax(0).flatten().numpy()
    assert np.mean(labels == expected.argmax(0)) > 0.97
    times = time_cpu(functions, repeats=5 if case.classes * case.batch <= 21 else 3)
    gains = [times["pydensecrf"] / times[name] for name in ("dense_crf", "drop-in")]
    peaks = [in_fresh_process(peak_mib, case, name) for name in functions]
    return [case.name, *times.values(), *gains, *peaks]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--cases", type=int, default=len(CASES), help="only the first few")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    print(describe("cpu"))
    header = ["Case", "pydensecrf, ms", "`dense_crf`, ms", "Drop-in, ms", "Speed-up", "Drop-in's"]
    header += ["pydensecrf, MiB", "`dense_crf`, MiB", "Drop-in, MiB"]
    print_table("Dense CRF", header, map(measure, CASES[: options.cases]))
    steps = time_cpu({name: contenders(CASES[0])[name] for name in TRAINING}, repeats=5)
    rows = (
        [name, time, in_fresh_process(peak_mib, CASES[0], name)] for name, time in steps.items()
    )
    print_table("Training", ["With gradients for", "ms", "MiB"], rows)


if __name__ == "__main__":
    main()
