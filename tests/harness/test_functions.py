"""The public Functions are real ones."""

import pytest
import torch
from torch.testing import assert_close

import torchops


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
