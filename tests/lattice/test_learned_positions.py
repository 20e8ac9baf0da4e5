"""A `Lattice` gives its positions the right gradient, or raises."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torchops
from tests.lattice.oracles import plain_filter

ROUTES = {
    "itself": lambda parameter: parameter,
    "a view": lambda parameter: parameter.mT.mT,
    "a sum": lambda parameter: parameter + 1,
    "a part": lambda parameter: torch.cat([torch.ones_like(parameter), parameter], dim=1),
}
STEPS = {
    "SGD": lambda parameter: torch.optim.SGD([parameter], lr=0.1).step(),
    # Autograd counts none of these as a change.
    "fused": lambda parameter: torch.optim.Adam([parameter], lr=0.1, fused=True).step(),
    "in data": lambda parameter: parameter.data.sub_(parameter.grad),
    "new data": lambda parameter: setattr(parameter, "data", parameter.data - parameter.grad),
}
COPIES = {"deep": copy.deepcopy, "pickled": lambda lattice: pickle.loads(pickle.dumps(lattice))}


@pytest.fixture
def data(device):
    return torch.randn(1, 2, 30, dtype=torch.float64, device=device)


@pytest.fixture
def parameter(data):
    return nn.Parameter(torch.randn_like(data))


def plain_gradient(data, pos, of):
    return torch.autograd.grad(plain_filter(data, pos).sum(), of)[0]


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
def test_a_step_makes_the_lattice_stale(data, parameter, route, step):
    lattice = torchops.Lattice(route(parameter))
    expected = plain_gradient(data, route(parameter), parameter)
    for _ in range(2):
        lattice.filter(data).sum().backward()
    assert_close(parameter.grad, 2 * expected)
    step(parameter)
    before = parameter.grad.clone()
    with pytest.raises(RuntimeError, match=r"pos, or a tensor.*changed in place.*build the"):
        lattice.filter(data).sum().backward()
    assert torch.equal(parameter.grad, before)


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_a_step_before_the_first_backward(data, parameter, step):
    lattice = torchops.Lattice(parameter * 2)
    parameter.grad = torch.ones_like(parameter)
    step(parameter)
    with pytest.raises(RuntimeError, match="changed in place"):
        lattice.filter(data).sum().backward()


@pytest.mark.parametrize("freed_first", [False, True])
def test_a_parameter_whose_memory_is_freed_as_by_fsdp(data, parameter, freed_first):
    pos = parameter + 1
    expected = plain_gradient(data, pos, pos)
    if freed_first:
        parameter.untyped_storage().resize_(0)
    lattice = torchops.Lattice(pos)
    parameter.untyped_storage().resize_(0)
    assert_close(torch.autograd.grad(lattice.filter(data).sum(), pos)[0], expected)


@pytest.mark.parametrize("pos_grad", ["exact", "smooth"])
def test_queries_that_changed_before_the_first_backward(data, parameter, pos_grad):
    lattice = torchops.Lattice(data, query=parameter, pos_grad=pos_grad)
    with torch.no_grad():
        parameter += 1
    with pytest.raises(RuntimeError, match="query, or a tensor"):
        lattice.filter(data, True).sum().backward()


def test_a_stale_lattice_still_serves_values_and_the_gradient_of_data(data, parameter):
    lattice, old = torchops.Lattice(parameter), parameter.detach().clone()
    with torch.no_grad():
        parameter += 1
    output = lattice.filter(data.requires_grad_())
    assert_close(output, plain_filter(data, old))
    assert_close(torch.autograd.grad(output.sum(), data)[0], plain_gradient(data, old, data))


def test_a_write_that_changes_nothing_and_a_masked_nan(data, parameter):
    mask = torch.arange(30, device=data.device).view(1, 30) < 29
    with torch.no_grad():
        parameter[..., 29] = torch.nan
    lattice = torchops.Lattice(parameter, mask=mask)
    with torch.no_grad():
        parameter.clamp_(-100, 100)
    lattice.filter(data).sum().backward()
    assert_close(parameter.grad, plain_gradient(data[..., :29], parameter[..., :29], parameter))


def test_positions_from_a_parameter_too_large_to_copy(data):
    table = nn.Parameter(torch.randn(1, 2, 2**16).to(data))
    lattice = torchops.Lattice(table[..., :30])
    lattice.filter(data).sum().backward()
    STEPS["SGD"](table)
    with pytest.raises(RuntimeError, match="changed in place"):
        lattice.filter(data).sum().backward()


@pytest.mark.compiles
def test_compiled_code_meets_a_stale_lattice(data, parameter):
    lattice = torchops.Lattice(parameter)
    loss = torch.compile(lambda: lattice.filter(data).sum(), fullgraph=True, backend="aot_eager")
    loss().backward()
    assert_close(parameter.grad, plain_gradient(data, parameter, parameter))
    STEPS["SGD"](parameter)
    with pytest.raises(RuntimeError, match="changed in place"):
        loss().backward()


def test_a_shallow_copy_passes_gradients_on(data, parameter):
    copy.copy(torchops.Lattice(parameter)).filter(data).sum().backward()
    assert_close(parameter.grad, plain_gradient(data, parameter, parameter))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
@pytest.mark.parametrize("duplicate", COPIES.values(), ids=COPIES)
def test_another_copy_refuses_to_drop_a_gradient(data, parameter, duplicate, mode):
    lattices = {
        "pos": torchops.Lattice(parameter),
        "query": torchops.Lattice(data, query=parameter),
    }
    for name, lattice in lattices.items():
        with mode():
            twin = duplicate(duplicate(lattice))
        output = twin.filter(data)
        assert_close(output, lattice.filter(data))
        with pytest.raises(RuntimeError, match=f"copy, so no gradient can reach the {name}"):
            output.sum().backward()


@pytest.mark.parametrize("duplicate", COPIES.values(), ids=COPIES)
def test_copies_that_need_no_gradient_of_positions(data, parameter, duplicate):
    duplicate(torchops.Lattice(parameter.detach())).filter(data.requires_grad_()).sum().backward()
    assert_close(data.grad, plain_gradient(data, parameter, data))
    lattice = torchops.Lattice(parameter)
    with torch.inference_mode():
        assert_close(duplicate(lattice).filter(data), plain_filter(data, parameter))


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
@pytest.mark.parametrize("size", [1, 100_000])
def test_a_step_far_behind_the_positions(data, parameter, step, size):
    farthest = torch.nn.Parameter(parameter.new_ones(size))
    pos = parameter + farthest.mean()
    for _ in range(100):
        pos = pos + torch.nn.Parameter(parameter.new_zeros(()))
    torchops.Lattice(pos)  # The next build stops at what this one found.
    lattice = torchops.Lattice(pos + 1)
    lattice.filter(data).sum().backward(retain_graph=True)
    farthest.grad = torch.ones_like(farthest)
    step(farthest)
    with pytest.raises(RuntimeError, match="changed in place"):
        lattice.filter(data).sum().backward()
