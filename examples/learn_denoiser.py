"""Learns a bilateral denoiser's bandwidths on one photo, and scores it on another."""

import argparse
from pathlib import Path

import torch
from pictures import load_photo, save_panels
from torch import Tensor

import torchops

CROP = 192


def psnr(picture: Tensor, clean: Tensor) -> float:
    return float(-10 * (picture - clean).square().mean().log10())


def train(denoiser: torchops.BilateralFilter, photo: Tensor, noise: float, steps: int) -> None:
    optimizer = torch.optim.Adam(denoiser.parameters(), lr=0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        top, left = (int(torch.randint(length - CROP, ())) for length in photo.shape[2:])
        clean = photo[..., top : top + CROP, left : left + CROP]
        loss = (denoiser(clean + noise * torch.randn_like(clean)) - clean).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photo", type=Path, help="your own clean picture, to score on")
    parser.add_argument("--noise", type=float, default=0.1, help="its sigma, for colours in 0..1")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--out", type=Path, default=Path("out/learn_denoiser.png"))
    options = parser.parse_args()

    torch.manual_seed(0)
    clean = load_photo(options.photo, "chelsea")
    noisy = clean + options.noise * torch.randn_like(clean)
    denoiser = torchops.BilateralFilter(8.0, [0.08] * 3, learnable=True)
    results = {"Noisy": noisy, "Before learning": denoiser(noisy).detach()}
    print(f"Before: {denoiser}")
    train(denoiser, load_photo(None, "coffee"), options.noise, options.steps)
    print(f"After:  {denoiser}")
    results["After learning"] = denoiser(noisy).detach()
    panels = {
        f"{name}: {psnr(picture, clean):.2f} dB": picture for name, picture in results.items()
    }
    print("\n".join(panels))
    save_panels(panels, options.out)


if __name__ == "__main__":
    main()
