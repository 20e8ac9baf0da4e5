import math

import pytest
import torch
from torch.testing import assert_close

import torchops
from tests.logits.layouts import assert_matches, each_dtype, each_layout, random_values

INF, NAN = math.inf, math.nan
each_function = pytest.mark.parametrize(
    ("ours", "theirs"),
    [(torchops.softmax, torch.softmax), (torchops.log_softmax, torch.log_softmax)],
    ids=["softmax", "log_softmax"],
)


def exact_gradient(theirs, output, upstream):
    """Torch's backward in float64, which too starts from the output as it was rounded."""
    aten = torch.ops.aten
    backward = (
        aten._softmax_backward_data if theirs is torch.softmax else aten._log_softmax_backward_data
    )
    return backward(upstream, output.detach().cpu().double(), 1, torch.float64)


@each_function
@each_layout
@each_dtype
def test_values_and_gradients(device, ours, theirs, layout, dtype):
    values, upstream = random_values(layout.shape, dtype, 3), random_values(layout.shape, dtype)
    input = layout.place(values, device, dtype).requires_grad_()
    output = ours(input, 1)
    assert output.dtype == dtype
    assert output.stride() == torch.empty_like(input).stride()
    assert_matches(output, theirs(values, 1), scale=1e-30 if theirs is torch.softmax else 1)
    assert torch.equal(input.detach().cpu().double(), values)

    expected = exact_gradient(theirs, output, upstream)
    (gradient,) = torch.autograd.grad(output, input, upstream.to(device, dtype))
    assert_matches(gradient, expected, scale=max(expected.abs().max().item(), 1))


@pytest.mark.unemulated
@each_function
@pytest.mark.parametrize(("batch", "dtype"), [(2, torch.float32), (4, torch.bfloat16)])
def test_a_gradient_that_bypasses_the_caches(device, ours, theirs, batch, dtype):
    # Over 32 MiB, in planes that start at every offset from a cache line.
    input = torch.randn(batch, 21, 200_003, device=device, dtype=dtype, requires_grad=True)
    upstream = torch.randn_like(input)
    output = ours(input, 1)
    expected = exact_gradient(theirs, output, upstream.cpu().double())
    assert_matches(torch.autograd.grad(output, input, upstream)[0], expected)


@each_function
@each_layout
def test_half_types_widen_without_rounding(device, ours, theirs, layout):
    values = random_values(layout.shape, torch.bfloat16, 3)
    input = layout.place(values, device, torch.bfloat16).requires_grad_()
    output = ours(input, 1, dtype=torch.float32)
    assert output.dtype == torch.float32
    assert_matches(output, theirs(values, 1))
    assert torch.autograd.grad(output.sum(), input)[0].dtype == torch.bfloat16


@each_function
@pytest.mark.parametrize("shape", [(5, 3), (5, 203), (5, 3, 32), (5, 70, 5)], ids=str)
def test_infinities_and_nans_give_what_torch_gives(device, ours, theirs, shape):
    values = torch.randn(shape)
    values[0, :-1] = -INF
    values[1] = -INF
    values[2, 1] = NAN
    values[3, 0] = INF
    values[4] = torch.finfo(torch.float32).min
    assert_close(ours(values.to(device), 1).cpu(), theirs(values, 1), equal_nan=True)


@each_dtype
def test_exponential_over_its_whole_range(device, dtype):
    least = math.log(torch.finfo(dtype).smallest_normal)
    gaps = torch.linspace(least + 1, 0, 2001, dtype=torch.float64).to(dtype).double()
    values = torch.stack([gaps, torch.zeros_like(gaps)], 1)
    output = torchops.softmax(values.to(device, dtype), 1).cpu().double()
    # A base-2 exponent is rounded once more, which counts in proportion to its size.
    allowed = torch.finfo(dtype).eps * (3 + (-gaps if dtype == torch.float32 else 0))
    assert ((output[:, 0] / gaps.sigmoid() - 1).abs() <= allowed).all()


@each_function
@pytest.mark.parametrize(("shape", "dim"), [((), 0), ((), -1), ((0, 3), 1), ((3, 0), 1), ((7,), 0)])
def test_degenerate_shapes(device, ours, theirs, shape, dim):
    input = torch.randn(shape, device=device, requires_grad=True)
    upstream = torch.randn(shape, device=device)
    actual, expected = ours(input, dim), theirs(input, dim)
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(output, input, upstream) for output in (actual, expected)))


@pytest.mark.parametrize("dim", range(-4, 4))
def test_every_axis_of_an_expanded_input(device, dim):
    input = torch.randn(3, 1, 5, 2, device=device).expand(3, 4, 5, 2)
    assert_close(torchops.softmax(input, dim), torch.softmax(input, dim))


@pytest.mark.parametrize("given", [torch.int64, torch.float32, torch.float16])
@each_dtype
def test_dtype_casts_first(device, given, dtype):
    input = (torch.randn(4, 9, device=device) * 3).to(given)
    assert_close(torchops.softmax(input, 1, dtype), torch.softmax(input.to(dtype), 1))


@pytest.mark.parametrize(("mode", "shape"), [("instance", (4, 5)), ("channel", (2, 5, 3, 4))])
def test_activation(device, mode, shape):
    input = torch.randn(shape, device=device)
    assert_close(torchops.SoftmaxActivation(mode)(input), input.softmax(1))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: torchops.softmax([1.0], 0), TypeError, "input must be a torch.Tensor"),
        (lambda: torchops.softmax(torch.arange(3), 0), TypeError, "input must have dtype"),
        (lambda: torchops.softmax(torch.ones(2), None), TypeError, "dim must be an integer"),
        (lambda: torchops.softmax(torch.ones(2, 3), 2), ValueError, "from -2 to 1"),
        (lambda: torchops.log_softmax(torch.ones(2), 0, torch.int32), TypeError, "dtype must be"),
        (lambda: torchops.SoftmaxFunction.apply(torch.ones(2), 1, False), ValueError, "dim must"),
        (lambda: torchops.SoftmaxFunction.apply(torch.ones(2), 0, "no"), TypeError, "log must"),
        (lambda: torchops.SoftmaxActivation("pixel"), ValueError, "'instance' or 'channel'"),
        (lambda: torchops.SoftmaxActivation()(torch.ones(2, 3, 4)), ValueError, r"\(N, C\) in"),
        (lambda: torchops.SoftmaxActivation("channel")(torch.ones(2, 3)), ValueError, r"\*S\) in"),
    ],
)
def test_mistakes(call, error, message):
    with pytest.raises(error, match=message):
        call()
