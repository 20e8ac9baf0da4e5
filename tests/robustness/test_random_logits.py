"""Softmax and cross-entropy on random shapes, strides, dtypes and extreme values."""

import math

import pytest
import torch
from hypothesis import note

import torchops
from tests.logits import oracle
from tests.robustness import drawing
from tests.robustness.drawing import assert_near, exact, for_random_cases, largest, strided


def logits_shape(rng):
    classes = drawing.length(rng, rng.choice([40, 300, 9000]))
    batch, *others = drawing.spatial_shape(rng, min(40_000 // classes, 1500))
    return [batch, classes, *others]


def extreme_values(dtype):
    limits = torch.finfo(dtype)
    subnormal = limits.smallest_normal * limits.eps
    return [limits.max, limits.min, subnormal, -0.0, -math.inf, math.inf, math.nan]


@for_random_cases(80)
def test_softmax(device, rng):
    dtype, log, shape = drawing.float_dtype(rng), rng.random() < 0.5, logits_shape(rng)
    dim = rng.choice([1, rng.randrange(-len(shape), len(shape))])
    spread, centre = rng.choice([1e-30, 1, 1, 30, 1e4, 1e38]), rng.choice([0, 0, 1e4, -1e30])
    values = drawing.normal(shape, dtype, spread, centre)
    specials = rng.sample(extreme_values(dtype), rng.randint(0, 3))
    values = drawing.sprinkle(rng, values, specials, 0.5 / max(shape[dim], 1))
    input = strided(rng, values, device).requires_grad_()
    note(f"{dim=} {log=} {spread=} {centre=} {specials=}")

    output = (torchops.log_softmax if log else torchops.softmax)(input, dim)
    expected = (torch.log_softmax if log else torch.softmax)(exact(input), dim).detach()
    assert_near(output, expected, 1 + expected.abs() if log else expected, units=128)

    # Backward starts from the rounded output.
    upstream = drawing.upstream_for(rng, output)
    (gradient,) = torch.autograd.grad(output, input, upstream)
    rounded, upstream = exact(output.detach()), exact(upstream)
    if log:
        slope = upstream - rounded.exp() * upstream.sum(dim, keepdim=True)
    else:
        slope = rounded * (upstream - (rounded * upstream).sum(dim, keepdim=True))
    assert_near(gradient, slope, upstream.abs().sum(dim, keepdim=True))
    assert_near(input, values.double(), 0, units=0)


def draw_target(rng, shape, options):
    if rng.random() < 0.3:
        return torch.rand(shape).softmax(1).to(drawing.float_dtype(rng))
    dtype = rng.choice([torch.int64, torch.int32, torch.int16, torch.uint8])
    limits = torch.iinfo(dtype)
    labels = torch.randint(min(shape[1], limits.max), [shape[0], *shape[2:]]).to(dtype)
    options["ignore_index"] = rng.choice([0, limits.min, limits.max])
    return drawing.sprinkle(rng, labels, [options["ignore_index"]], rng.choice([0, 0.3]))


def draw_options(rng):
    choices = {
        "label_smoothing": [1e-6, 0.1, 1.0],
        "z_loss": [1e-4, 1.0],
        "softcap": [0.01, 30.0],
        "logit_scale": [0.0, 0.25, -2.0],  # Exact, so that the oracle sees the same logits.
    }
    return {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.3}


@for_random_cases(100)
def test_cross_entropy(device, rng):
    dtype, shape, options = drawing.float_dtype(rng), logits_shape(rng), draw_options(rng)
    spread, centre = rng.choice([1e-30, 1, 1, 30, 1e4, 1e12]), rng.choice([0, 0, 1e4, -1e12])
    input = strided(rng, drawing.normal(shape, dtype, spread, centre), device).requires_grad_()
    target = strided(rng, draw_target(rng, shape, options), device)
    target.requires_grad_(target.is_floating_point())
    weight = None
    if rng.random() < 0.4:
        weight = strided(rng, (torch.rand(shape[1]) + 0.5).to(drawing.float_dtype(rng)), device)
    reduction, inplace = rng.choice(["none", "sum", "mean"]), rng.random() < 0.3
    note(f"{options} {reduction=} {inplace=} {spread=} {centre=}")

    given = [exact(tensor) for tensor in (input, target, weight)]
    expected = oracle.cross_entropy(*given, reduction=reduction, **options)
    logits = input.clone() if inplace else input
    loss = torchops.cross_entropy(
        logits, target, weight, reduction=reduction, inplace_backward=inplace, **options
    )
    if expected.isnan().any():  # a mean over nothing
        assert loss == 0
        assert not torch.autograd.grad(loss, input)[0].any()
        return
    # A cap's rounding moves the logits, and z_loss squares them.
    reach = min(largest(input) * abs(options.get("logit_scale", 1)), options.get("softcap", 1e99))
    slack = 1 + (reach if "softcap" in options else 0)
    rows = math.prod(shape) // shape[1] if reduction == "sum" else 1
    assert_near(loss, expected, (expected.abs() + rows) * slack)

    upstream = drawing.upstream_for(rng, loss)
    count = 2 if target.requires_grad else 1
    gradients = torch.autograd.grad(loss, [input, target][:count], upstream)
    slopes = torch.autograd.grad(expected, given[:count], exact(upstream))
    scale = largest(upstream) * slack * (1 + options.get("z_loss", 0) * (reach + 10))
    computed_in = torch.promote_types(dtype, torch.float32)
    # The oracle's logsumexp, which only z_loss uses, rounds at the size of the logits.
    oracle_units = reach if dtype == torch.float64 else reach * 2**-29
    assert_near(gradients[0], slopes[0], scale, 128 + oracle_units * ("z_loss" in options))
    if target.requires_grad:
        coarser = torch.float32 if target.dtype != torch.float64 else computed_in
        assert_near(gradients[1], slopes[1], scale + largest(slopes[1]), computed_in=coarser)


@for_random_cases(40)
def test_a_row_of_extreme_values_changes_no_other(device, rng):
    dtype, shape, options = drawing.float_dtype(rng), logits_shape(rng), draw_options(rng)
    clean = drawing.normal(shape, dtype, 3)
    target = draw_target(rng, shape, options).to(device)
    spoiled = torch.rand(shape[0], 1, *shape[2:]) < 0.3
    wild = torch.where(spoiled, drawing.sprinkle(rng, clean, extreme_values(dtype), 0.7), clean)
    input = strided(rng, clean, device).requires_grad_()
    results = []
    for values in (clean, wild):
        input.detach().copy_(values)
        losses = torchops.cross_entropy(input, target, reduction="none", **options)
        (gradient,) = torch.autograd.grad(losses.sum(), input)
        results.append(torch.cat([losses.detach().unsqueeze(1), gradient], 1).cpu())
    assert torch.equal(*(result.masked_fill(spoiled, 0) for result in results))

    counted = torch.ones_like(spoiled[:, 0])
    if "ignore_index" in options:
        counted = target.cpu() != options["ignore_index"]
    assert results[1][:, 0][wild.isnan().any(1) & counted].isnan().all()
    assert not results[1].movedim(1, -1)[~counted].any()


@pytest.mark.unemulated
@for_random_cases(30)
def test_a_stray_label_anywhere_is_an_index_error(device, rng):
    if device != "cpu":
        pytest.skip("on CUDA it is a device-side assertion")
    shape = [max(size, 1) for size in logits_shape(rng)]
    labels = torch.randint(shape[1], [shape[0], *shape[2:]])
    stray = rng.choice([-1, shape[1], 2**31, 2**32, 2**63 - 1, -(2**63)])
    labels.view(-1)[rng.randrange(labels.numel())] = stray
    input = strided(rng, drawing.normal(shape, drawing.float_dtype(rng)), device)
    with pytest.raises(IndexError, match=f"target {stray} is out of range"):
        torchops.cross_entropy(input, strided(rng, labels, device), torch.rand(shape[1]))
