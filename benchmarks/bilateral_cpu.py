"""`bilateral_filter` on a CPU: its error, and its time beside OpenCV, kornia and MONAI."""

import argparse
import importlib.util
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cv2
import torch
from direct_cases import noisy, photo, relative_error, true_filter
from resident import in_fresh_process, peak_resident_mib
from timing import describe, print_table, time_cpu
from torch import Tensor

import torchops
from torchops.direct import window_radius

SIGMAS = (1, 2, 3, 4, 5, 6, 8, 12, 16)
SIGMA_COLOR = 0.1
PHOTOS = {"Grey": "camera", "Colour": "astronaut"}


def side_of_window(sigma: float) -> int:
    """OpenCV's disc of this diameter lies within ours."""
    return 2 * int(window_radius(2) * sigma) + 1


def ours(image: Tensor, sigma: float, scale: float = 1, **options: Any) -> Tensor:
    return torchops.bilateral_filter(
        image, sigma_spatial=sigma, sigma_color=SIGMA_COLOR * scale, **options
    )


def beside_opencv(image: Tensor, sigma: float) -> tuple[float, float]:
    """Both take the same (H, W, C) array. OpenCV's time is the better of with and without IPP."""
    pixels = image[0].permute(1, 2, 0).contiguous()
    scale = 255 if image.dtype == torch.uint8 else 1

    def peer(uses_ipp: bool) -> Any:
        cv2.ipp.setUseIPP(uses_ipp)
        return cv2.bilateralFilter(
            pixels.numpy(), side_of_window(sigma), SIGMA_COLOR * scale, sigma
        )

    contenders = {
        "ours": partial(ours, pixels.permute(2, 0, 1)[None], sigma, scale),
        "IPP": partial(peer, True),
        "plain": partial(peer, False),
    }
    # On colour OpenCV measures distances in another norm, so only grey results are alike.
    difference = (
        contenders["ours"]()[0, 0] - torch.from_numpy(peer(False)).view(pixels.shape)[..., 0]
    )
    assert difference.abs().mean() < (0.004 if pixels.shape[2] == 1 else 0.03) * scale
    times = time_cpu(contenders, repeats=15 if sigma < 4 else 3)
    return times["ours"], min(times["IPP"], times["plain"])


def opencv_rows() -> Iterator[list[object]]:
    gains: list[tuple[float, float]] = []
    for kind, name in PHOTOS.items():
        image = noisy(photo(name))
        for sigma in SIGMAS:
            own, peer = beside_opencv(image, sigma)
            own_bytes, peer_bytes = beside_opencv((image * 255).clamp(0, 255).byte(), sigma)
            gains.append((peer / own, peer_bytes / own_bytes))
            yield [kind, sigma, peer, *gains[-1]]
    means = map(statistics.geometric_mean, zip(*gains, strict=True))
    yield ["**Geometric mean**", "", "", *means]


def method_rows() -> Iterator[list[object]]:
    for kind, name in PHOTOS.items():
        image = noisy(photo(name))
        for sigma in SIGMAS:
            calls = {
                method: partial(ours, image, sigma, method=method)
                for method in ("direct", "lattice")
            }
            change = true_filter(image, sigma, SIGMA_COLOR, every=4) - image[..., ::4, ::4]
            errors = [
                100 * relative_error((call() - image)[..., ::4, ::4], change)
                for call in calls.values()
            ]
            taken = "window" if torch.equal(ours(image, sigma), calls["direct"]()) else "lattice"
            yield [kind, sigma, taken, *errors, *time_cpu(calls, repeats=5).values()]


def training_step(kind: str, sigma: float, library: str) -> Callable[[], Any]:
    """Forward, and backward to the image and both sigmas."""
    image = noisy(photo(PHOTOS[kind])).requires_grad_()
    cotangent = torch.randn_like(image)
    if library == "MONAI":
        from monai.networks.layers import TrainableBilateralFilter

        layer = TrainableBilateralFilter((float(sigma), float(sigma)), SIGMA_COLOR)
        return lambda: torch.autograd.grad(
            layer(image), [image, *layer.parameters()], cotangent, allow_unused=True
        )
    spatial, color = (
        torch.tensor(value).requires_grad_() for value in ([[float(sigma)] * 2], [SIGMA_COLOR])
    )
    forward = partial(torchops.bilateral_filter, image, sigma_spatial=spatial, sigma_color=color)
    if library == "kornia":
        from kornia.filters import bilateral_blur

        forward = partial(
            bilateral_blur, image, side_of_window(sigma), color, spatial, color_distance_type="l2"
        )
    return lambda: torch.autograd.grad(forward(), [image, spatial, color], cotangent)


def training_mib(kind: str, sigma: float, library: str) -> float:
    small = torch.rand(1, 3, 8, 8, requires_grad=True)
    torch.autograd.grad(ours(small, 1), small, small)  # loads the code
    return peak_resident_mib(training_step(kind, sigma, library))


def training_rows() -> Iterator[list[object]]:
    has_monai = importlib.util.find_spec("monai") and importlib.util.find_spec("monai._C")
    for kind in PHOTOS:
        for sigma in (1, 2):
            libraries = ["torchops", "kornia", *["MONAI"] * bool(has_monai and kind == "Grey")]
            times = time_cpu(
                {name: training_step(kind, sigma, name) for name in libraries}, repeats=5
            )
            peaks = [in_fresh_process(training_mib, kind, sigma, name) for name in libraries[:2]]
            gain = times["kornia"] / times["torchops"]
            yield [
                kind,
                sigma,
                times["torchops"],
                times["kornia"],
                gain,
                times.get("MONAI", ""),
                *peaks,
            ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["opencv", "methods", "training"])
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    cv2.setNumThreads(options.threads)
    print(f"{describe('cpu')}; OpenCV {cv2.__version__}")
    if options.only in (None, "opencv"):
        header = ["Photo", "Sigma", "OpenCV, ms", "Speed-up", "For uint8"]
        print_table("Beside OpenCV", header, opencv_rows())
    if options.only in (None, "methods"):
        header = ["Photo", "Sigma", '`"auto"` takes', "Window's error, %", "Lattice's error, %"]
        print_table("The two methods", [*header, "Window, ms", "Lattice, ms"], method_rows())
    if options.only in (None, "training"):
        header = ["Photo", "Sigma", "torchops, ms", "kornia, ms", "Speed-up", "MONAI, ms"]
        print_table(
            "Forward and backward", [*header, "torchops, MiB", "kornia, MiB"], training_rows()
        )


if __name__ == "__main__":
    main()
