"""The normalised filter on a CPU, beside pydensecrf: time, memory and accuracy."""

import argparse
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from lattice_cases import Case, cases, coordinates, load_photo
from pydensecrf import densecrf
from resident import in_fresh_process, peak_resident_mib
from timing import describe, print_table, time_cpu
from torch import Tensor

import torchops
from torchops.lattice import build_lattice, filter_on


class Peer:
    """pydensecrf exposes its filter only inside a mean-field step, as Q <- softmax(K Q)."""

    def __init__(self, case: Case) -> None:
        self.features = case.pos[0].flatten(1).numpy()
        self.energy = -case.data()[0].flatten(1).log().numpy()
        self.reset()

    def reset(self) -> None:
        self.crf = densecrf.DenseCRF(*self.energy.shape[::-1])
        self.crf.setUnaryEnergy(self.energy)
        self.state = self.crf.startInference()
        self.crf.stepInference(*self.state)  # allocates the step's own temporaries

    def step(self) -> None:
        self.crf.stepInference(*self.state)

    def build_and_step(self) -> None:
        self.crf.addPairwiseEnergy(self.features, 1, normalization=densecrf.NORMALIZE_AFTER)
        self.step()


def check_against_peer(case: Case) -> None:
    peer, data = Peer(case), case.data()
    peer.build_and_step()
    filtered = filter_on(build_lattice(case.pos, offset=False), data, True)
    ours = (data.log() + filtered).softmax(1)[0].flatten(1).numpy()
    assert np.abs(np.array(peer.state[0]) - ours).mean() < 1e-5


def time_case(case: Case, repeats: int) -> dict[str, float]:
    check_against_peer(case)
    peer, data = Peer(case), case.data()
    inputs = data.clone().requires_grad_(), case.pos.clone().requires_grad_()
    cotangent, copy, lattice = torch.randn_like(data), data.clone(), torchops.Lattice(case.pos)
    threads = torch.get_num_threads()
    contenders: dict[str, Callable[[], Any]] = {
        "reset": peer.reset,
        "step": peer.step,
        "both": peer.build_and_step,
        "ours": lambda: torchops.permutohedral_filter(data, case.pos, True),
        "training": lambda: torch.autograd.grad(
            torchops.permutohedral_filter(*inputs, True), inputs, cotangent
        ),
        "reused": lambda: lattice.filter(data, True),
        "to one thread": lambda: torch.set_num_threads(1),
        "one thread": lambda: torchops.permutohedral_filter(data, case.pos, True),
        "and back": lambda: torch.set_num_threads(threads),
    }
    times = time_cpu(contenders, repeats) | time_cpu({"copy": lambda: copy.copy_(data)}, repeats)
    times["peer"] = times["both"] - times["step"]
    times["floor"] = least_bytes(case, lattice.num_vertices) / (2 * data.nbytes) * times["copy"]
    times["vertices"] = lattice.num_vertices
    return times


def least_bytes(case: Case, vertices: int) -> int:
    """What a filter on a built lattice must move, if its table never leaves the cache."""
    points, corners = case.pos[0, 0].numel(), case.pos.shape[1] + 1
    return 2 * points * (4 * case.channels + 8 * corners) + 8 * vertices * corners


def peak_mib(photo: str, index: int, contender: str) -> float:
    """How far one call raises the resident memory of a fresh process, its result included."""
    case = list(cases(photo))[index]
    data = case.data()
    torchops.permutohedral_filter(data[..., :8], case.pos[..., :8])  # loads the code
    peer = Peer(case)
    peer.state = peer.crf.startInference()
    if contender == "peer":
        return peak_resident_mib(peer.build_and_step)
    return peak_resident_mib(lambda: torchops.permutohedral_filter(data, case.pos, True))


def report_time(photo: str, repeats: int) -> None:
    results = [(case, time_case(case, repeats)) for case in cases(photo)]
    gains = [[t["peer"] / t[name] for _, t in results] for name in ("ours", "one thread")]
    rows: list[list[object]] = [
        [case.name, case.channels, t["vertices"], t["peer"], t["ours"], *of_case]
        for (case, t), *of_case in zip(results, *gains, strict=True)
    ]
    rows.append(["**Geometric mean**", *[""] * 4, *map(statistics.geometric_mean, gains)])
    header = ["Positions", "C", "Vertices", "pydensecrf, ms", "torchops, ms", "Speed-up"]
    print_table("Building and filtering", [*header, "On one thread"], rows)

    header = ["Positions", "C", "Forward and backward, ms", "Over the forward"]
    rows = [
        [
            case.name,
            case.channels,
            t["training"],
            t["training"] / t["ours"],
            t["reused"],
            t["floor"],
        ]
        for case, t in results
    ]
    print_table("Training and reuse", [*header, "Filter on a built lattice, ms", "Its floor"], rows)


def report_memory(photo: str) -> None:
    rows = (
        [case.name, case.channels]
        + [in_fresh_process(peak_mib, photo, index, name) for name in ("peer", "ours")]
        for index, case in enumerate(cases(photo))
    )
    print_table("Peak memory", ["Positions", "C", "pydensecrf, MiB", "torchops, MiB"], rows)


def errors(image: Tensor, pos: Tensor) -> list[float]:
    """Relative L2 errors at 2,000 pixels, against the exact sum over all pixels."""
    generator = torch.Generator().manual_seed(0)
    chosen = torch.randperm(image[0, 0].numel(), generator=generator)[:2000]
    noise = torch.randn(image.shape, generator=generator)
    data = torch.cat([image, noise, torch.ones_like(image[:, :1])], dim=1)
    points, values = pos[0].flatten(1).T.double(), data[0].flatten(1).T.double()
    exact = torch.cat(
        [
            torch.cdist(some, points).square_().div_(-2).exp_() @ values
            for some in points[chosen].split(8)
        ]
    )
    lattice = torchops.Lattice(pos)
    sums, means = (lattice.filter(data, n)[0].flatten(1).T[chosen] for n in (False, True))
    exact_means = exact / exact[:, 6:]
    pairs = [(means[:, :3], exact_means[:, :3]), (means[:, 3:6], exact_means[:, 3:6])]
    pairs.append((sums[:, :3], exact[:, :3]))
    return [float((ours - right).norm() / right.norm()) for ours, right in pairs]


def report_accuracy(photo: str) -> None:
    image, xy = load_photo(photo), coordinates(512, 512)
    blurred = torch.nn.functional.avg_pool2d(image, 5, 1, 2, count_include_pad=False)
    features = {
        "D=2: xy/3": [xy / 3],
        "D=3: xy/8, grey/13": [xy / 8, image.mean(1, keepdim=True) / 13],
        "D=5: xy/80, rgb/13": [xy / 80, image / 13],
        "D=5: xy/8, rgb/8": [xy / 8, image / 8],
        "D=8: xy/16, rgb/16, 5 x 5 mean rgb/16": [xy / 16, image / 16, blurred / 16],
    }
    rows = ([name, *errors(image, torch.cat(parts, dim=1))] for name, parts in features.items())
    header = ["Positions", "Normalised, RGB", "Normalised, white noise", "Unnormalised, RGB"]
    print_table("Relative error", header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["time", "memory", "accuracy"])
    parser.add_argument("--photo", default="astronaut", help="a file, or a scikit-image name")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=11)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    print(f"{describe('cpu')}; {options.photo}")
    if options.only in (None, "time"):
        report_time(options.photo, options.repeats)
    if options.only in (None, "memory"):
        report_memory(options.photo)
    if options.only in (None, "accuracy"):
        report_accuracy(options.photo)


if __name__ == "__main__":
    main()
