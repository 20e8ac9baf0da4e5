"""A Module's parameters are scaled however it reads them. The oracle is the bare Module."""

import copy
import gc
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.func import functional_call
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchops
from torchops import ScaledCriterion
from torchops._harness import modes

pytestmark = [
    pytest.mark.unemulated,
    pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad"),
]
reentrant = partial(checkpoint, use_reentrant=True)
non_reentrant = partial(checkpoint, use_reentrant=False)


class Criterion(nn.Module):
    """`route(self, x)` is its loss."""

    def __init__(self, route):
        super().__init__()
        self.layer, self.route = nn.Linear(3, 3), route
        self.listed = [self.layer.weight, self.layer.bias]

    def forward(self, x):
        return self.route(self, x)

    def compute_loss(self, x):
        return self.route(self, x)

    def by_attribute(self, x):
        return self.layer(x).tanh()

    def by_list(self, x):
        return (x @ self.listed[0].T + self.listed[1]).tanh()


class Recomputing(torch.autograd.Function):
    """Runs a function again in backward, as reversible layers do."""

    @staticmethod
    def forward(ctx, function, x):
        ctx.function, ctx.x = function, x.detach().requires_grad_()
        return function(x)

    @staticmethod
    def backward(ctx, upstream):
        with torch.enable_grad():
            ctx.function(ctx.x).backward(upstream)
        return None, ctx.x.grad


class Adjoint(torch.autograd.Function):
    """Is handed the parameters, and returns their gradients, as ODE solvers do."""

    @staticmethod
    def forward(ctx, function, *tensors):
        ctx.function, ctx.x, ctx.parameters = function, tensors[0].detach(), tensors[1:]
        return function(ctx.x)

    @staticmethod
    def backward(ctx, upstream):
        with torch.enable_grad():
            result = ctx.function(ctx.x.requires_grad_())
        return None, *torch.autograd.grad(result, (ctx.x, *ctx.parameters), upstream)


def on_a_worker(function, x):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, x).result()


def new_leaf(x):
    return x.detach().requires_grad_()


def slope(result, x):
    return torch.autograd.grad(result.sum(), x, create_graph=True)[0]


def fused_loss(x, weight, bias):
    labels = torch.arange(4, device=x.device) % 3
    return torchops.linear_cross_entropy(x, weight, labels, linear_bias=bias)


TRACEABLE = {
    "attribute": Criterion.by_attribute,
    "list": Criterion.by_list,
    "both": lambda m, x: m.by_list(m.by_attribute(x)),
    "parameters()": lambda m, x: x.sum() * sum(p.square().sum() for p in m.parameters()),
    "list into a Function": lambda m, x: fused_loss(x, *m.listed),
    "view as the result": lambda m, x: (x.sin(), m.layer.weight.T, m.layer.bias[1:]),
    "checkpoint": lambda m, x: non_reentrant(m.by_attribute, x),
    "checkpoint, list": lambda m, x: non_reentrant(m.by_list, x),
    "reentrant": lambda m, x: reentrant(m.by_attribute, x),
    "reentrant, list": lambda m, x: reentrant(m.by_list, x),
}
ROUTES = TRACEABLE | {
    "list, apart from the input": lambda m, x: (x.sin(), m.listed[0].exp(), m.listed[1]),
    "reentrant, nested": lambda m, x: reentrant(lambda y: reentrant(m.by_list, m.layer(y)), x),
    "reentrant, as arguments": lambda m, x: reentrant(F.linear, x, m.listed[0], m.layer.bias),
    "reentrant, captured": lambda m, x: reentrant(
        partial(F.linear, weight=m.layer.weight, bias=m.listed[1]), x
    ),
    "recomputing": lambda m, x: Recomputing.apply(m.by_attribute, x),
    "recomputing, list": lambda m, x: Recomputing.apply(m.by_list, x),
    "recomputing a Function": lambda m, x: Recomputing.apply(
        lambda y: fused_loss(y, m.layer.weight, m.layer.bias), x
    ),
    "recomputing a Function, list": lambda m, x: Recomputing.apply(
        lambda y: fused_loss(y, *m.listed), x
    ),
    "recomputing, given a parameter": lambda m, x: x * Recomputing.apply(m.layer, m.listed[1]),
    "recomputing, detached": lambda m, x: x * Recomputing.apply(m.layer, new_leaf(x)),
    "reentrant, detached": lambda m, x: x * reentrant(m.by_attribute, new_leaf(x)),
    "reentrant, dummy": lambda m, x: x * reentrant(lambda _: m.layer(x.detach()), new_leaf(x)),
    "reentrant, detached, twice": lambda m, x: (
        x * reentrant(m.layer, reentrant(m.by_list, new_leaf(x)))
    ),
    "with another leaf": lambda m, x: x * fused_loss(new_leaf(x), *m.listed) * m.layer(new_leaf(x)),
    "vmap": lambda m, x: torch.vmap(m.by_attribute)(x) * torch.vmap(torch.sin)(m.layer.bias),
    "func.grad": lambda m, x: torch.func.grad(lambda y: m.by_attribute(y).sum())(x),
    "func.grad of a parameter": lambda m, x: torch.func.grad(
        lambda b: (m.layer(x) * b).sin().sum()
    )(m.layer.bias),
    "jacrev, list": lambda m, x: torch.func.jacrev(m.by_list)(x),
    "penalty": lambda m, x: slope(m.by_list(x), x),
    "inner step": lambda m, x: m.layer(x) * slope(m.by_attribute(x), m.layer.bias),
    "functional_call": lambda m, x: (
        m.layer(x)
        * functional_call(m.layer, {name: 2 * p for name, p in m.layer.named_parameters()}, x)
    ),
    "functional_call, input": lambda m, x: m.layer(functional_call(m.layer, {"bias": x[0]}, x)),
    "adjoint": lambda m, x: Adjoint.apply(m.by_attribute, x, *m.parameters()),
    "adjoint, list": lambda m, x: Adjoint.apply(m.by_attribute, x, *m.listed),
    "another thread": lambda m, x: on_a_worker(m.by_attribute, x),
    "inside an object": lambda m, x: torch.distributions.Normal(m.by_list(x), m.listed[1].exp()),
}
DOUBLE_BACKWARD = {"penalty", "inner step"}  # which torch does not compile


def total(result):
    if isinstance(result, torch.distributions.Normal):
        result = result.loc, result.scale
    return sum(part.sin().sum() for part in (result if isinstance(result, tuple) else [result]))


def value_and_gradients(run, module, x):
    x = x.detach().requires_grad_()
    module.zero_grad()
    loss = total(run(x))
    loss.backward()
    return loss.detach(), x.grad, [parameter.grad for parameter in module.parameters()]


def assert_scaled(run, module, x, input_scale=0.5, parameter_scale=-3):
    actual = value_and_gradients(run, module, x)
    loss, of_input, of_parameters = value_and_gradients(module, module, x)
    expected = loss, input_scale * of_input, [parameter_scale * g for g in of_parameters]
    assert_close(actual, expected)


def wrapped(criterion, device="cpu"):
    return ScaledCriterion(criterion, 0.5, param_grad_scale=-3).to(device)


@pytest.fixture
def x(device):
    return torch.randn(4, 3, device=device)


@pytest.mark.parametrize("scale", [0, -3])
@pytest.mark.parametrize("method", [False, True])
@pytest.mark.parametrize("route", ROUTES)
def test_every_route(device, x, route, method, scale):
    module = Criterion(ROUTES[route]).to(device)
    criterion = wrapped(module.compute_loss if method else module, device)
    criterion.param_grad_scale = scale
    for _ in range(2):
        assert_scaled(criterion, module, x, parameter_scale=scale)
    assert module.layer.weight is module.listed[0]
    assert module.layer.bias is module.listed[1]


@pytest.mark.parametrize("route", ROUTES)
def test_a_scale_that_stays_a_tensor_as_on_a_gpu(monkeypatch, route):
    monkeypatch.setattr(modes, "is_concrete", lambda tensor: False)
    module = Criterion(ROUTES[route])
    criterion = wrapped(module)

    def run(x):
        result = criterion(x)
        criterion.grad_scale = criterion.param_grad_scale = 100
        return result

    assert_scaled(run, module, torch.randn(4, 3))


@pytest.mark.parametrize("route", ROUTES)
def test_wrappers_within_wrappers_multiply(device, x, route):
    module = Criterion(ROUTES[route]).to(device)
    assert_scaled(wrapped(wrapped(module), device), module, x, 0.25, 9)


@pytest.mark.parametrize("route", ["attribute", "list", "reentrant", "recomputing"])
def test_nothing_waits_for_the_cycle_collector(route):
    criterion, x = wrapped(Criterion(ROUTES[route])), torch.ones(4, 3, requires_grad=True)
    criterion(x).sum().backward()  # torch's first checkpoint leaves cycles of its own
    x = torch.ones(4, 3, requires_grad=True)
    gc.disable()
    try:
        criterion(x).sum().backward()
        reference = weakref.ref(x)
        del x
        assert reference() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("route", ["attribute", "list"])
def test_other_losses_stay_unscaled_although_autocast_shares_casts(device, x, route):
    module = Criterion(lambda m, x: F.linear(x, m.listed[0]) if route == "list" else m.layer(x))
    criterion = ScaledCriterion(module, 0).to(device)
    gradients = []
    for run in (criterion, lambda x: torch.zeros_like(x)):
        with torch.autocast(device, dtype=torch.bfloat16):
            loss = module(x).sum() + run(x.clone().requires_grad_()).sum() + module(x).sum()
        gradients.append(torch.autograd.grad(loss, module.layer.weight))
    assert_close(*gradients)


def test_a_weight_that_was_cached_before_the_call(device, x):
    module = Criterion(Criterion.by_attribute).to(device)
    nn.utils.parametrizations.weight_norm(module.layer)

    def run(x):
        with nn.utils.parametrize.cached():
            assert module.layer.weight.requires_grad
            return wrapped(module, device)(x)

    assert_scaled(run, module, x)


def test_a_closures_tensor_is_not_scaled(device, x):
    outside = torch.ones(3, device=device, requires_grad=True)
    module = Criterion(lambda m, x: m.by_list(x) + outside).to(device)
    wrapped(module, device)(x.requires_grad_()).sum().backward()
    assert outside.grad.tolist() == [4, 4, 4]


@pytest.mark.parametrize("how", ["result", "kept", "vmap", "recomputed"])
def test_a_share_that_cannot_be_told_apart_is_refused(how):
    def route(m, x):
        m.kept = reentrant(mixed.add, x) if how == "recomputed" else x + mixed
        return x.sin() if how == "kept" else m.kept

    module = Criterion(route)
    mixed = module.layer.bias * torch.ones(3, requires_grad=True)
    criterion = torch.vmap(wrapped(module)) if how == "vmap" else wrapped(module)
    with pytest.raises(ValueError, match="pass that tensor as an argument"):
        criterion(torch.ones(2, 3, requires_grad=True)).sum().backward()


def test_such_a_tensor_may_be_read_without_its_gradient(x):
    module = Criterion(lambda m, x: m.layer(x) * mixed.detach() * (2 * mixed).sum().item())
    mixed = module.to(x.device).layer.bias * new_leaf(x)
    assert_scaled(wrapped(module, x.device), module, x)


@pytest.mark.parametrize(
    "route",
    ["attribute", "list", "both", "list into a Function", "checkpoint, list", "another thread"],
)
def test_a_second_derivative(device, x, route):
    def penalty_gradient(run):
        of_input = slope(run(x.requires_grad_()).sin(), x)
        return of_input, torch.autograd.grad(of_input.square().sum(), module.listed)

    module = Criterion(ROUTES[route]).to(device)
    of_input, of_parameters = penalty_gradient(module)
    expected = of_input, [-3 * gradient for gradient in of_parameters]
    assert_close(penalty_gradient(ScaledCriterion(module, param_grad_scale=-3)), expected)


def test_a_parameters_tangent(device, x):
    def tangent(run, name):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(module.layer.bias.detach(), x[0])
            return forward_ad.unpack_dual(functional_call(run, {name: dual}, x)).tangent

    module = Criterion(lambda m, x: torchops.softmax(m.layer.bias, 0) * m.layer(x)).to(device)
    actual = tangent(wrapped(module, device), "criterion.layer.bias")
    assert_close(actual, -3 * tangent(module, "layer.bias"))


@pytest.mark.parametrize("route", ["attribute", "func.grad", "inner step"])
def test_func_grad_of_the_parameters(device, x, route):
    def gradients(run):
        loss = torch.func.grad(lambda given: total(functional_call(run, given, x)))
        return list(loss(dict(run.named_parameters())).values())

    module = Criterion(ROUTES[route]).to(device)
    assert_close(gradients(wrapped(module, device)), [-3 * g for g in gradients(module)])


@pytest.mark.parametrize("route", ["attribute", "list"])
def test_under_vmap(device, x, route):
    module = Criterion(ROUTES[route]).to(device)
    assert_scaled(torch.func.vmap(wrapped(module, device)), module, x)
    assert_scaled(torch.func.vmap(wrapped(wrapped(module), device)), module, x, 0.25, 9)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LazyLinear(2),
        lambda: torch.jit.trace(nn.Linear(3, 2), torch.ones(3)),
        lambda: nn.utils.spectral_norm(nn.Linear(3, 2), n_power_iterations=200),
    ],
    ids=["lazy", "torchscript", "hooked"],
)
def test_other_kinds_of_module(device, x, make):
    module = make().to(device)
    assert_scaled(wrapped(module, device), module, x)


def test_a_recurrent_layer_which_lists_its_weights(device, x):
    layer = nn.GRU(3, 2).to(device, torch.float64)
    for _ in range(2):
        assert_scaled(wrapped(layer, device), layer, x.double())


@pytest.mark.parametrize("as_number", [False, True])
def test_a_sparse_gradient(monkeypatch, device, as_number):
    monkeypatch.setattr(modes, "is_concrete", lambda tensor: as_number)
    embedding = nn.Embedding(3, 1, sparse=True, device=device)
    wrapped(embedding, device)(torch.tensor([2, 2, 0], device=device)).sum().backward()
    assert embedding.weight.grad.to_dense().flatten().tolist() == [-3, 0, -6]


def test_a_method_of_the_wrappers_own_parent(x):
    model = Criterion(Criterion.by_attribute)
    model.scaled = wrapped(model.compute_loss)
    model = copy.deepcopy(model).to(x.device)
    assert len(model.state_dict()) == 4
    assert_scaled(model.scaled, model, x)


def clamp_data(m, x):
    m.layer.bias.data.clamp_(min=2)
    return m.layer(x)


def assign_data(m, x):
    m.layer.bias.data = m.layer.bias.data.clamp(min=2)
    return m.layer(x)


def clamp_afterwards(m, x):
    result = m.layer(x)
    with torch.no_grad():
        m.layer.bias.clamp_(min=2)
    return result


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.compiles)])
@pytest.mark.parametrize("route", [clamp_data, assign_data, clamp_afterwards])
def test_a_criterions_update_of_its_parameter_is_kept(device, x, route, compiled):
    torch.compiler.reset()
    module = Criterion(route).to(device)
    criterion = wrapped(module, device)
    (torch.compile(criterion, backend="aot_eager") if compiled else criterion)(x).sum().backward()
    assert module.layer.bias.tolist() == [2] * 3
    assert module.layer.bias.grad.tolist() == [-12] * 3


def test_another_thread_sees_the_bare_module_meanwhile(device, x):
    entered, released = threading.Event(), threading.Event()

    def route(m, x):
        result = m.by_attribute(x)
        if not entered.is_set():
            entered.set()
            assert released.wait(60)
        return result

    module = Criterion(route).to(device)
    with ThreadPoolExecutor(1) as pool:
        scaled = pool.submit(ScaledCriterion(module, 0), x)
        try:
            assert entered.wait(60)
            meanwhile = value_and_gradients(module, module, x)
            parameters, stored = list(module.parameters()), pickle.dumps(module.layer)
        finally:
            released.set()
    assert_close(meanwhile, value_and_gradients(module, module, x))
    assert {type(parameter) for parameter in parameters} == {nn.Parameter}
    assert b"torchops" not in stored
    assert not torch.autograd.grad(scaled.result().sum(), module.layer.weight)[0].any()


def test_the_module_is_whole_after_an_error():
    module = Criterion(lambda m, x: m.layer(x[:2]))
    with pytest.raises(RuntimeError, match="shapes"):
        wrapped(module)(torch.ones(3))
    assert module.layer.weight is module.listed[0]


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", **options)


@pytest.mark.compiles
@pytest.mark.parametrize("route", TRACEABLE)
def test_in_one_compiled_graph(device, x, route):
    module = Criterion(ROUTES[route]).to(device)
    assert_scaled(compiled(wrapped(module, device), fullgraph=True), module, x)


@pytest.mark.compiles
def test_a_compiled_method(device, x):
    module = Criterion(Criterion.by_attribute).to(device)
    assert_scaled(compiled(wrapped(module.compute_loss, device), fullgraph=True), module, x)


@pytest.mark.compiles
@pytest.mark.parametrize("inside", [False, True], ids=["compiled_wrapper", "compiled_criterion"])
@pytest.mark.parametrize("route", ["attribute", "list", "reentrant"])
def test_around_a_graph_break(device, x, route, inside):
    uncompiled = torch.compiler.disable(ROUTES[route])
    module = Criterion(lambda m, x: m.layer(uncompiled(m, m.layer(x)))).to(device)
    run = wrapped(compiled(module), device) if inside else compiled(wrapped(module, device))
    assert_scaled(run, module, x)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_scaled(run, module, x)


@pytest.mark.compiles
def test_a_compiled_wrapper_within_an_eager_one(device, x):
    module = Criterion(Criterion.by_attribute).to(device)
    assert_scaled(wrapped(compiled(wrapped(module)), device), module, x, 0.25, 9)


@pytest.mark.compiles
@pytest.mark.parametrize("route", sorted(ROUTES.keys() - TRACEABLE.keys() - DOUBLE_BACKWARD))
def test_what_one_graph_cannot_hold_is_compiled_in_pieces(device, x, route):
    module = Criterion(ROUTES[route]).to(device)
    assert_scaled(compiled(wrapped(module, device)), module, x)


@pytest.mark.compiles
def test_export_refuses_a_route_that_it_would_leave_unscaled():
    x = torch.ones(4, 3, requires_grad=True)
    with pytest.raises(RuntimeError, match="as attributes of their Module"):
        torch.export.export(wrapped(Criterion(Criterion.by_list)), (x,), strict=True)
