"""The native kernels against the plain-torch lattice, at sizes that reach each of their paths."""

import pytest
import torch

import torchops
from tests.lattice.oracles import pixel_grid, plain_filter, plain_vertex_count, relative_error

TOLERANCES = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def check_against_plain(data, pos, normalize, query=None, cotangent=None, **masks):
    """Compares the value and every gradient."""
    inputs = [t.requires_grad_() for t in (data, pos, query) if t is not None]
    actual = torchops.permutohedral_filter(data, pos, normalize, query=query, **masks)
    assert actual.dtype == data.dtype
    cotangent = torch.randn_like(actual) if cotangent is None else cotangent
    gradients = torch.autograd.grad(actual, inputs, cotangent)
    expected = plain_filter(data, pos, normalize, query=query, **masks)
    expected_gradients = torch.autograd.grad(expected, inputs, cotangent.double())
    tolerance = max(TOLERANCES[tensor.dtype] for tensor in inputs)
    for one, other in zip((actual, *gradients), (expected, *expected_gradients), strict=True):
        assert relative_error(one, other) < tolerance
    return actual, gradients


@pytest.mark.parametrize("dims", [1, 2, 3, 4, 5, 6, 7, 12, 32])
def test_every_dimension(device, dims):
    pos = torch.randn(2, dims, 67, device=device) * 2 / dims
    check_against_plain(torch.randn(2, 3, 67, device=device), pos, normalize=dims % 2 == 0)
    assert torchops.Lattice(pos).num_vertices == plain_vertex_count(pos)


# Each row width, full and with the ones column spilling over; then several panels.
@pytest.mark.parametrize("channels", [1, 3, 4, 8, 15, 17, 24, 31, 32, 81, 171, 1000])
@pytest.mark.parametrize("normalize", [False, True])
def test_every_channel_count(device, channels, normalize):
    data = torch.randn(1, channels, 70, device=device)
    check_against_plain(data, torch.randn(1, 2, 70, device=device), normalize)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_dtypes_and_memory_formats(device, dtype, memory_format):
    data = torch.randn(2, 21, 9, 15, device=device).to(dtype, memory_format=memory_format)
    pos = torch.randn(2, 3, 9, 15, device=device, dtype=torch.float64)
    output, gradients = check_against_plain(data, pos.to(memory_format=memory_format), True)
    assert output.is_contiguous(memory_format=memory_format)
    assert gradients[0].is_contiguous(memory_format=memory_format)


@pytest.mark.parametrize("pos_dtype", TOLERANCES)
@pytest.mark.parametrize("data_dtype", [torch.float32, torch.float64])
def test_positions_of_another_dtype(device, pos_dtype, data_dtype):
    data = torch.randn(1, 2, 50, device=device, dtype=data_dtype)
    pos = torch.randn(1, 3, 50, device=device).to(pos_dtype)
    check_against_plain(data, pos, True, query=torch.randn(1, 3, 9, device=device))


STRIDES = {
    "every-other": lambda t: t.repeat_interleave(2, -1)[..., ::2],
    "cropped": lambda t: torch.nn.functional.pad(t, (1, 2, 1, 0, 1, 1))[:, 1:-1, 1:, 1:-2],
    "transposed": lambda t: t.mT.contiguous().mT,
    "batch-last": lambda t: t.movedim(0, -1).contiguous().movedim(-1, 0),
    "some-of-channels-last": lambda t: torch.cat([t, t], 1).contiguous(
        memory_format=torch.channels_last
    )[:, 1 : t.shape[1] + 1],
    "broadcast-channels": lambda t: t[:, :1].expand_as(t),
}


@pytest.mark.parametrize("restride", STRIDES.values(), ids=STRIDES)
def test_any_strides(device, restride):
    data, pos, cotangent = (restride(torch.randn(2, 5, 7, 11, device=device)) for _ in range(3))
    mask = restride(torch.rand(2, 1, 7, 11, device=device))[:, 0] > 0.2
    check_against_plain(data, pos, True, cotangent=cotangent, mask=mask.mT.contiguous().mT)


def test_broadcast_cotangent(device):
    data, pos = torch.randn(1, 6, 70, device=device), torch.randn(1, 2, 70, device=device)
    cotangent = torch.randn(1, 6, 1, device=device).expand(1, 6, 70)
    check_against_plain(data, pos, True, cotangent=cotangent)


# Several tiles and hash parts on the CPU; on CUDA, vertices whose points fill many segments
# (the narrow cloud), and vertices with one point each (the wide one).
# On CUDA, runs of corners that end inside a block of carries, at its end, and many blocks on.
@pytest.mark.sanitize
@pytest.mark.parametrize("counts", [(700, 32067, 1, 513), (32768, 32769), (300, 300_000, 40_000)])
def test_vertices_with_very_many_points(device, counts):
    cluster = torch.repeat_interleave(torch.tensor(counts)).to(device)
    data = torch.rand(2, 1, len(cluster), device=device, dtype=torch.float64)
    means = torch.stack([part.mean(2) for part in data.split(counts, 2)], 2)
    actual = torchops.permutohedral_filter(data, cluster.view(1, 1, -1) * 100.0, True)
    torch.testing.assert_close(actual, means[..., cluster], rtol=1e-11, atol=0)


@pytest.mark.sanitize
@pytest.mark.parametrize("spread", [0.01, 3.0, 60.0])
def test_many_points_with_masks_and_queries(device, spread):
    pos, query = (torch.randn(2, 3, count, device=device) * spread for count in (7001, 2500))
    query[..., :1000] = pos[..., :1000] + 0.3
    masks = {
        "mask": torch.rand(2, 7001, device=device) > 0.1,
        "query_mask": torch.rand(2, 2500, device=device) > 0.1,
    }
    masks["mask"][1, 1000:2100] = False
    data = torch.randn(2, 5, 7001, device=device, dtype=torch.float64)
    check_against_plain(data, pos.double(), True, query=query.double(), **masks)
    expected_count = plain_vertex_count(pos, query=query, **masks)
    assert torchops.Lattice(pos, query=query, **masks).num_vertices == expected_count


@pytest.mark.sanitize
@pytest.mark.parametrize("normalize", [False, True])
def test_a_shared_lattice(device, normalize):
    data, pos = torch.randn(3, 35, 1500, device=device), torch.randn(1, 2, 1500, device=device)
    check_against_plain(data, pos, normalize)


@pytest.mark.sanitize
@pytest.mark.parametrize(("dims", "gap"), [(2, 1e10), (5, 1e5), (16, 20.0)])
def test_a_box_too_large_for_unique_keys(device, dims, gap):
    pos = torch.randn(2, dims, 1200, device=device, dtype=torch.float64) / dims
    pos[..., ::3] += gap
    query = pos[..., :50] + 0.1
    mask = torch.rand(2, 1200, device=device) > 0.1
    data = torch.randn(2, 2, 1200, device=device, dtype=torch.float64)
    actual = torchops.permutohedral_filter(data, pos, query=query, mask=mask)
    assert relative_error(actual, plain_filter(data, pos, query=query, mask=mask)) < 1e-5


@pytest.mark.parametrize("has_query", [False, True])
def test_transpose(device, has_query):
    pos = torch.randn(2, 3, 1300, device=device)
    query = torch.randn(2, 3, 30, 40, device=device) if has_query else None
    data = torch.randn(2, 4, *(query if has_query else pos).shape[2:], device=device)
    actual = torchops.Lattice(pos, query=query).filter(data, transpose=True)
    assert relative_error(actual, plain_filter(data, pos, query=query, transpose=True)) < 2e-5


@pytest.mark.sanitize
def test_composed_gradients_equal_fused_ones(device):
    inputs = [torch.randn(shape, device=device) for shape in [(2, 40, 300), (1, 4, 300)]]
    output = torchops.permutohedral_filter(*(t.requires_grad_() for t in inputs), True)
    cotangent = torch.randn_like(output)
    composed = torch.autograd.grad(output, inputs, cotangent, create_graph=True)
    for one, other in zip(composed, torch.autograd.grad(output, inputs, cotangent), strict=True):
        assert relative_error(one, other) < 2e-5


# In any order, neighbours are far apart in the table.
@pytest.mark.unemulated
@pytest.mark.parametrize("shuffled", [False, True])
def test_a_table_too_large_for_the_cache(device, shuffled):
    pos = pixel_grid(300, 200).flatten(2).float().to(device) + torch.rand(2, 60000, device=device)
    pos = pos[..., torch.randperm(60000)] if shuffled else pos
    data = torch.randn(2, 31, 60000, device=device)
    actual = torchops.permutohedral_filter(data, pos, True)
    assert relative_error(actual[:, ::10], plain_filter(data[:, ::10], pos, True)) < 2e-5


# Threads share the chains of each axis, some of which are longer than a part of their list.
@pytest.mark.unemulated
@pytest.mark.parametrize("transpose", [False, True])
def test_a_large_table_on_any_number_of_threads(transpose):
    pos = torch.cat([pixel_grid(900, 50).float() / 1.5, torch.rand(1, 1, 900, 50) * 3], dim=1)
    data, probe = torch.randn(1, 32, 900, 50), torch.randn(1, 1, 900, 50, requires_grad=True)
    lattice = torchops.Lattice(pos)
    if transpose:
        (expected,) = torch.autograd.grad(plain_filter(probe, pos, False), probe, data[:, :1])
    else:
        expected = plain_filter(data[:, :1], pos, False)
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 2, 3, 7, 64):
            torch.set_num_threads(count)
            results.append(lattice.filter(data, transpose=transpose))
    finally:
        torch.set_num_threads(threads)
    assert relative_error(results[0][:, :1], expected) < 2e-5
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.unemulated
def test_one_long_chain_and_nan_in_another_item(device):
    pos = (torch.arange(30000.0, device=device) / 2).expand(2, 1, -1)
    data = torch.randn(2, 2, 30000, device=device)
    data[0] = torch.nan
    assert (
        relative_error(torchops.permutohedral_filter(data, pos)[1], plain_filter(data, pos)[1])
        < 2e-5
    )


@pytest.mark.sanitize
def test_a_shared_lattice_with_channels_last(device):
    data, pos = torch.randn(3, 300, 7, device=device).mT, torch.randn(1, 2, 300, device=device)
    check_against_plain(data, pos, True)
