"""Any number of torch threads gives what one gives, which the other tests compare with oracles."""

import pytest
import torch
from torch.testing import assert_close

import torchops
from tests.lattice.oracles import pixel_grid
from tests.robustness.workloads import Workloads, assert_same

pytestmark = pytest.mark.unemulated


@pytest.fixture
def set_torch_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("use", ["shared", "queries", "crf", "sigmas"])
def test_tables_beyond_the_cache_on_any_number_of_threads(use, set_torch_threads):
    image, data = torch.rand(1, 2, 600, 40), torch.randn(2, 24, 600, 40, requires_grad=True)
    pos = torch.cat([pixel_grid(600, 40).float(), image * 4], dim=1)
    assert torchops.Lattice(pos).num_vertices * 2 * 24 * 4 > 8 << 20

    def run():
        if use == "crf":
            options = {"iterations": 2, "sigma_spatial": 1, "sigma_color": 0.25}
            return torchops.dense_crf(data.detach(), image, **options, method="lattice")
        if use == "sigmas":
            sigmas = torch.tensor([1, 0.25], dtype=torch.float64, requires_grad=True)
            options = {"sigma_spatial": sigmas[0], "sigma_color": sigmas[1], "method": "lattice"}
            output = torchops.bilateral_filter(data.detach()[:, :2].double(), image, **options)
            return torch.autograd.grad(output, sigmas, output.detach())
        extra = {"query": pos[:, :, ::2] + 0.3} if use == "queries" else {}
        output = torchops.permutohedral_filter(data, pos, True, **extra)
        return output, torch.autograd.grad(output, data, output.detach())

    set_torch_threads(1)
    expected = run()
    for count in (3, 7):
        set_torch_threads(count)
        assert_close(run(), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("counts", "side"),
    [
        pytest.param([3, 64], 182, id="some"),  # 64 tiles in all
        pytest.param(range(2, 65), 64, id="all", marks=pytest.mark.slow),
    ],
)
def test_any_number_of_torch_threads_gives_the_same(device, counts, side, set_torch_threads):
    set_torch_threads(1)
    workloads = Workloads(side=side, device=device)
    expected = workloads.run_all()
    for count in counts:
        set_torch_threads(count)
        assert_same(workloads.run_all(), expected)
