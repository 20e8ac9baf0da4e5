"""Inputs on which other fused losses, or torch's own, go wrong."""

import math

import pytest
import torch
from torch.testing import assert_close

import torchops
from tests.logits.layouts import each_layout

INF, NAN = math.inf, math.nan
X = [[1.0, 2.0, 3.0], [11.0, 7.0, 5.0]]
T = [2, 0]


def loss_and_gradient(device, input, target, *weight, upstream=None, **options):
    """On the CPU. The fused backward and the differentiable one must agree."""
    input = torch.as_tensor(input, device=device).detach().requires_grad_()
    others = [torch.as_tensor(values, device=device) for values in (target, *weight)]
    loss = torchops.cross_entropy(input, *others, **options)
    upstream = torch.ones_like(loss) if upstream is None else loss.new_tensor(upstream)
    (differentiable,) = torch.autograd.grad(loss, input, upstream, create_graph=True)
    (gradient,) = torch.autograd.grad(loss, input, upstream)
    assert_close(differentiable, gradient, equal_nan=True)
    return loss.detach().cpu(), gradient.cpu()


def assert_is(actual, expected):
    assert_close(actual, torch.tensor(expected, dtype=actual.dtype), rtol=2e-6, atol=2e-7)


def test_each_row_has_its_own_upstream_gradient(device):
    _, gradient = loss_and_gradient(device, X, T, reduction="none", upstream=[0.0, 2.0])
    assert_is(gradient, [[0, 0, 0], [-0.040741586, 0.03588507, 0.0048565161]])


def test_logits_that_others_need_are_unchanged(device):
    def gradient(cross_entropy):
        leaf = torch.tensor(X, device=device).log().requires_grad_()
        logits = leaf.exp()  # saves its result
        target = torch.tensor(T, device=device)
        (cross_entropy(logits, target) + cross_entropy(logits, target.flip(0))).backward()
        assert torch.equal(logits, leaf.exp())
        return leaf.grad

    assert_close(gradient(torchops.cross_entropy), gradient(torch.nn.functional.cross_entropy))


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize(
    "arguments",
    [
        (X, [-100, -100]),
        (torch.zeros(0, 3), torch.zeros(0, dtype=torch.int64)),
        (torch.zeros(0, 3), torch.zeros(0, 3)),
        (torch.zeros(2, 3, 0), torch.zeros(2, 0, dtype=torch.int64)),
        (X, T, [0.0, 1.0, 0.0]),
        (X, T, [-1.0, 1.0, 1.0]),
    ],
    ids=["ignored", "no_rows", "no_soft_rows", "no_pixels", "zero_weights", "cancelling_weights"],
)
def test_a_mean_over_nothing_is_zero(device, arguments, smoothing):
    loss, gradient = loss_and_gradient(device, *arguments, label_smoothing=smoothing)
    assert loss == 0
    assert not gradient.any()


def test_no_rows_give_no_losses(device):
    no_labels = torch.zeros(0, dtype=torch.int64)
    loss, _ = loss_and_gradient(device, torch.zeros(0, 3), no_labels, reduction="none")
    assert loss.shape == (0,)


@each_layout
@pytest.mark.parametrize("filler", [NAN, -INF])
def test_an_ignored_row_may_hold_anything(device, layout, filler):
    values = torch.randn(layout.shape)
    target = values.argmin(1)
    target.view(-1)[::2] = -100
    ignored = (target == -100).unsqueeze(1)
    options = {"label_smoothing": 0.1, "z_loss": 0.1}
    expected = loss_and_gradient(
        device, layout.place(values, device, values.dtype), target, **options
    )
    spoiled = layout.place(values.masked_fill(ignored, filler), device, values.dtype)
    loss, gradient = loss_and_gradient(device, spoiled, target, **options)
    assert_close((loss, gradient), expected, rtol=0, atol=0)
    assert not (gradient * ignored).any()


@pytest.mark.parametrize("shape", [(2, 3), (2, 203), (2, 3, 32)], ids=str)
@pytest.mark.parametrize("value", [NAN, INF])
def test_a_counted_nan_or_infinity_shows_in_its_own_row_alone(device, shape, value):
    values = torch.zeros(shape)
    values[0, 1] = value
    loss, gradient = loss_and_gradient(device, values, values.long()[:, 0], reduction="none")
    assert loss[0].isnan().all()
    assert gradient[0].isnan().all()
    assert loss[1].isfinite().all()
    assert gradient[1].isfinite().all()


@pytest.mark.parametrize("shape", [(1, 100_000), (1, 100_000, 17)], ids=str)
def test_one_finite_logit_among_many(device, shape):
    values = torch.full(shape, -INF)
    values[:, 50_000] = 10
    loss, gradient = loss_and_gradient(device, values, values.argmax(1))
    assert loss == 0
    assert not gradient.any()


@pytest.mark.parametrize("classes", [2, 5000])
def test_an_impossible_class_of_probability_zero(device, classes):
    others = classes - 1
    loss, gradient = loss_and_gradient(device, [[-INF] * others + [0]], [[0.0] * others + [1]])
    assert loss == 0
    assert not gradient.any()


def test_an_impossible_label_costs_infinity(device):
    loss, gradient = loss_and_gradient(device, [[-INF, 0.0]], [0])
    assert loss == INF
    assert_is(gradient, [[-1, 1]])


@pytest.mark.parametrize(
    "options", [{}, {"label_smoothing": 0.5}, {"logit_scale": 0.3}], ids=lambda o: "".join(o)
)
@pytest.mark.parametrize("classes", [2, 2048])
def test_large_logits_keep_a_small_loss(device, classes, options):
    loss, gradient = loss_and_gradient(device, [[1e8] * classes], [1], **options)
    assert_is(loss, math.log(classes))
    slope = options.get("logit_scale", 1) * (1 - options.get("label_smoothing", 0))
    assert_is(gradient[0, :2], [slope / classes, slope / classes - slope])


def test_no_padding_lane_counts_as_a_class_under_a_cap(device):
    assert_is(loss_and_gradient(device, [[-2.0, -3.0, -4.0]], [0], softcap=1)[0], 1.0766268)
    assert_is(loss_and_gradient(device, [[-INF] * 203], [0], softcap=1)[0], math.log(203))


def test_a_saturated_cap_passes_no_gradient(device):
    _, gradient = loss_and_gradient(device, [[1e4, -1e4, INF, -INF]], [1], softcap=41.0)
    assert not gradient.any()


def test_strided_logits_and_targets(device):
    input = torch.tensor(X, device=device).T.contiguous().T
    target = torch.tensor([2, 9, 0, 9], device=device)[::2]
    assert_is(loss_and_gradient(device, input, target)[0], 0.21409355)


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        pytest.param(torch.float16, (1, 4, 256, 256), marks=pytest.mark.unemulated),
        (torch.float16, (1, 128256)),
        pytest.param(torch.bfloat16, (8192, 4096), marks=pytest.mark.unemulated),
    ],
    ids=str,
)
def test_half_types_accumulate_in_float32(device, dtype, shape):
    input = torch.zeros(shape, dtype=dtype, device=device)
    loss = torchops.cross_entropy(input, input[:, 0].long())
    assert loss.cpu() == torch.tensor(math.log(shape[1]), dtype=dtype)


@pytest.mark.slow
def test_more_than_two_billion_elements(device):
    # One after the other, as each takes up to 10 GB.
    for shape in (16745, 128256), (2, 21, 51_200_000), (102_400_000, 21):
        check_every_row(device, shape)


def check_every_row(device, shape):
    assert math.prod(shape) > 2**31
    classes, rows = shape[1], math.prod(shape) // shape[1]
    # A row is zeros but for its label's logit, which has a period that no power of two shares.
    index = torch.arange(rows, dtype=torch.int32, device=device).view(shape[:1] + shape[2:])
    labels, peaks = (index % classes).long().unsqueeze(1), (index % 13).bfloat16().unsqueeze(1)
    del index
    input = torch.zeros(shape, dtype=torch.bfloat16, device=device).scatter_(1, labels, peaks)
    # `+= 0` makes it an intermediate result, without a second copy.
    input += torch.zeros((), dtype=torch.bfloat16, device=device, requires_grad=True)
    others = (classes - 1) / (peaks.float().exp() + classes - 1)
    loss = torchops.cross_entropy(input, labels[:, 0], reduction="none", inplace_backward=True)
    assert torch.allclose(loss.float(), -(-others[:, 0]).log1p(), rtol=0.005, atol=1e-6)
    (gradient,) = torch.autograd.grad(loss, input, torch.ones_like(loss))
    assert torch.allclose(gradient.gather(1, labels).float(), -others, rtol=0.005, atol=1e-6)
    elsewhere = gradient.gather(1, (labels + 1) % classes).float()
    assert torch.allclose(elsewhere, others / (classes - 1), rtol=0.005, atol=0)


def test_an_ignored_label_is_not_looked_up_in_the_weights(device):
    loss, gradient = loss_and_gradient(device, X, [2, 255], [1.0, 2.0, 3.0], ignore_index=255)
    assert_is(loss, 0.40760596)
    assert not gradient[1].any()


@pytest.mark.parametrize("shape", [(2, 3), (40, 1000), (2, 3, 90, 90)], ids=str)
@pytest.mark.parametrize("beyond", [False, True])
def test_a_label_out_of_range_raises(shape, beyond):
    labels = torch.zeros(shape[:1] + shape[2:], dtype=torch.int64)
    for label in (shape[1], 2**32) if beyond else (-4, -(2**32)):
        labels.view(-1)[-1] = label
        with pytest.raises(IndexError, match=f"target {label} is out of range.* {shape[1] - 1},"):
            torchops.cross_entropy(torch.zeros(shape), labels)


def test_smoothing_spreads_over_all_classes(device):
    loss, _ = loss_and_gradient(device, [[1.0, 2.0, 3.0, 4.0]], [0], label_smoothing=0.1)
    assert_is(loss, 3.2901897)
