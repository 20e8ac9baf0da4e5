"""linear_kl_div against torch's linear layer and kl_div, in float64."""

import contextlib
import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import torchops
from tests.logits import test_linear
from tests.logits.test_linear import (  # noqa: F401
    ignoring,
    multiplying,
    peak_bytes,
    relative_errors,
)
from tests.logits.test_plain_kernels import plain_kernels
from torchops.logits import _linear_products

TEACHER = ("teacher_input", "teacher_weight", "teacher_bias")


def unfused(input, linear_weight, linear_bias, temperature=1, mask=None, reduction="mean", **rest):
    student = F.linear(input, linear_weight, linear_bias) / temperature
    teacher = F.linear(*(rest[name] for name in TEACHER)) / temperature
    terms = F.kl_div(
        *(t.log_softmax(-1) for t in (student, teacher)), reduction="none", log_target=True
    )
    mask = torch.ones_like(input[..., 0], dtype=torch.bool) if mask is None else mask
    losses = terms.sum(-1) * mask
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / mask.sum()}[reduction]


def problem(device, rows=(3, 7), features=6, classes=19, dtype=torch.float64, teacher_dtype=None):
    tensors = test_linear.problem(device, rows, features, classes, dtype)
    teacher = test_linear.problem(device, rows, features + 3, classes, teacher_dtype or dtype)
    tensors["mask"] = tensors.pop("target") != -100
    return tensors | dict(zip(TEACHER, teacher.values(), strict=False))


def results(tensors, loss=torchops.linear_kl_div, **options):
    return test_linear.value_and_gradients(loss, tensors, TEACHER, **options)


def exact(tensors, **options):
    doubles = {name: t.double() if t.is_floating_point() else t for name, t in tensors.items()}
    return results(doubles, unfused, **options)


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_values_and_gradients(device, ignoring, reduction, plain):  # noqa: F811
    masked = problem(device)
    for tensors in (masked, {name: t for name, t in masked.items() if name != "mask"}):
        for options in ({}, {"temperature": 2.5, "chunk_size": 4}):
            with plain_kernels() if plain else contextlib.nullcontext():
                actual = results(tensors, reduction=reduction, **options)
            assert_close(actual, exact(tensors, reduction=reduction, **options))


@pytest.mark.sanitize
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("classes", [2, 64, 1027, 4099])
@pytest.mark.parametrize(
    "dtypes",
    [
        (torch.float32, torch.float32),
        (torch.bfloat16, torch.bfloat16),
        (torch.float16, torch.float32),
        (torch.float32, torch.bfloat16),
    ],
    ids=str,
)
def test_long_rows_of_any_two_dtypes(device, monkeypatch, dtypes, classes, padded):
    monkeypatch.setattr(_linear_products, "_aligns", lambda weight: padded)
    tensors = problem(device, (7,), 6, classes, *dtypes)
    actual = results(tensors, reduction="none", chunk_size=4)
    assert (actual["value"].dtype, actual["input"].dtype) == (torch.float32, dtypes[0])
    tolerance = max(1e-5, *(2 * torch.finfo(dtype).eps for dtype in dtypes))
    assert max(relative_errors(actual, exact(tensors, reduction="none")).values()) < tolerance


@pytest.mark.parametrize("scale", [1e-9, 2.0**20])
def test_float16_autocast_stays_in_range(device, multiplying, scale):  # noqa: F811
    tensors, options = problem(device, dtype=torch.float32), {"scale": scale, "reduction": "none"}
    with torch.autocast(device, dtype=torch.float16):
        actual = results(tensors, **options)
    assert max(relative_errors(actual, exact(tensors, **options)).values()) < 2e-3


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize(
    ("student", "teacher", "loss", "gradient"),
    [
        ([1e8, 1e8], [-math.inf, 1e8], math.log(2), [0.5, -0.5]),
        ([-math.inf, 3.0], [-math.inf, 0.0], 0, [0, 0]),
        ([-math.inf, 3.0], [0.0, 0.0], math.inf, [-0.5, 0.5]),
        ([0.3, 2.0, -1.0], [0.3, 2.0, -1.0], 0, [0, 0, 0]),
    ],
)
def test_large_and_forbidden_logits(device, student, teacher, loss, gradient, create_graph):
    student, teacher = (
        torch.tensor(t, device=device, requires_grad=True) for t in (student, teacher)
    )
    layer = student.new_zeros(1), student.new_zeros(len(student), 1)
    actual = torchops.linear_kl_div(*layer, *layer, linear_bias=student, teacher_bias=teacher)
    of_student, of_teacher = torch.autograd.grad(
        actual, [student, teacher], create_graph=create_graph, allow_unused=True
    )
    assert (actual.item(), *of_student.tolist()) == pytest.approx((loss, *gradient), abs=3e-7)
    assert of_teacher is None


def test_what_a_masked_row_holds_changes_nothing(device, ignoring):  # noqa: F811
    tensors = problem(device)
    expected = exact(tensors)
    for name in ("input", "teacher_input"):
        tensors[name][~tensors["mask"]] = math.nan
    assert_close(results(tensors), expected)


@pytest.mark.parametrize("rows", [0, 5])
def test_a_mean_over_nothing_is_zero(device, ignoring, rows):  # noqa: F811
    tensors = problem(device, (rows,))
    tensors["mask"].fill_(False)
    for result in results(tensors).values():
        assert_close(result, torch.zeros_like(result))


@pytest.mark.unemulated
def test_memory_is_the_gradients_and_two_chunks():
    rows, features, classes, chunk_size = 1024, 64, 4000, 32
    tensors = problem("cpu", (rows,), features, classes, torch.float32)
    gradients, chunk = 4 * (rows + classes) * features, 4 * chunk_size * classes
    peak = peak_bytes(lambda: results(tensors, chunk_size=chunk_size))
    assert gradients < peak < gradients + 2.25 * chunk


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"input": torch.zeros(3, 5)}, ValueError, r"\(3, 5\) and \(9, 4\)"),
        ({"teacher_input": torch.zeros(3, 5)}, ValueError, r"teacher_weight \(V, H\)"),
        ({"teacher_input": torch.zeros(1, 3, 2)}, ValueError, r"each of input's, \(3,\)"),
        ({"teacher_weight": torch.zeros(8, 2)}, ValueError, "9 classes, got 8"),
        ({"teacher_weight": torch.zeros(9, 2).half()}, TypeError, "teacher_input's dtype"),
        ({"teacher_bias": torch.zeros(1)}, ValueError, r"teacher_bias must have shape \(9,\)"),
        ({"mask": torch.ones(3)}, TypeError, "mask must have dtype bool"),
        ({"mask": torch.ones(1, dtype=torch.bool)}, ValueError, r"mask must have shape \(3,\)"),
        ({"temperature": 0}, ValueError, "temperature must be positive"),
        ({"temperature": math.nan}, ValueError, "temperature must be positive"),
        ({"temperature": torch.ones(())}, TypeError, "temperature must be a number"),
        ({"reduction": "batchmean"}, ValueError, "reduction must be"),
    ],
)
def test_mistakes(change, error, message):
    tensors = {"input": torch.zeros(3, 4), "linear_weight": torch.zeros(9, 4)}
    tensors |= {"teacher_input": torch.zeros(3, 2), "teacher_weight": torch.zeros(9, 2)}
    with pytest.raises(error, match=message):
        torchops.linear_kl_div(**tensors | change)
