"""The public filter, `Lattice` and their errors."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

import torchops
from tests.lattice.oracles import plain_filter
from tests.processes import run_python
from torchops.lattice import build_lattice, filter_on


@pytest.mark.parametrize("shape", [(24,), (4, 6), (2, 3, 4), (2, 1, 3, 4)])
def test_any_number_of_spatial_axes(device, shape):
    data, pos = torch.randn(2, 2, 3, 24, device=device)
    output = torchops.permutohedral_filter(data.unflatten(2, shape), pos.unflatten(2, shape))
    assert_close(output, plain_filter(data, pos).float().unflatten(2, shape))


def test_the_module_and_the_function_class_agree(device):
    data, pos, query = torch.randn(3, 2, 3, 40, device=device)
    masks = dict(
        zip(("mask", "query_mask"), torch.rand(2, 2, 40, device=device) > 0.3, strict=True)
    )
    module = pickle.loads(pickle.dumps(torchops.PermutohedralFilter(True)))
    expected = plain_filter(data, pos, True, query=query, **masks).float()
    assert_close(module(data, pos, query=query, **masks), expected)
    assert issubclass(torchops.PermutohedralFunction, torch.autograd.Function)
    output = torchops.PermutohedralFunction.apply(data, pos, False)[0]
    assert_close(output, plain_filter(data, pos).float())


@pytest.mark.parametrize("per_item", ["mask", "query", "query_mask"])
def test_a_shared_pos_with_something_per_item(device, per_item):
    def draw(batch):
        return {
            "mask": torch.rand(batch, 30, device=device) > 0.4,
            "query": torch.randn(batch, 2, 9, device=device).double(),
            "query_mask": torch.rand(batch, 9, device=device) > 0.4,
        }

    options = draw(1) | {per_item: draw(3)[per_item]}
    data = torch.randn(3, 2, 30, device=device).double()
    pos = torch.randn(1, 2, 30, device=device).double().requires_grad_()
    actual = torchops.permutohedral_filter(data, pos, True, **options)
    expanded = {name: value.expand(3, *value.shape[1:]) for name, value in options.items()}
    expected = plain_filter(data, pos.expand(3, -1, -1), True, **expanded)
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(output.sin().sum(), pos) for output in (actual, expected)))


@pytest.mark.parametrize("pos_grad", ["exact", "smooth"])
def test_a_lattice_keeps_its_positions(device, pos_grad):
    data, leaf = torch.randn(2, 1, 2, 30, device=device)
    pos = leaf.requires_grad_() * 1
    expected = torchops.permutohedral_filter(data, leaf, pos_grad=pos_grad)
    lattice = torchops.Lattice(pos, pos_grad=pos_grad)
    pos.mul_(5)
    actual = lattice.filter(data)
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(output.sum(), leaf) for output in (actual, expected)))


def test_gradients_add_up_over_uses_of_one_lattice(device):
    def twice(data, pos):
        lattice = torchops.Lattice(pos)
        return lattice.filter(lattice.filter(data, True), transpose=True)

    inputs = [torch.randn(1, 2, 8, device=device).double().requires_grad_() for _ in range(2)]
    assert torch.autograd.gradcheck(twice, inputs)


def test_inputs_are_unchanged_and_the_output_may_be_changed(device):
    inputs = [torch.randn(1, 2, 30, device=device, requires_grad=True) for _ in range(2)]
    copies = [tensor.detach().clone() for tensor in inputs]
    actual = torchops.permutohedral_filter(*inputs, True).mul_(2)
    expected = torch.autograd.grad(2 * plain_filter(*inputs, True).square().sum() * 2, inputs)
    assert_close(torch.autograd.grad(actual.square().sum(), inputs), expected, rtol=1e-4, atol=1e-5)
    assert_close(inputs, copies, rtol=0, atol=0)


def test_data_is_not_kept_unless_the_positions_need_it(device):
    leaf, pos = torch.randn(2, 1, 2, 30, device=device)
    data = leaf.requires_grad_() * 1
    output = torchops.permutohedral_filter(data, pos, True)
    data.zero_()
    expected = torch.autograd.grad(plain_filter(leaf, pos, True).sum(), leaf)
    assert_close(torch.autograd.grad(output.sum(), leaf), expected)


def test_threads_share_a_copy_of_a_lattice(device):
    pos, batches = torch.randn(1, 3, 3000, device=device), torch.randn(8, 1, 2, 3000, device=device)
    lattice = copy.deepcopy(torchops.Lattice(pos))
    with ThreadPoolExecutor(4) as pool:
        outputs = torch.cat(list(pool.map(lattice.filter, batches)))
    assert_close(outputs, plain_filter(batches[:, 0], pos).float(), rtol=1e-4, atol=1e-4)


def test_ties_step_along_the_lower_axis_first(device):
    pos = torch.randint(0, 3, (1, 4, 200), device=device) * torch.tensor([[0], [0], [1], [0.0]]).to(
        device
    )
    data = torch.randn(1, 2, 200, device=device)
    actual = filter_on(build_lattice(pos, offset=False), data, True)
    assert_close(actual, plain_filter(data, pos, True, offset=False).float())


def test_vmap_over_a_shared_lattice_and_its_mask(device):
    data = torch.randn(3, 2, 2, 20, device=device)
    pos, masks = torch.randn(3, 1, 2, 20, device=device), torch.rand(3, 1, 20, device=device) > 0.3

    def run(data, pos, mask):
        return torchops.permutohedral_filter(data, pos, True, mask=mask)

    expected = torch.stack([run(*item) for item in zip(data, pos, masks, strict=True)])
    assert_close(torch.func.vmap(run)(data, pos, masks), expected)
    expected = torch.stack([torch.stack([run(d, p, masks[0]) for d in data]) for p in pos])
    over_data = torch.func.vmap(run, in_dims=(0, None, None))
    assert_close(torch.func.vmap(over_data, in_dims=(None, 0, None))(data, pos, masks[0]), expected)


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype)


MISTAKES = [
    ({"data": [[1.0]]}, TypeError, "data must be a torch.Tensor, got list"),
    (
        {"data": ones(2, 3, 8, dtype=torch.int64)},
        TypeError,
        "data must have dtype.*got torch.int64",
    ),
    ({"data": ones(2, 3, 8).to_sparse()}, TypeError, "data must be a dense tensor"),
    ({"pos": ones(2, 2, 8, dtype=torch.uint8)}, TypeError, "pos must have dtype"),
    ({"data": ones(3, 8)}, ValueError, r"data must have shape \(B, C, \*S\).*got \(3, 8\)"),
    (
        {"data": ones(2, 3, 9)},
        ValueError,
        r"data must have pos's spatial shape, \(8,\), got \(9,\)",
    ),
    ({"data": ones(2, 3, 2, 4)}, ValueError, "spatial shape"),
    ({"data": ones(3, 3, 8)}, ValueError, "data must have pos's batch size, 2, got 3"),
    ({"data": ones(2, 3, 8).to("meta")}, ValueError, "data must be on pos's device"),
    ({"pos": ones(2, 0, 8)}, ValueError, "pos must have 1 to 32 channels"),
    ({"pos": ones(2, 33, 8)}, ValueError, "pos must have 1 to 32 channels.*got 33"),
    ({"mask": ones(2, 8)}, TypeError, "mask must have dtype bool"),
    ({"mask": ones(2, 1, 8, dtype=torch.bool)}, ValueError, r"mask must have shape \(B, \*S\)"),
    ({"mask": ones(3, 8, dtype=torch.bool)}, ValueError, "mask must have batch size 2 or 1"),
    ({"mask": ones(2, 8, dtype=torch.bool).to("meta")}, ValueError, "mask must be on pos's device"),
    ({"query": ones(2, 3, 5)}, ValueError, "query must have pos's 2 channels"),
    ({"query": ones(3, 2, 5)}, ValueError, "query must have batch size 2 or 1"),
    ({"query_mask": ones(2, 8, dtype=torch.bool)}, ValueError, "query_mask needs a query"),
    ({"pos_grad": "fast"}, ValueError, "pos_grad must be 'exact' or 'smooth', got 'fast'"),
    ({"normalize": ones(2, 8)}, TypeError, "normalize must be True or False"),
]


@pytest.mark.parametrize(("changes", "error", "message"), MISTAKES)
def test_mistakes_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        torchops.permutohedral_filter(**{"data": ones(2, 3, 8), "pos": ones(2, 2, 8)} | changes)


def test_transposed_data_must_lie_on_the_queries():
    lattice = torchops.Lattice(ones(1, 2, 8), query=ones(1, 2, 5))
    with pytest.raises(ValueError, match=r"data must have query's spatial shape, \(5,\)"):
        lattice.filter(ones(1, 1, 8), transpose=True)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_built_lattice_is_captured_in_a_cuda_graph(device):
    if device != "cuda":
        pytest.skip("CUDA graphs")
    data, pos = torch.randn(2, 1, 3, 5000, device=device)
    lattice = torchops.Lattice(pos)
    lattice.filter(data, True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = lattice.filter(data, True)
    data.normal_()
    graph.replay()
    assert_close(output, plain_filter(data, pos, True).float())
    with pytest.raises(ValueError, match="data must be on pos's device"):
        lattice.filter(data.cpu())


def test_a_stored_lattice_opens_under_other_kernels(tmp_path):
    data, pos, query = torch.randn(3, 2, 2, 50)
    options = {
        "query": query,
        "mask": torch.rand(2, 50) > 0.2,
        "query_mask": torch.rand(2, 50) > 0.2,
    }
    expected = plain_filter(data, pos, **options).float()
    torch.save((torchops.Lattice(pos, **options), data, expected), tmp_path / "stored.pt")
    script = (
        "import sys, torch; lattice, data, expected = torch.load(sys.argv[1], weights_only=False); "
        "torch.testing.assert_close(lattice.filter(data), expected)"
    )
    run_python("-c", script, tmp_path / "stored.pt", _TORCHOPS_CPU_LIBRARY="missing.so")
