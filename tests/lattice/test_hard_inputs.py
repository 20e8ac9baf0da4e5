"""Inputs on which other implementations crash, leak or give wrong numbers."""

import gc
import math
import os
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import torchops
from tests.lattice.oracles import gaussian_filter, pixel_grid, plain_filter, relative_error


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("name", ["pos", "query"])
@pytest.mark.parametrize("index", [0, 1500, 4999])
def test_one_position_that_is_not_finite(device, value, name, index):
    inputs = {key: torch.randn(2, 3, 5000, device=device) for key in ("data", "pos", "query")}
    inputs[name][1, 2, index] = value
    with pytest.raises(ValueError, match=f"{name} must be finite"):
        torchops.permutohedral_filter(**inputs)


@pytest.mark.parametrize("value", [2e11, -3e38])
def test_positions_too_large_to_locate(device, value):
    pos = torch.tensor([[[0.0, value]]], device=device)
    with pytest.raises(ValueError, match="pos is too large to locate: the limit is 1e11"):
        torchops.permutohedral_filter(torch.ones_like(pos), pos)


@pytest.mark.parametrize("far", [56856.0, 100 + 2**32 * 3**0.5 / 2, 1e11])
def test_far_points_do_not_interact(device, far):
    pos = torch.tensor([[[100.0, far]]], dtype=torch.float64, device=device)
    data = torch.tensor([[[1.0, 0.0]]], device=device)
    assert torchops.permutohedral_filter(data, pos)[0, 0, 1] == 0


def colliding_cells():
    """Two-dimensional cells a shift apart whose first hashed keys are equal (see build.cpp)."""

    def random_step(index):
        bits = (index + 1) * 0x9E3779B97F4A7C15 % 2**64
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
        return (bits ^ bits >> 31) * 2 % 2**64

    # Euclid's algorithm yields ever smaller a with a * step_0 + b * step_1 = 0 modulo 2^64.
    first, second = random_step(0) // 2, random_step(1) // 2
    previous, current = (2**63, 0), (-second * pow(first, -1, 2**63) % 2**63, 1)
    while current[0] > 2**32:
        quotient = previous[0] // current[0]
        previous, current = (
            current,
            tuple(p - quotient * c for p, c in zip(previous, current, strict=True)),
        )
    assert (current[0] * first + current[1] * second) % 2**63 == 0
    return current


# CUDA first guesses that the cells fit a square of this side, whose rows then wrap around.
WRAPPING_CELLS = math.isqrt(31 * 2**57), -1


# With no extra step the corners' keys collide; with two, only a neighbour's does.
@pytest.mark.parametrize("extra_steps", [0, 2])
@pytest.mark.parametrize("cells", [colliding_cells(), WRAPPING_CELLS], ids=["hashed", "guessed"])
def test_vertices_whose_keys_collide_stay_apart(device, cells, extra_steps):
    u_0, u_1 = cells
    u_0 += extra_steps
    # Inverts u_0 = c_0 + 3 c_1, u_1 = 3 c_1 - c_0.
    shift = [(u_0 - u_1) / 2 * 3**0.5, (u_0 + u_1) / 6 * 3]
    pos = torch.tensor([[0.0, 0.0], shift], dtype=torch.float64, device=device).T[None]
    data = torch.eye(2, dtype=torch.float64, device=device)[None]
    output = torchops.permutohedral_filter(data, pos)
    assert output[0, 0, 1] == 0
    assert output[0, 1, 0] == 0
    assert_close(output, plain_filter(data, pos), rtol=1e-4, atol=0)


def test_map_coordinates_are_as_accurate_as_those_near_zero(device):
    pos = torch.rand(1, 2, 3000, dtype=torch.float64, device=device) * 20
    data = torch.sin(pos / 3).float()
    expected = gaussian_filter(data, pos, True)
    near, far = (
        relative_error(torchops.permutohedral_filter(data, pos + shift, True), expected)
        for shift in (0, 5e6)
    )
    assert far < 1.2 * near < 0.01


def test_a_huge_sigma_gives_the_mean(device):
    image = torch.rand(1, 3, 100, 100, device=device)
    output = torchops.bilateral_filter(image, sigma_spatial=1e6, sigma_color=1e6)
    assert_close(output, image.mean((2, 3), keepdim=True).expand_as(image), rtol=1e-4, atol=0)


@pytest.mark.parametrize("dims", [1, 5, 32])
@pytest.mark.parametrize("points", [1, 700])
def test_equal_points_give_their_mean(device, dims, points):
    data = torch.rand(2, 3, points, device=device)
    pos = torch.randn(2, dims, 1, device=device).expand(-1, -1, points)
    output = torchops.permutohedral_filter(data, pos, True)
    assert_close(output, data.mean(2, keepdim=True).expand_as(data))


@pytest.mark.sanitize
@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize(
    ("batch", "items", "channels", "points", "queries"),
    [
        (2, 2, 3, 0, None),
        (0, 0, 3, 5, None),
        (0, 1, 3, 5, None),
        (2, 2, 0, 5, None),
        (2, 2, 3, 0, 4),
        (2, 2, 3, 5, 0),
    ],
    ids=["points", "batch", "shared-batch", "channels", "points-with-queries", "queries"],
)
def test_nothing_to_filter(device, normalize, batch, items, channels, points, queries):
    shapes = [(batch, channels, points), (items, 2, points), (items, 2, queries)]
    inputs = [torch.randn(s, device=device, requires_grad=True) for s in shapes if None not in s]
    query = None if queries is None else inputs[2]
    output = torchops.permutohedral_filter(*inputs[:2], normalize, query=query)
    assert output.shape == (batch, channels, points if queries is None else queries)
    assert not output.any()
    for create_graph in (True, False):
        gradients = torch.autograd.grad(output.sum(), inputs, create_graph=create_graph)
        assert_close(gradients, tuple(torch.zeros_like(tensor) for tensor in inputs))


@pytest.mark.parametrize("pos_grad", ["exact", "smooth"])
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("normalize", [False, True])
def test_masked_points_may_hold_anything(device, pos_grad, create_graph, normalize):
    mask = torch.rand(2, 90, device=device) > 0.3
    mask[1] = False
    clean = [torch.randn(2, 3, 90, device=device) for _ in range(4)]

    def run(data, pos, query, cotangent):
        inputs = [tensor.requires_grad_() for tensor in (data, pos, query)]
        output = torchops.permutohedral_filter(
            data, pos, normalize, mask=mask, query=query, query_mask=mask, pos_grad=pos_grad
        )
        return output, *torch.autograd.grad(output, inputs, cotangent, create_graph=create_graph)

    results = run(*(tensor.masked_fill(~mask[:, None], math.nan) for tensor in clean))
    assert_close(results, run(*clean), rtol=0, atol=0)
    for result in results:
        assert result.any()
        assert not result.masked_select(~mask[:, None]).any()


@pytest.mark.parametrize("pos_grad", ["exact", "smooth"])
def test_a_query_out_of_reach_reads_zero(device, pos_grad):
    data, pos = (torch.randn(1, 2, 30, device=device, requires_grad=True) for _ in range(2))
    query = torch.full((1, 2, 1), 50.0, device=device, requires_grad=True)
    output = torchops.permutohedral_filter(data, pos, True, query=query, pos_grad=pos_grad)
    assert not output.any()
    assert not any(g.any() for g in torch.autograd.grad(output.sum(), (data, pos, query)))


def test_a_query_at_the_fringe_is_still_normalised(device):
    pos = torch.zeros(1, 32, 1, device=device)
    query = torch.linspace(0, 1.5, 60, device=device).expand(1, 32, 60)
    data = torch.full((1, 1, 1), 7.0, device=device)
    reached = torchops.permutohedral_filter(data, pos, query=query) > 0
    assert reached.any()
    assert not reached.all()
    assert_close(torchops.permutohedral_filter(data, pos, True, query=query), 7.0 * reached)


def test_nan_data_stays_local(device):
    pos = pixel_grid(100).float().to(device)
    data = torch.ones_like(pos)
    data[..., 10] = math.nan
    output = torchops.permutohedral_filter(data, pos, True)
    assert output[..., 10].isnan()
    assert_close(output[..., 20:], data[..., 20:])


def test_more_points_than_the_index_type_holds(device):
    huge = torch.zeros(1, 1, 1, 1, device=device).expand(1, 5, 2**15, 2**15)
    with pytest.raises(ValueError, match=r"pos has too many points.*2\^31"):
        torchops.permutohedral_filter(huge, huge)
    with pytest.raises(ValueError, match=r"input has too many points.*2\^31"):
        torchops.bilateral_filter(huge, sigma_spatial=1, sigma_color=1)


@pytest.mark.slow
def test_two_ct_sized_volumes(device):
    depth = torch.arange(96, device=device).view(1, 1, 96, 1, 1)
    levels = (depth // 24 * 500 + torch.tensor([0, 7], device=device).view(2, 1, 1, 1, 1)).short()
    volumes = levels.expand(2, 1, 96, 512, 512)
    output = torchops.bilateral_filter(volumes, sigma_spatial=4, sigma_color=20)
    assert_close(output, volumes.float(), rtol=1e-4, atol=0)


def memory_in_use(device):
    gc.collect()
    if device == "cuda":
        return torch.cuda.memory_allocated()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.unemulated
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_stays_flat(device):
    image = torch.rand(1, 3, 256, 256, device=device, requires_grad=True)

    def call_repeatedly(count):
        for _ in range(count):
            torchops.bilateral_filter(image, sigma_spatial=8, sigma_color=0.2).sum().backward()
        return memory_in_use(device)

    settled = call_repeatedly(20)
    # The weights alone, if leaked, would come to 150 MB.
    assert call_repeatedly(100) - settled < 50e6


def test_a_mask_whose_true_bytes_are_not_one(device):
    # Pillow's 1-bit pictures give such masks.
    data, pos = torch.randn(2, 1, 2, 100, device=device)
    mask = torch.rand(1, 100, device=device) > 0.3
    odd = (mask.byte() * torch.randint(2, 256, (100,), device=device).byte()).view(torch.bool)
    actual = torchops.permutohedral_filter(data, pos, mask=odd, query=pos, query_mask=odd)
    assert_close(actual, plain_filter(data, pos, mask=mask).float())


@pytest.mark.parametrize("create_graph", [False, True])
def test_an_infinite_cotangent_out_of_reach(device, create_graph):
    data, pos = (torch.rand(1, 1, 9, device=device, requires_grad=True) for _ in range(2))
    query = torch.tensor([[[0.0, 100.0]]], device=device, requires_grad=True)
    loss = torchops.permutohedral_filter(data, pos, True, query=query).sqrt().sum()
    gradients = torch.autograd.grad(loss, (data, pos, query), create_graph=create_graph)
    assert all(gradient.isfinite().all() for gradient in gradients)
    assert gradients[2][0, 0, 1] == 0
