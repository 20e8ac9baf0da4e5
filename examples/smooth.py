"""Edge-preserving smoothing of a photo, in a time that does not grow with the radius."""

import argparse
import time
from pathlib import Path

import torch
from pictures import load_photo, save_panels
from torch import Tensor

import torchops

RADII = (4, 16, 64, 256)


def smooth(photo: Tensor, radius: float, sigma_color: float) -> tuple[Tensor, float]:
    """The result, and the best of a few times in milliseconds."""
    times = []
    for _ in range(5):
        start = time.perf_counter()
        result = torchops.bilateral_filter(photo, sigma_spatial=radius, sigma_color=sigma_color)
        if photo.is_cuda:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return result, min(times) * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photo", type=Path, help="your own picture")
    parser.add_argument("--radius", type=float, default=12, help="the spatial sigma, in pixels")
    parser.add_argument("--sigma-color", type=float, default=0.12, help="for colours in 0..1")
    parser.add_argument("--out", type=Path, default=Path("out/smooth.png"))
    options = parser.parse_args()

    report = torchops.info()
    device = "cuda" if report["cuda"] and torch.cuda.is_available() else "cpu"
    photo = load_photo(options.photo, "astronaut").to(device)
    if device == "cuda":
        kernels = f"CUDA kernels on {torch.cuda.get_device_name()}"
    else:
        kernels = f"{report['cpu'] or 'plain-torch'} kernels on {report['threads']} threads"
    result, milliseconds = smooth(photo, options.radius, options.sigma_color)
    print(f"Filtered {photo.shape[3]} x {photo.shape[2]} in {milliseconds:.1f} ms, with {kernels}")
    for radius in RADII:
        print(f"  radius {radius:3}: {smooth(photo, radius, options.sigma_color)[1]:5.1f} ms")
    save_panels({"Before": photo, "After": result}, options.out)


if __name__ == "__main__":
    main()
