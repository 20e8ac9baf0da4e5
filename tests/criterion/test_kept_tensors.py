"""What a criterion leaves on its Module: a loss is scaled, and a weight is not."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

from torchops import ScaledCriterion

pytestmark = pytest.mark.unemulated
COMPILED = pytest.mark.parametrize(
    "compiled", [False, pytest.param(True, marks=pytest.mark.compiles)]
)


class Keeping(nn.Module):
    """Keeps a second loss, which reads the weight from a list."""

    def __init__(self, run):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor([1.0, 2.0]))
        self.listed, self.run = [self.weight], run

    def forward(self, input):
        self.second = self.run(lambda: (input * self.listed[0]).sum())
        return input.sum()


def on_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def wrapped(criterion, compiled):
    torch.compiler.reset()
    wrapper = ScaledCriterion(criterion, 0.5, param_grad_scale=0.25)
    return torch.compile(wrapper, backend="aot_eager") if compiled else wrapper


@COMPILED
@pytest.mark.parametrize("run", [lambda function: function(), on_another_thread])
def test_a_kept_loss_is_scaled(run, compiled):
    if compiled and torch.__version__ < "2.13":
        pytest.skip("Dynamo cannot list a Module's attributes")
    criterion, input = Keeping(run), torch.tensor([3.0, 4.0], requires_grad=True)
    wrapper = wrapped(criterion, compiled)
    for _ in range(2):
        wrapper(input)
        gradients = torch.autograd.grad(criterion.second, (input, criterion.weight))
        assert_close(gradients, (0.5 * criterion.weight, 0.25 * input))


@COMPILED
def test_a_kept_loss_of_a_layer_that_the_call_makes(compiled):
    class Growing(nn.Module):
        def forward(self, input):
            self.layer = nn.Linear(2, 1, bias=False)
            self.second = self.layer(input).sum()
            return input.sum()

    criterion, input = Growing(), torch.tensor([3.0, 4.0], requires_grad=True)
    torch.compiler.reset()
    torch.compile(ScaledCriterion(criterion, 0.25), backend="aot_eager", disable=not compiled)(
        input
    )
    assert_close(torch.autograd.grad(criterion.second, criterion.layer.weight)[0][0], 0.25 * input)


@COMPILED
def test_a_pruned_weight_keeps_no_scale(compiled):
    layer, input = prune.identity(nn.Linear(2, 1, bias=False), "weight"), torch.tensor([3.0, 4.0])
    loss = wrapped(layer, compiled)(input).sum() + layer.weight.sum()
    assert_close(torch.autograd.grad(loss, layer.weight_orig)[0][0], 0.25 * input + 1)
