"""All that a call computes is scaled, nothing else is, and the criterion sees its real Module."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close

from tests.criterion.test_parameter_routes import (
    ROUTES,
    Criterion,
    Recomputing,
    assert_scaled,
    compiled,
    new_leaf,
    on_a_worker,
    reentrant,
    total,
    wrapped,
)
from torchops import ScaledCriterion

pytestmark = [
    pytest.mark.unemulated,
    pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad"),
    pytest.mark.filterwarnings("ignore:.*torch.jit"),
]
SOME_ROUTES = ["attribute", "list", "list into a Function", "reentrant", "recomputing, list"]


@pytest.fixture
def x():
    return torch.randn(4, 3)


def assert_scaled_in_use(module, use, x, wrap=wrapped):
    """`use(run, x)` is the loss, and `run` is the Module, bare or wrapped."""
    outcomes = []
    for run in (module, wrap(module)):
        module.zero_grad()
        loss = total(use(run, input := new_leaf(x)))
        loss.backward()
        outcomes.append((loss, input.grad, [p.grad for p in module.parameters()]))
    loss, of_input, of_parameters = outcomes[0]
    assert_close(outcomes[1], (loss, 0.5 * of_input, [-3 * g for g in of_parameters]))


@pytest.mark.parametrize("route", [*SOME_ROUTES, "parameters alone"])
def test_a_loss_that_is_kept_elsewhere(x, route):
    kept, compute = [], ROUTES.get(route, lambda m, x: m.listed[0].square())
    module = Criterion(lambda m, x: kept.append(compute(m, x)) or m.layer(x))
    assert_scaled_in_use(module, lambda run, x: total(run(x)) + total(kept.pop()), x)


class Slotted:
    __slots__ = ("loss",)

    def __init__(self, loss):
        self.loss = loss


@pytest.mark.parametrize("route", [*SOME_ROUTES, "another thread"])
def test_a_result_with_slots(x, route):
    module = Criterion(lambda m, x: Slotted(ROUTES[route](m, x)))
    assert_scaled_in_use(module, lambda run, x: run(x).loss, x)


@pytest.mark.parametrize("route", SOME_ROUTES)
def test_a_generator_as_the_result(x, route):
    module = Criterion(lambda m, x: (ROUTES[route](m, k * x) for k in (1, 2)))
    assert_scaled_in_use(module, lambda run, x: tuple(run(x)), x)


@pytest.mark.parametrize("backward", [torch.Tensor.backward, torch.autograd.backward])
@pytest.mark.parametrize("route", [*SOME_ROUTES, "another thread"])
def test_backward_within_the_criterion(x, route, backward):
    module = Criterion(lambda m, x: backward(total(ROUTES[route](m, x))) or m.layer(x))
    assert_scaled(wrapped(module), module, x)


@pytest.mark.parametrize("how", ["plain", "vmap", "reentrant", "recomputing"])
def test_a_tensor_that_was_computed_from_parameters(x, how):
    def route(m, x):
        runner = {"reentrant": reentrant, "recomputing": Recomputing.apply}.get(how)
        return x @ m.earlier if runner is None else runner(lambda y: y @ m.earlier, x)

    def use(run, x):
        module.earlier = module.layer.weight.exp() * module.layer.bias
        return (torch.vmap(run) if how == "vmap" else run)(x)

    module = Criterion(route)
    assert_scaled_in_use(module, use, x)


def test_torchscript_under_vmap(x):
    module = torch.jit.trace(nn.Linear(3, 2), torch.ones(3))
    assert_scaled(torch.vmap(wrapped(module)), module, x)


@pytest.mark.parametrize("runner", [reentrant, Recomputing.apply])
@pytest.mark.parametrize(
    "kind", ["torchscript", "thread", pytest.param("compiled", marks=pytest.mark.compiles)]
)
def test_recomputing_what_shows_no_operators(x, runner, kind):
    module = Criterion(lambda m, x: runner(hidden, x))
    if kind == "thread":
        hidden = partial(on_a_worker, module.layer)
    else:
        hidden = compiled(module.layer) if kind == "compiled" else torch.jit.script(module.layer)
    assert_scaled(wrapped(module), module, x)


class Tagged(torch.Tensor):
    pass


def test_a_parameter_of_another_class(x):
    module = Criterion(lambda m, x: x * (m.layer.bias * new_leaf(x)) @ m.layer.weight)
    module.layer.bias = nn.Parameter(torch.randn(3).as_subclass(Tagged))
    assert_scaled(wrapped(module), module, x)


@pytest.mark.parametrize("has_others", [False, True])
def test_a_layer_that_the_first_call_makes(x, has_others):
    class Growing(nn.Module):
        def forward(self, x):
            if not hasattr(self, "last"):
                self.last = nn.Linear(3, 2)
            return self.last(self.first(x))

    module = Growing()
    module.first = nn.Linear(3, 3) if has_others else nn.Identity()
    assert_scaled(ScaledCriterion(module, -3), module, x, -3)


@pytest.mark.parametrize("runner", [reentrant, Recomputing.apply])
def test_a_checkpoint_from_before_the_call_is_not_scaled(x, runner):
    module = Criterion(lambda m, x: x * earlier.contiguous())
    earlier = runner(module.layer, new_leaf(x))
    wrapped(module)(new_leaf(x)).sum().backward()
    assert_close(module.layer.bias.grad, x.sum(0))


def test_a_parameter_that_is_lent_to_the_module_is_not_scaled(x):
    lent = nn.Parameter(torch.ones(3))
    module = Criterion(lambda m, x: functional_call(m.layer, {"bias": lent}, x))
    wrapped(module)(x).sum().backward()
    assert lent.grad.tolist() == [4, 4, 4]


def test_a_wrapper_within_another_on_a_worker(x):
    inner = wrapped(Criterion(Criterion.by_list))

    class Outer(nn.Sequential):
        def forward(self, x):
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(self[0], x).result()

    assert_scaled(wrapped(Outer(inner)), inner.criterion, x, 0.25, 9)


class Rounding(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        return weight.mul(8).round() / 8

    @staticmethod
    def backward(ctx, upstream):
        return upstream


class Quantized(nn.Module):
    def forward(self, weight):
        return Rounding.apply(weight)


KEEPING_A_WEIGHT = {
    "pruning": lambda layer: prune.l1_unstructured(layer, "weight", 2),
    "hook": nn.utils.weight_norm,
    "parametrization": parametrizations.weight_norm,
    "Function": lambda layer: parametrize.register_parametrization(layer, "weight", Quantized()),
}


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("kind", KEEPING_A_WEIGHT)
def test_a_weight_that_outlasts_the_call(x, kind):
    layer = KEEPING_A_WEIGHT[kind](nn.Linear(3, 3, bias=False))
    outcomes = []
    for run, factor in ((layer, -3), (wrapped(layer), 1)):
        with parametrize.cached():
            loss = factor * total(run(x)) + total(layer.weight)
        outcomes.append(torch.autograd.grad(loss, list(layer.parameters())))
    assert_close(*outcomes)


def test_a_recurrent_layers_list_holds_its_parameters(x):
    layer, seen = nn.LSTM(3, 2), []
    layer.register_forward_hook(lambda *_: seen.extend(layer._flat_weights))
    wrapped(layer)(x)
    assert [id(weight) for weight in seen] == [id(weight) for weight in layer.parameters()]


LOOKING_AT_PARAMETERS = {
    "class": lambda m: sum(p.sum() for p in m.parameters() if isinstance(p, nn.Parameter)),
    "key": lambda m: sum(m.importance.get(p, 0) * p.sum() for p in m.parameters()),
    "identity": lambda m: sum(p.sum() for p in m.parameters() if p is not m.listed[1]),
    "gradient": lambda m: m.layer.weight.grad.sum() * m.layer.bias.is_leaf,
}


@pytest.mark.parametrize("method", [False, True])
@pytest.mark.parametrize("look", LOOKING_AT_PARAMETERS)
def test_the_criterion_sees_its_real_parameters(x, look, method):
    module = Criterion(lambda m, x: m.layer(x) + LOOKING_AT_PARAMETERS[look](m))
    module.importance = {module.layer.weight: 2.0}
    module.layer.weight.grad = torch.ones(3, 3)
    actual, expected = wrapped(module.compute_loss if method else module)(x), module(x)
    assert torch.equal(actual, expected)
    gradients = [torch.autograd.grad(total(y), module.layer.weight)[0] for y in (actual, expected)]
    assert_close(gradients[0], -3 * gradients[1])


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_frozen_transformer_keeps_its_inference_path():
    padding = torch.tensor([[False, False, True]])
    module = Criterion(lambda m, x: m.layer(m.teacher(x, src_key_padding_mask=padding)[..., :3]))
    block = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    module.teacher = nn.TransformerEncoder(block, 2).eval().requires_grad_(False)
    x = torch.randn(1, 3, 4)
    assert torch.equal(wrapped(wrapped(module))(x), module(x))
    assert not any("forward" in vars(part) for part in module.modules())


@pytest.mark.parametrize(
    "decorator", [torch.enable_grad(), pytest.param(compiled, marks=pytest.mark.compiles)]
)
def test_a_decorated_method_counts_as_its_module(x, decorator):
    module = Criterion(ROUTES["both"])
    assert_scaled(wrapped(decorator(module.compute_loss)), module, x)


def test_another_function_does_not(x):
    module = Criterion(ROUTES["both"])
    assert_scaled(ScaledCriterion(partial(module.compute_loss), 0.5), module, x, 0.5, 1)


def test_a_torchscript_method_is_refused_if_it_reads_parameters(x):
    with pytest.raises(TypeError, match="TorchScript method"):
        ScaledCriterion(torch.jit.script(nn.Sequential(nn.Linear(3, 2))).forward)
    module = torch.jit.script(nn.BatchNorm1d(3, affine=False).eval())
    assert_scaled(ScaledCriterion(module.forward, 0.5), module, x)
