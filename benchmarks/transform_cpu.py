"""`gauss_transform` and `bilateral_upsample` on a CPU, beside their peers and the lattice."""

import argparse
import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from direct_cases import by_cdist, photo, relative_error
from resident import in_fresh_process, peak_resident_mib
from scipy import ndimage
from skimage import data as photos
from timing import describe, print_table, time_cpu
from torch import Tensor

import torchops


def by_keops(data: Tensor, pos: Tensor) -> Tensor:
    from pykeops.torch import LazyTensor

    points = pos[0].T.contiguous()
    squared = ((LazyTensor(points[:, None]) - LazyTensor(points[None])) ** 2).sum(-1)
    return ((-squared / 2).exp() @ data[0].T.contiguous()).T[None]


def cloud_rows() -> Iterator[list[object]]:
    for dims in (2, 3, 5, 8, 16, 32):
        data, pos = torch.rand(1, 1, 8192), torch.randn(1, dims, 8192)
        calls: dict[Any, Callable[[], Tensor]] = {
            "ours": partial(torchops.gauss_transform, data, pos),
            "lattice": partial(torchops.permutohedral_filter, data, pos),
            **{chunk: partial(by_cdist, data, pos, chunk) for chunk in (32, 128, 512)},
        }
        if importlib.util.find_spec("pykeops"):
            calls["KeOps"] = partial(by_keops, data, pos)
        expected = by_cdist(data.double(), pos.double(), 128)
        errors = {name: relative_error(call(), expected) for name, call in calls.items()}
        assert all(error < 1e-4 for name, error in errors.items() if name != "lattice"), errors
        times = time_cpu(calls, repeats=5)
        cdist = min(time for name, time in times.items() if isinstance(name, int))
        own = [f"{errors['ours']:.0e}", times["ours"], cdist, times.get("KeOps", "")]
        yield [dims, *own, 100 * errors["lattice"], times["lattice"]]


def even_cloud(points: int) -> Callable[[], Tensor]:
    """One point to a cubic sigma, in random order."""
    pos = torch.rand(1, 3, points) * points ** (1 / 3)
    return partial(torchops.gauss_transform, torch.rand(1, 1, points), pos)


def cloud_mib(points: int) -> float:
    even_cloud(100)()  # loads the code
    return peak_resident_mib(even_cloud(points))


def growth_rows() -> Iterator[list[object]]:
    times = time_cpu(
        {str(points): even_cloud(points) for points in (10**4, 10**5, 10**6)}, repeats=3
    )
    before = None
    for points, time in times.items():
        growth = "" if before is None else time / before
        yield [f"{int(points):,}", time, growth, in_fresh_process(cloud_mib, int(points))]
        before = time


def depth_rows() -> Iterator[list[object]]:
    left, _, disparity = photos.stereo_motorcycle()
    guide = torch.from_numpy(left[:496, :736] / 255).float().permute(2, 0, 1)[None].contiguous()
    truth = torch.from_numpy(disparity[:496, :736])[None, None]
    known = truth.isfinite()

    def row(
        name: str, plain: Tensor, samples: Tensor, mask: Tensor, *sigmas: float
    ) -> list[object]:
        options = {"sigma_spatial": sigmas[0], "sigma_color": sigmas[1], "mask": mask[:, 0]}
        call = partial(torchops.bilateral_upsample, samples, guide, **options)
        assert call().isfinite().all()
        peer, own = (
            float((x - truth)[known & plain.isfinite()].abs().mean()) for x in (plain, call())
        )
        return [name, peer, own, own / peer, time_cpu({"ours": call})["ours"]]

    shrunk = {
        "picked": F.interpolate(truth, scale_factor=1 / 8, mode="nearest-exact"),
        "averaged": F.avg_pool2d(truth.where(known, 0), 8) / F.avg_pool2d(known.float(), 8),
    }
    for how, coarse in shrunk.items():
        mask = coarse.isfinite()
        sums = F.interpolate(
            torch.cat([coarse.where(mask, 0), mask], dim=1), scale_factor=8, mode="bilinear"
        )
        yield row(
            f"8x from {how} samples, beside bilinear",
            sums[:, :1] / sums[:, 1:],
            coarse,
            mask,
            3.2,
            0.1,
        )
    mask = known & (torch.rand(truth.shape, generator=torch.Generator().manual_seed(0)) < 0.02)
    nearest = ndimage.distance_transform_edt(~mask[0, 0].numpy(), return_indices=True)[1]
    yield row(
        "From 2% of the pixels, beside the nearest",
        truth[0, 0][tuple(nearest)],
        truth,
        mask,
        4,
        0.08,
    )


def feature_rows() -> Iterator[list[object]]:
    features, guide = (
        torch.randn(1, 384, 37, 37),
        F.interpolate(photo("astronaut"), 518, mode="bilinear"),
    )
    for sigma in (7, 14):
        calls = {
            "ours": partial(
                torchops.bilateral_upsample, features, guide, sigma_spatial=sigma, sigma_color=0.1
            ),
            "bilinear": partial(F.interpolate, features, 518, mode="bilinear"),
        }
        yield [sigma, *time_cpu(calls, repeats=5).values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    torch.set_num_threads(parser.parse_args().threads)
    torch.manual_seed(0)
    print(describe("cpu"))
    header = [
        "D",
        "Error",
        "torchops, ms",
        "`torch.cdist`, ms",
        "KeOps, ms",
        "Lattice's error, %",
        "Lattice, ms",
    ]
    print_table("Gaussian clouds", header, list(cloud_rows()))  # KeOps prints as it compiles.
    print_table("More points", ["Points", "ms", "Growth", "MiB"], growth_rows())
    print_table("Depth", ["", "Peer's error", "Ours", "Ratio", "ms"], depth_rows())
    print_table("Features", ["`sigma_spatial`", "torchops, ms", "Bilinear, ms"], feature_rows())


if __name__ == "__main__":
    main()
