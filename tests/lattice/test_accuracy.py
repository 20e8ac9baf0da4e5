"""The lattice against the exact Gaussian."""

import math

import pytest
import torch
from skimage import data as photos

import torchops
from tests.lattice.oracles import gaussian_filter, pixel_grid, plain_filter, relative_error


@pytest.mark.parametrize(("dims", "tolerance"), [(1, 0.03), (2, 0.03), (3, 0.04)])
def test_the_plain_lattice_sums_a_gaussian_in_a_dense_cloud(dims, tolerance):
    pos = torch.rand(1, dims, 20000) * 12 - 6
    query = torch.rand(1, dims, 100) * 4 - 2
    data = 1 + torch.sin(pos[:, :1] + pos[:, -1:] / 2)
    for normalize in (False, True):
        expected = gaussian_filter(data, pos, normalize, query)
        assert relative_error(plain_filter(data, pos, normalize, query=query), expected) < tolerance


@pytest.mark.parametrize("dims", [1, 2, 3])
def test_the_kernel_has_the_gaussians_mass_and_width(device, dims):
    step = 0.25
    grid = (pixel_grid(*[41] * dims).to(device) - 20) * step
    source = torch.zeros(1, dims, 1, dtype=torch.float64, device=device)
    kernel = torchops.permutohedral_filter(torch.ones_like(source[:, :1]), source, query=grid)
    assert float(kernel.sum()) * step**dims == pytest.approx((2 * math.pi) ** (dims / 2), rel=0.01)
    variance = float((kernel * grid.square()).sum() / kernel.sum()) / dims
    assert variance == pytest.approx(1, rel=0.12)


@pytest.mark.unemulated
@pytest.mark.parametrize(
    ("sigma_xy", "sigma_rgb", "normalized_limit", "unnormalized_limit"),
    [(3, None, 0.0060, 0.008), (80, 13, 0.0050, 0.18), (8, 8, 0.0035, 0.21)],
)
def test_error_on_a_photo(device, sigma_xy, sigma_rgb, normalized_limit, unnormalized_limit):
    image = torch.from_numpy(photos.astronaut()).permute(2, 0, 1)[None].float().to(device)
    pos = pixel_grid(512, 512).float().to(device) / sigma_xy
    if sigma_rgb:
        pos = torch.cat([pos, image / sigma_rgb], dim=1)
    chosen = torch.randperm(512 * 512)[:400]
    with_ones = torch.cat([image, torch.ones_like(image[:, :1])], dim=1)
    sums = gaussian_filter(with_ones, pos, query=pos.flatten(2)[..., chosen])
    lattice = torchops.Lattice(pos)
    normalized = lattice.filter(image, normalize=True).flatten(2)[..., chosen]
    assert relative_error(normalized, sums[:, :3] / sums[:, 3:]) < normalized_limit
    unnormalized = lattice.filter(image).flatten(2)[..., chosen]
    assert relative_error(unnormalized, sums[:, :3]) < unnormalized_limit
