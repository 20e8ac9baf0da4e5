"""`gauss_transform`, against a float64 sum over all pairs."""

import math

import pytest
import torch
from torch.testing import assert_close

import torchops
from tests.direct.oracles import true_transform, with_gradients
from tests.lattice.oracles import relative_error
from torchops.direct import _reference
from torchops.direct._cloud_kernels import Points, find_order

TOLERANCES = {torch.float32: 1e-5, torch.float64: 1e-11}


def both_ways(tensors, normalize, **masks):
    def call(function):
        def run(data, pos, query=None):
            return function(data, pos, normalize, query=query, **masks)

        return with_gradients(run, tensors)

    return zip(call(torchops.gauss_transform), call(true_transform), strict=True)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("normalize", [False, True])
# From a line on which most pairs are skipped, to more axes than the lattice takes.
@pytest.mark.parametrize(("dims", "spread"), [(1, 40), (3, 4), (8, 1), (19, 0.5), (70, 0.2)])
def test_values_and_gradients_in_any_dimension(device, dtype, normalize, dims, spread):
    tensors = [torch.randn(2, 3, 210), torch.randn(2, dims, 210) * spread]
    for actual, expected in both_ways([t.to(device, dtype) for t in tensors], normalize):
        assert relative_error(actual, expected) < TOLERANCES[dtype]


@pytest.mark.parametrize("normalize", [False, pytest.param(True, marks=pytest.mark.sanitize)])
@pytest.mark.parametrize("channels", [1, 7, 37])
def test_queries_and_masks_over_nan(device, normalize, channels):
    mask, query_mask = torch.rand(2, 9, 15) > 0.3, torch.rand(2, 41) > 0.3
    data, pos, query = (
        torch.where(present[:, None], torch.randn(2, count, *present.shape[1:]) * 3, math.nan).to(
            device
        )
        for count, present in ((channels, mask), (2, mask), (2, query_mask))
    )
    masks = {"mask": mask.to(device), "query_mask": query_mask.to(device)}
    for actual, expected in both_ways([data, pos, query], normalize, **masks):
        assert relative_error(actual, expected) < 1e-5


@pytest.mark.parametrize("batches", [(1, 1, 1), (1, 3, 1), (3, 1, 1), (1, 1, 3)], ids=str)
def test_the_batch_may_share_any_argument(device, batches):
    shapes = (3, 2, 20), (batches[0], 3, 20), (batches[1], 3, 9)
    tensors = [torch.randn(shape, dtype=torch.float64, device=device) for shape in shapes]
    mask = torch.rand(batches[2], 20, device=device) > 0.2
    for actual, expected in both_ways(tensors, True, mask=mask):
        assert_close(actual, expected)


def test_it_is_symmetric(device):
    pos = torch.randn(1, 4, 90, device=device) * 2
    matrix = torchops.gauss_transform(torch.eye(90, device=device)[None], pos)[0]
    assert torch.equal(matrix, matrix.T)
    assert torch.equal(matrix.diagonal(), torch.ones(90, device=device))


@pytest.mark.parametrize("normalize", [False, True])
def test_a_query_depends_on_no_other(device, normalize):
    data, pos = torch.randn(1, 2, 600, device=device), torch.randn(1, 2, 600, device=device) * 6
    query = torch.randn(1, 2, 70, device=device) * 25
    together = torchops.gauss_transform(data, pos, normalize, query=query)
    apart = [
        torchops.gauss_transform(data, pos, normalize, query=part) for part in query.split(9, 2)
    ]
    assert torch.equal(together, torch.cat(apart, dim=2))


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_data_that_is_not_finite_spoils_only_the_points_in_its_reach(device, value, plain):
    pos, data = (
        torch.arange(100.0, device=device).view(1, 1, -1),
        torch.ones(1, 2, 100, device=device),
    )
    expected = true_transform(data, pos).float()
    data[0, 0, 50], expected[0, 0, 43:58] = value, value
    points = Points(pos, torch.ones(1, 100, dtype=torch.bool, device=device))
    actual = (
        _reference.cloud_sum(data, points, points, 50, False)
        if plain
        else torchops.gauss_transform(data, pos)
    )
    assert_close(actual, expected, equal_nan=True)


@pytest.mark.parametrize("distance", [9, 30, 1e3, 1e5, 1e10])
def test_a_far_query_gets_the_weighted_mean(device, distance):
    pos = torch.tensor([[[0.0, 0.0, -5.0], [0.0, 1.0, 0.5]]], device=device)
    data = torch.tensor([[[1.0, 3.0, 100.0]]], device=device)
    query = torch.tensor([[[distance, 0.0], [0.25, 0.25]]], device=device)
    for actual, expected in both_ways([data, pos, query], True):
        assert actual.isfinite().all()
        assert distance > 1e5 or relative_error(actual, expected) < 1e-4
    assert 1 <= torchops.gauss_transform(data, pos, True, query=query)[0, 0, 0] <= 3


def test_a_density_keeps_its_digits_in_the_tails(device):
    pos, query = (
        torch.randn(1, 2, 100, device=device),
        torch.linspace(0, 10, 20, device=device).expand(1, 2, -1),
    )
    ones = torch.ones(1, 1, 100, device=device)
    actual = torchops.gauss_transform(ones, pos, query=query)
    assert_close(
        actual.log(), true_transform(ones, pos, query=query).log().float(), rtol=0, atol=1e-4
    )


def test_map_coordinates_lose_nothing(device):
    data, pos = torch.randn(1, 1, 50, device=device), torch.randn(1, 2, 50, device=device).double()
    assert_close(torchops.gauss_transform(data, pos + 5e6), true_transform(data, pos).float())
    whole = pos.float().round()
    assert_close(torchops.gauss_transform(data, whole + 5e6), true_transform(data, whole).float())


@pytest.mark.unemulated
def test_many_equal_points_add_up(device):
    data, pos = (
        torch.full((1, 1, 10**6), 0.1, device=device),
        torch.zeros(1, 2, 10**6, device=device),
    )
    total = torchops.gauss_transform(data, pos, query=torch.ones(1, 2, 1, device=device))
    assert total.item() == pytest.approx(1e5 / math.e, rel=1e-4)


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("sizes", [(0, 2, 5, 3), (2, 0, 5, 3), (2, 2, 0, 3), (2, 2, 5, 0)], ids=str)
def test_empty_inputs(device, normalize, sizes):
    batch, channels, points, queries = sizes
    shapes = (batch, channels, points), (batch, 2, points), (batch, 2, queries)
    tensors = [torch.ones(shape, device=device) for shape in shapes]
    output, *gradients = with_gradients(
        lambda data, pos, query: torchops.gauss_transform(data, pos, normalize, query=query),
        tensors,
    )
    assert_close(output, torch.zeros(batch, channels, queries, device=device))
    assert_close(gradients, [torch.zeros_like(tensor) for tensor in tensors])


def test_an_item_without_points_gives_zeros(device):
    data, pos, query = torch.rand(3, 2, 2, 40, device=device)
    mask = torch.tensor([[False], [True]], device=device).expand(2, 40)
    output = torchops.gauss_transform(data, pos, True, mask=mask, query=query)
    assert_close(output, true_transform(data, pos, True, query=query).float() * mask[:, None])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_the_result_has_the_datas_dtype_and_layout(device, dtype):
    data = torch.randn(2, 5, 6, 3, device=device).to(dtype).movedim(3, 1)
    pos = torch.randn(2, 5, 12, 2, device=device)[:, :, ::2].movedim(3, 1)
    for query in (None, pos + 0.5):
        output = torchops.gauss_transform(data, pos, query=query)
        assert output.is_contiguous(memory_format=torch.channels_last)
        assert_close(output, true_transform(data, pos, query=query).to(dtype))


def test_sorting_keeps_near_points_together(device):
    """That is all that makes the time follow the number of neighbours."""
    pos = torch.rand(2, 2, 4500, device=device)
    pos[:, :, 0] = 1e10
    present = (torch.arange(4500, device=device) < 4096).expand(2, -1)
    order = find_order(pos, present).long()
    assert torch.equal(order.sort().values, torch.arange(4500, device=device).expand(2, -1))
    assert (order[:, :4096] < 4096).all()
    leaves = pos.gather(2, order[:, None, :4096].expand(-1, 2, -1)).unflatten(2, (256, 16))
    assert (leaves.amax(3) - leaves.amin(3)).amax(1).quantile(0.95) < 0.15  # 1/16 if perfect


@pytest.mark.parametrize("normalize", [False, True])
def test_the_plain_kernels(device, normalize):
    data, pos, query = torch.randn(3, 2, 2, 30, dtype=torch.float64, device=device) * 3
    mask, query_mask = torch.rand(2, 2, 30, device=device) > 0.3
    source, target = Points(pos, mask), Points(query, query_mask)
    if normalize:
        target = target._replace(shifts=_reference.nearest(source, target))
    expected = true_transform(data, pos, normalize, mask=mask, query=query, query_mask=query_mask)
    assert_close(_reference.cloud_sum(data, source, target, 90, normalize), expected)


MISTAKES = [
    {"data": torch.ones(2, 5)},
    {"data": torch.ones(2, 1, 5).long()},
    {"data": torch.ones(3, 1, 5)},
    {"pos": torch.ones(2, 3, 6)},
    {"pos": [1.0]},
    {"pos": torch.full((2, 3, 5), math.nan)},
    {"pos": torch.tensor([1, -math.inf, 1]).view(1, 3, 1).expand(2, 3, 5)},
    {"normalize": "yes"},
    {"mask": torch.ones(2, 5)},
    {"mask": torch.ones(3, 5).bool()},
    {"query": torch.ones(2, 2, 4)},
    {"query": torch.full((2, 3, 4), math.inf)},
    {"query_mask": torch.ones(2, 4).bool()},
]


@pytest.mark.parametrize("changes", MISTAKES)
def test_mistakes_get_the_lattices_errors(changes):
    arguments = {"data": torch.ones(2, 1, 5), "pos": torch.ones(2, 3, 5)} | changes
    with pytest.raises((TypeError, ValueError)) as expected:
        torchops.permutohedral_filter(**arguments)
    with pytest.raises(expected.type) as actual:
        torchops.gauss_transform(**arguments)
    assert str(actual.value) == str(expected.value)


def test_its_limits_are_named_at_once():
    one = torch.ones(1, 1, 1)
    with pytest.raises(ValueError, match=r"pos is too large: the limit is 1e11.*2e\+11"):
        torchops.gauss_transform(one, one * 2e11)
    with pytest.raises(ValueError, match="pos must have at least 1 channel"):
        torchops.gauss_transform(one, one[:, :0])
    with pytest.raises(ValueError, match=r"query has too many points.*2\^31"):
        torchops.gauss_transform(one, one, query=one.expand(1, 1, 2**31))
