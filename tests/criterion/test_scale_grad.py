import math

import pytest
import torch
from torch.testing import assert_close

import torchops

pytestmark = pytest.mark.unemulated


@pytest.mark.parametrize("apply", [torchops.scale_grad, torchops.ScaleGradFunction.apply])
@pytest.mark.parametrize("as_tensor", [False, True])
@pytest.mark.parametrize("scale", [0.3, -1, 1, 1e30])
def test_the_value_stays_and_the_gradient_scales(device, apply, as_tensor, scale):
    input = torch.tensor([1.5, -0.0, math.inf], dtype=torch.float64, device=device).requires_grad_()
    output = apply(input, input.new_tensor(scale) if as_tensor else scale)
    assert torch.equal(output.view(torch.int64), input.view(torch.int64))
    upstream = torch.randn_like(input)
    assert torch.equal(torch.autograd.grad(output, input, upstream)[0], upstream * scale)


def eager(function):
    return function


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True)


each_mode = pytest.mark.parametrize(
    "mode", [eager, pytest.param(compiled, marks=pytest.mark.compiles)]
)


@each_mode
def test_a_zero_scale_stops_even_infinite_gradients(device, mode):
    input = torch.ones(3, device=device, requires_grad=True)
    upstream = input.new_tensor([math.inf, math.nan, 1])
    for zero in (0.0, torch.zeros(()), input.new_zeros(())):
        output = mode(torchops.scale_grad)(input, zero)
        assert not torch.autograd.grad(output, input, upstream)[0].any()


@each_mode
def test_backward_uses_the_scale_that_forward_saw(device, mode):
    input = torch.ones(2, device=device, requires_grad=True)
    scale = torch.tensor(2.0, device=device, requires_grad=True)
    output = mode(torchops.scale_grad)(input, scale)
    with torch.no_grad():
        scale.fill_(5)
    output.sum().backward()
    assert input.grad.tolist() == [2, 2]
    assert scale.grad is None


@each_mode
def test_a_scale_below_the_range_of_float16(device, mode):
    input = torch.ones(1, dtype=torch.float16, device=device, requires_grad=True)
    output = mode(torchops.scale_grad)(input, torch.tensor(2.0**-27, device=device))
    assert torch.autograd.grad(output, input, input.new_full((1,), 2.0**14))[0] == 2.0**-13


def test_the_result_may_be_changed_in_place(device):
    input = torch.tensor([-1.0, 2.0], device=device, requires_grad=True)
    torchops.scale_grad(input, -1).relu_().sum().backward()
    assert input.tolist() == [-1, 2]
    assert input.grad.tolist() == [0, -1]


def test_forward_mode_and_a_batch_of_scales(device):
    input, scales = torch.randn(3, device=device), torch.tensor([0.0, -2.0], device=device)
    tangent = torch.func.jvp(lambda x: torchops.scale_grad(x, 3), (input,), (input,))[1]
    assert_close(tangent, 3 * input)
    gradient = torch.func.grad(lambda x, scale: torchops.scale_grad(x, scale).square().sum())
    assert_close(torch.func.vmap(gradient, (None, 0))(input, scales), scales.outer(2 * input))


@pytest.mark.compiles
def test_export_keeps_the_scale(device):
    class Reversal(torch.nn.Module):
        def forward(self, input):
            return torchops.scale_grad(input, -0.5)

    input = torch.ones(2, device=device, requires_grad=True)
    torch.export.export(Reversal(), (input.detach(),)).module()(input).sum().backward()
    assert input.grad.tolist() == [-0.5, -0.5]


@pytest.mark.parametrize(
    ("input", "scale", "error", "message"),
    [
        (torch.arange(2), 1.0, TypeError, "input must have dtype"),
        (torch.ones(2), "1", TypeError, "scale must be a real number or a 0-dim tensor, got str"),
        (torch.ones(2), True, TypeError, "scale must be a real number .* got bool"),
        (torch.ones(2), torch.tensor(False), TypeError, "got torch.bool"),
        (torch.ones(2), torch.nn.Parameter(torch.ones(())), TypeError, "would never learn"),
        (torch.ones(2), math.nan, ValueError, "scale must be finite in float32, got nan"),
        (torch.ones(2), -1e39, ValueError, "scale must be finite in float32"),
        (torch.ones(2), torch.tensor(1j), TypeError, "got torch.complex64"),
        (torch.ones(2), torch.ones(2), ValueError, r"0-dim tensor, got shape \(2,\)"),
        (torch.ones(2), torch.ones((), device="meta"), ValueError, "scale must be on the CPU or"),
    ],
)
def test_mistakes(input, scale, error, message):
    with pytest.raises(error, match=message):
        torchops.scale_grad(input, scale)
