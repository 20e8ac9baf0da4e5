"""Identities that hold for any lattice, on drawn shapes and spreads."""

from typing import NamedTuple

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import torchops
from tests.lattice.oracles import plain_filter


class Cloud(NamedTuple):
    data: torch.Tensor
    pos: torch.Tensor
    mask: torch.Tensor
    query: torch.Tensor | None

    def to(self, device):
        return Cloud(*(tensor if tensor is None else tensor.to(device) for tensor in self))

    def lattice(self):
        return torchops.Lattice(self.pos, mask=self.mask, query=self.query)


@st.composite
def clouds(draw):
    batch, channels = draw(st.integers(1, 3)), draw(st.integers(1, 20))
    dims = draw(st.sampled_from([1, 2, 3, 4, 5, 6, 9]))
    points = draw(st.one_of(st.integers(1, 70), st.integers(1000, 1100)))
    spread = draw(st.sampled_from([1e-6, 0.3, 2.0, 1e3]))
    queries = draw(st.one_of(st.none(), st.integers(1, 70)))
    masked_share = draw(st.sampled_from([0.0, 0.5]))
    torch.manual_seed(draw(st.integers(0, 2**31)))
    return Cloud(
        torch.randn(batch, channels, points, dtype=torch.float64),
        torch.randn(batch, dims, points, dtype=torch.float64) * spread,
        torch.rand(batch, points) >= masked_share,
        queries and torch.randn(batch, dims, queries, dtype=torch.float64) * spread,
    )


def for_any_cloud(test):
    return settings(max_examples=25)(given(cloud=clouds(), normalize=st.booleans())(test))


@for_any_cloud
def test_it_equals_the_plain_lattice(device, cloud, normalize):
    expected = plain_filter(cloud.data, cloud.pos, normalize, mask=cloud.mask, query=cloud.query)
    cloud = cloud.to(device)
    assert_close(cloud.lattice().filter(cloud.data, normalize).cpu(), expected)


@for_any_cloud
def test_linearity(device, cloud, normalize):
    cloud = cloud.to(device)
    lattice, other = cloud.lattice(), torch.randn_like(cloud.data)
    expected = 3 * lattice.filter(cloud.data, normalize) - lattice.filter(other, normalize)
    assert_close(lattice.filter(3 * cloud.data - other, normalize), expected)


@for_any_cloud
def test_transpose_is_the_adjoint(device, cloud, normalize):
    cloud = cloud.to(device)
    lattice = cloud.lattice()
    output = lattice.filter(cloud.data, normalize)
    other = torch.randn_like(output)
    pulled_back = lattice.filter(other, normalize, transpose=True)
    assert_close((pulled_back * cloud.data).sum(2), (other * output).sum(2))


@settings(max_examples=25)
@given(cloud=clouds())
def test_a_constant_stays_constant(device, cloud):
    data, pos, mask, _ = cloud.to(device)
    constant = data[..., :1].expand_as(data)
    output = torchops.permutohedral_filter(constant, pos, True, mask=mask)
    assert_close(output, constant * mask[:, None])


@for_any_cloud
def test_the_order_of_points_does_not_matter(device, cloud, normalize):
    cloud = cloud.to(device)
    order = torch.randperm(cloud.pos.shape[2])
    shuffled = Cloud(*(tensor[..., order] for tensor in cloud[:3]), cloud.query)
    expected = cloud.lattice().filter(cloud.data, normalize)
    expected = expected[..., order] if cloud.query is None else expected
    assert_close(shuffled.lattice().filter(shuffled.data, normalize), expected)


@for_any_cloud
def test_a_batch_equals_single_calls(device, cloud, normalize):
    cloud = cloud.to(device)
    items = [
        Cloud(*(tensor if tensor is None else tensor[index, None] for tensor in cloud))
        for index in range(len(cloud.pos))
    ]
    expected = torch.cat([item.lattice().filter(item.data, normalize) for item in items])
    assert_close(cloud.lattice().filter(cloud.data, normalize), expected)
    assert cloud.lattice().num_vertices == sum(item.lattice().num_vertices for item in items)


@for_any_cloud
def test_a_masked_point_is_absent(device, cloud, normalize):
    data, pos, mask, query = (t if t is None else t[:1] for t in cloud.to(device))
    kept = mask[0]
    expected = torchops.permutohedral_filter(
        data[..., kept], pos[..., kept], normalize, query=query
    )
    actual = torchops.permutohedral_filter(data, pos, normalize, mask=mask, query=query)
    assert_close(actual[..., kept] if query is None else actual, expected)


@pytest.mark.unemulated
def test_results_repeat_bit_for_bit_on_any_number_of_threads(device):
    data, cotangent = torch.randn(2, 1, 5, 50_000, device=device)
    inputs = data.requires_grad_(), (torch.randn(1, 3, 50_000, device=device) * 3).requires_grad_()
    results, threads = [], torch.get_num_threads()
    try:
        for count in (1, 2, 2, 7):
            torch.set_num_threads(count)
            output = torchops.permutohedral_filter(*inputs, True)
            results.append((output, *torch.autograd.grad(output, inputs, cotangent)))
    finally:
        torch.set_num_threads(threads)
    for result in results[1:]:
        assert_close(result, results[0], rtol=0, atol=0)
