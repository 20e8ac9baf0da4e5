"""linear_token_scores against torch's linear layer and distributions, in float64."""

import contextlib
import math

import pytest
import torch
import torch.nn.functional as F
from torch.distributions import Categorical
from torch.testing import assert_close

import torchops
from tests.logits.test_linear import (  # noqa: F401
    ignoring,
    multiplying,
    peak_bytes,
    problem,
    relative_errors,
    value_and_gradients,
)
from tests.logits.test_plain_kernels import plain_kernels
from torchops.logits import _linear_products

OPTIONS = {"softcap": 3.0, "logit_scale": -1.7}


def fused(**arguments):
    return torch.stack(torchops.linear_token_scores(**arguments))


def unfused(input, linear_weight, target, linear_bias=None, softcap=None, logit_scale=1, **_):
    logits = F.linear(input, linear_weight, linear_bias) * logit_scale
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    distribution = Categorical(logits=logits)
    log_prob = distribution.log_prob(target.clamp(min=0)).where(target != -100, 0)
    return torch.stack([log_prob, distribution.entropy(), logits.logsumexp(-1), logits.argmax(-1)])


def exact(tensors, **options):
    doubles = {name: t.double() if t.is_floating_point() else t for name, t in tensors.items()}
    return value_and_gradients(unfused, doubles, **options)


@pytest.mark.sanitize
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("classes", [1, 2, 19, 64, 1027, 4099])
def test_values_and_gradients(device, monkeypatch, classes, padded):
    monkeypatch.setattr(_linear_products, "_aligns", lambda weight: padded)
    for dtype, tolerance in ((torch.float64, 1e-10), (torch.float32, 2e-4)):
        tensors = problem(device, (2, 3), classes=classes, dtype=dtype)
        for options in ({}, OPTIONS):
            actual = value_and_gradients(fused, tensors, chunk_size=4, **options)
            expected = exact(tensors, **options)
            assert_close(actual, expected, rtol=tolerance, atol=tolerance, check_dtype=False)


def test_the_plain_kernels():
    tensors = problem("cpu")
    with plain_kernels():
        actual = value_and_gradients(fused, tensors, **OPTIONS)
        with pytest.raises(IndexError, match="target 19 is out of range"):
            fused(**tensors | {"target": torch.full((3, 7), 19)})
    assert_close(actual, exact(tensors, **OPTIONS))


def scores_of_logits(logits, label, device, plain=False):
    """Through a bias, which holds infinities as they are."""
    bias = torch.as_tensor(logits).to(device).requires_grad_()
    layer = bias.new_zeros(1, 1), bias.new_zeros(len(bias), 1)
    with plain_kernels() if plain else contextlib.nullcontext():
        target = torch.tensor([label], device=device)
        scores = torchops.linear_token_scores(*layer, target, linear_bias=bias)
        (gradient,) = torch.autograd.grad(scores.log_prob + scores.entropy, bias)
    return [score.item() for score in scores], gradient.tolist()


@pytest.mark.parametrize("plain", [False, True])
def test_large_and_forbidden_logits(device, plain):
    ln2 = math.log(2)
    scores, gradient = scores_of_logits([1e8, 1e8], 1, device, plain)
    assert (*scores, *gradient) == pytest.approx((-ln2, ln2, 1e8, 0, -0.5, 0.5))
    logits = [-math.inf] * 3000 + [5.0, 5.0]
    scores, gradient = scores_of_logits(logits, 3000, device, plain)
    assert (*scores, *gradient) == pytest.approx((-ln2, ln2, 5 + ln2, 3000, *[0] * 3000, 0.5, -0.5))
    assert scores_of_logits(logits, 0, device, plain)[0][0] == -math.inf
    assert all(map(math.isnan, scores_of_logits([0.0, math.nan], 0, device, plain)[0][:3]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_argmax_is_the_first_of_equal_logits(device, dtype):
    # The identity as the input makes each row of logits a column of the weight.
    weight = torch.randint(-1, 200, (2051, 40)).to(device, dtype)
    weight[:, :20] = weight[:, :20].clamp(max=0)
    input, target = torch.eye(40).to(weight), torch.zeros(40, dtype=torch.uint8, device=device)
    assert torch.equal(torchops.linear_token_scores(input, weight, target).argmax, weight.argmax(0))


def test_an_ignored_row_of_nan_spoils_no_gradient(device, ignoring):  # noqa: F811
    tensors = problem(device)
    expected = value_and_gradients(torchops.linear_cross_entropy, tensors, reduction="none")
    tensors["input"][tensors["target"] == -100] = math.nan
    actual = value_and_gradients(lambda **t: -torchops.linear_token_scores(**t).log_prob, tensors)
    assert_close(actual, expected)


@pytest.mark.parametrize("scale", [1e-9, 2.0**20])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_keeps_any_loss_scale_in_range(device, multiplying, dtype, scale):  # noqa: F811
    tensors = problem(device, dtype=torch.float32)
    with torch.autocast(device, dtype=dtype):
        actual = value_and_gradients(lambda **t: fused(**t)[:3], tensors, scale=scale)
    expected = value_and_gradients(lambda **t: unfused(**t)[:3], tensors, scale=scale)
    assert actual["value"].dtype == torch.float32
    assert max(relative_errors(actual, expected).values()) < 2 * torch.finfo(dtype).eps


@pytest.mark.parametrize("rows", [(), (0,), (2, 0, 3)], ids=str)
def test_each_score_has_the_targets_shape(device, rows):
    tensors = problem(device, rows)
    tensors["linear_weight"].requires_grad_()
    scores = torchops.linear_token_scores(**tensors)
    assert [score.shape for score in scores] == [rows] * 4
    assert [score.requires_grad for score in scores] == [True, True, True, False]
    assert scores.argmax.dtype == torch.int64


@pytest.mark.unemulated
def test_it_takes_the_memory_of_the_losses_of_rows():
    tensors = problem("cpu", (512,), 64, 4000, torch.float32)
    ours = peak_bytes(lambda: value_and_gradients(fused, tensors))
    loss = torchops.linear_cross_entropy
    assert ours < 1.02 * peak_bytes(lambda: value_and_gradients(loss, tensors, reduction="none"))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"input": torch.zeros(3, 5)}, ValueError, r"\(3, 5\) and \(9, 4\)"),
        ({"linear_weight": torch.zeros(9, 4).half()}, TypeError, "linear_weight .*float16"),
        ({"target": torch.zeros(3, 9)}, TypeError, "target must have dtype int64"),
        ({"target": torch.tensor([[0, 1, 2]])}, ValueError, r"indices of shape \(3,\)"),
        ({"softcap": 0.0}, ValueError, "softcap must be"),
        ({"chunk_size": 0}, ValueError, "chunk_size must be at least 1"),
        pytest.param(
            {"target": torch.tensor([0, -4, 1])},
            IndexError,
            "target -4 is out of range",
            marks=pytest.mark.unemulated,
        ),
    ],
)
def test_mistakes(change, error, message):
    tensors = {"input": torch.zeros(3, 4), "linear_weight": torch.zeros(9, 4)}
    with pytest.raises(error, match=message):
        torchops.linear_token_scores(**tensors | {"target": torch.tensor([0, 1, 2])} | change)
