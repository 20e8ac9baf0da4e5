"""The public Functions are real ones, and the harness's behave as torch's do."""

import inspect

import pytest
import torch
from torch.testing import assert_close

import torchops
from tests.harness.models import inputs, model


class Doubled(torchops.SoftmaxFunction):
    @staticmethod
    def backward(ctx, upstream):
        return torchops.SoftmaxFunction.backward(ctx, 2 * upstream)


def test_autograd_records_the_function_itself():
    assert issubclass(torchops.SoftmaxFunction, torch.autograd.Function)
    output = torchops.SoftmaxFunction.apply(torch.ones(2, requires_grad=True), 0, False)
    assert output.grad_fn.name() == "SoftmaxFunctionBackward"


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.compiles)])
def test_a_subclass_keeps_its_own_backward(compiles):
    def first_probability(x):
        return Doubled.apply(x, 0, False)[0]

    x = torch.randn(3, requires_grad=True)
    function = torch.compile(first_probability, backend="aot_eager", disable=not compiles)
    assert_close(torch.autograd.grad(function(x), x), torch.autograd.grad(2 * x.softmax(0)[0], x))


def test_a_reader_can_find_the_source():
    assert "def forward" in inspect.getsource(torchops.PermutohedralFunction)


def test_backward_runs_again_where_no_tensor_was_saved():
    weight = torch.ones(2, requires_grad=True)
    reversed = torchops.scale_grad(weight, -1.0)
    reversed.sum().backward()
    reversed.mean().backward()
    assert weight.grad.tolist() == [-1.5, -1.5]


@pytest.mark.compiles
@pytest.mark.parametrize("exported", [False, True])
@pytest.mark.parametrize("name", ["cross_entropy", "PermutohedralFilter"])
def test_compiled_autograd(name, exported):
    module, (scores, *others) = model(name), inputs()
    (expected,) = torch.autograd.grad(module(scores.requires_grad_(), *others).sum(), scores)
    module = torch.export.export(module, (scores, *others)).module() if exported else module
    loss = module(scores, *others).sum()
    torch.compiler.reset()
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda loss: loss.backward(), backend="eager")(loss)
    assert_close(scores.grad, expected)
