"""The direct sums on a GPU: checked against the CPU kernels, then timed."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from direct_cases import by_cdist, noisy, photo, relative_error
from gpu import DEVICE, on_device, print_profile, sized, wall_time
from timing import describe, print_table
from torch import Tensor

import torchops


def checked(function: Callable[..., Tensor], *tensors: Tensor) -> Callable[[], Tensor]:
    expected = function(*(tensor.cpu() for tensor in tensors))
    assert relative_error(function(*tensors).cpu(), expected) < 1e-4
    return partial(function, *tensors)


def with_backward(function: Callable[..., Tensor], *tensors: Tensor) -> Callable[[], Any]:
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    cotangent = torch.randn_like(function(*tensors))
    return lambda: torch.autograd.grad(function(*leaves), leaves, cotangent)


def denoise(image: Tensor, sigmas: Tensor, method: str) -> Tensor:
    return torchops.bilateral_filter(
        image, sigma_spatial=sigmas[0], sigma_color=sigmas[1], method=method
    )


def cases_for(image: Tensor, cloud: tuple[Tensor, Tensor], side: int) -> dict[str, tuple[Any, ...]]:
    """Each is a function and its tensors. `side` is that of the features to upsample."""
    cases: dict[str, tuple[Any, ...]] = {
        f"`bilateral_filter`, {method}, sigma {sigma}": (
            partial(denoise, method=method),
            image,
            image.new_tensor([sigma, 0.1]),
        )
        for method in ("direct", "lattice")
        for sigma in (1, 5)
    }
    cases[f"`gauss_transform`, {cloud[0].shape[2]} points, D = 8"] = (
        torchops.gauss_transform,
        *cloud,
    )
    upsample = partial(torchops.bilateral_upsample, sigma_spatial=7, sigma_color=0.1)
    cases["`bilateral_upsample`, 384 channels"] = (
        upsample,
        torch.randn(1, 384, side, side, device=DEVICE),
        image,
    )
    return cases


def cloud_of(points: int) -> tuple[Tensor, Tensor]:
    return torch.rand(1, 1, points, device=DEVICE), torch.randn(1, 8, points, device=DEVICE)


def rows(image: Tensor) -> Iterator[list[object]]:
    cloud = cloud_of(sized(8192, 40))
    for name, case in cases_for(image, cloud, sized(37, 2)).items():
        yield [name, wall_time(checked(*case), 20), wall_time(with_backward(*case), 20)]
    yield ["That cloud by `torch.cdist`", wall_time(partial(by_cdist, *cloud, 8192), 20), ""]


def main() -> None:
    print(describe(DEVICE))
    image = on_device(noisy(photo("astronaut")))
    print_table("Direct sums, ms", ["Case", "Forward", "With backward"], rows(image))
    sigmas = image.new_tensor([2, 0.1])
    print_profile(
        "the window, with backward", with_backward(partial(denoise, method="direct"), image, sigmas)
    )


if __name__ == "__main__":
    main()
