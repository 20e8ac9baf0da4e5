"""Learning `bilateral_filter`'s sigmas: how true their gradient is, and what it costs."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import torch
from direct_cases import noisy, photo, relative_error, true_filter
from timing import describe, print_table, time_cpu
from torch import Tensor

import torchops

PHOTOS = ("astronaut", "coffee")


def denoise(image: Tensor, sigma_spatial: Any, sigma_color: Any, **options: Any) -> Tensor:
    return torchops.bilateral_filter(
        image, sigma_spatial=sigma_spatial, sigma_color=sigma_color, **options
    )


def slopes(function: Callable[..., Tensor], clean: Tensor, sigmas: tuple[float, float]) -> Tensor:
    """Of the logarithm of the squared error, in those of the two sigmas."""
    logarithms = torch.tensor(sigmas).log().requires_grad_()
    loss = (function(noisy(clean), *logarithms.exp()) - clean).square().mean().log()
    return torch.autograd.grad(loss, logarithms)[0]


def gradient_rows() -> Iterator[list[object]]:
    exact = partial(denoise, method="lattice", pos_grad="exact")
    for sigma in (1, 2, 3, 5, 8, 16):
        truth = (
            true_filter if sigma <= 5 else partial(denoise, method="direct")
        )  # That saves minutes.
        shares, misses, exact_misses = [], [], []
        for sigma_color in (0.1, 0.2, 0.3):
            found = [
                [slopes(f, photo(name), (sigma, sigma_color)) for f in (truth, denoise, exact)]
                for name in PHOTOS
            ]
            shares.append(max(100 * relative_error(ours, true) for true, ours, _ in found))
            misses += [float((ours - true).norm()) for true, ours, _ in found]
            exact_misses += [float((other - true).norm()) for true, _, other in found]
        yield [sigma, *shares, max(misses), max(exact_misses)]


def psnr(picture: Tensor, clean: Tensor) -> Tensor:
    return -10 * (picture - clean).square().mean().log10()


def learned_psnr(clean: Tensor, start: tuple[float, float]) -> str:
    module, image = torchops.BilateralFilter(*start, learnable=True), noisy(clean)
    optimizer = torch.optim.Adam(module.parameters(), lr=0.05)
    for _ in range(120):
        optimizer.zero_grad()
        (module(image) - clean).square().mean().backward()
        optimizer.step()
    return f"{psnr(module(image), clean):.2f}"


def learning_rows() -> Iterator[list[object]]:
    for name in PHOTOS:
        clean = photo(name)
        image, grid = (
            noisy(clean),
            product(torch.logspace(-0.1, 0.7, 17), torch.logspace(-1.2, -0.5, 15)),
        )
        best = max(psnr(denoise(image, *sigmas), clean) for sigmas in grid)
        yield [f"`{name}`", f"{best:.2f}", *(learned_psnr(clean, (s, 0.3)) for s in (1.0, 8.0))]


def backward_times(
    data: Tensor | None, guide: Tensor, sigmas: tuple[float, float], wanted: str
) -> list[float]:
    guide = guide.detach().requires_grad_(wanted != "sigmas")
    values = torch.tensor(sigmas, requires_grad=wanted != "guide")
    leaves = [tensor for tensor in (guide, values) if tensor.requires_grad]
    calls = {}
    for pos_grad in ("exact", "smooth"):
        output = denoise(guide if data is None else data, *values, guide=guide, pos_grad=pos_grad)
        calls[pos_grad] = partial(
            torch.autograd.grad, output, leaves, torch.randn_like(output), retain_graph=True
        )
    return list(time_cpu(calls).values())


def cost_rows() -> Iterator[list[object]]:
    colour, grey = photo("astronaut"), photo("camera")
    cases = {
        "Grey, 8, 0.1": (None, noisy(grey), (8, 0.1)),
        "Colour, 16, 0.2": (None, noisy(colour), (16, 0.2)),
        "Colour, 8, 0.1": (None, noisy(colour), (8, 0.1)),
        "Colour, 8, 0.03": (None, noisy(colour), (8, 0.03)),
        "21 channels, colour guide, 67, 0.05": (torch.rand(1, 21, 512, 512), colour, (67, 0.05)),
    }
    for name, case in cases.items():
        times = [backward_times(*case, wanted) for wanted in ("sigmas", "guide", "both")]
        yield [name, times[2][0], *(smooth / exact for exact, smooth in times)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["gradients", "learning", "cost"])
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    print(describe("cpu"))
    if options.only in (None, "gradients"):
        header = ["Sigma", *(f"Error at {color}, %" for color in (0.1, 0.2, 0.3))]
        header += ["Largest, absolute", 'The same for the lattice\'s `"exact"`']
        print_table("The gradient's error", header, gradient_rows())
    if options.only in (None, "learning"):
        header = ["PSNR, dB", "Best of the grid", "From (1, 0.3)", "From (8, 0.3)"]
        print_table("Learning", header, learning_rows())
    if options.only in (None, "cost"):
        header = [
            "Image and sigmas",
            '`"exact"`, to both, ms',
            "Ratio, to the sigmas",
            "To the guide",
            "To both",
        ]
        print_table("The smooth gradient's cost", header, cost_rows())


if __name__ == "__main__":
    main()
