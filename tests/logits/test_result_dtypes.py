"""Which dtype each loss returns, and that it is rounded to it only once."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import torchops
from tests.logits.test_linear import peak_bytes
from torchops.compat import mxnet

HALVES = [torch.bfloat16, torch.float16]
FLOATS = [*HALVES, torch.float32, torch.float64]


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("input_dtype", FLOATS, ids=str)
def test_cross_entropy_casts_to_the_dtype_first(device, input_dtype, dtype, soft):
    logits = torch.randn(6, 9).to(device, input_dtype).requires_grad_()
    weight = torch.rand(9, device=device)
    target = torch.rand(6, 9, device=device) if soft else torch.arange(6, device=device)
    exact_target = target.double() if soft else target
    expected = F.cross_entropy(logits.to(dtype).double(), exact_target, weight.double())
    with torch.autocast(device, dtype=torch.bfloat16):
        of_module = torchops.CrossEntropyLoss(weight, dtype=dtype)(logits, target)
    actual = torchops.cross_entropy(logits, target, weight, dtype=dtype)
    assert_close([actual, of_module], [expected.to(dtype)] * 2)
    coarsest = max(torch.finfo(dtype).eps, torch.finfo(input_dtype).eps, 1e-5)
    gradients = [torch.autograd.grad(loss, logits) for loss in (actual, expected)]
    assert_close(*gradients, rtol=coarsest, atol=1e-6)


@pytest.mark.unemulated
def test_half_logits_reach_float32_without_a_copy():
    logits, labels = torch.zeros(64, 4000).bfloat16(), torch.arange(64)
    peak = peak_bytes(lambda: torchops.cross_entropy(logits, labels, dtype=torch.float32))
    assert peak < logits.nbytes / 8


@pytest.mark.parametrize("dtype", [torch.int64, "float32", float])
def test_the_dtype_must_be_a_float_one(dtype):
    with pytest.raises(TypeError, match="dtype must be None, float32"):
        torchops.cross_entropy(torch.zeros(2), torch.tensor(0), dtype=dtype)
    with pytest.raises(TypeError, match="dtype must be None, float32"):
        torchops.CrossEntropyLoss(dtype=dtype)


@pytest.mark.unemulated
@pytest.mark.parametrize(("dtype", "rows"), [(torch.bfloat16, 2100), (torch.float16, 10000)])
def test_a_long_sum_keeps_its_digits(device, dtype, rows):
    head = torchops.LinearCrossEntropyLoss(2, 1000, reduction="sum", device=device, dtype=dtype)
    features = torch.zeros(rows, 2, dtype=dtype, device=device)
    labels = torch.zeros(rows, dtype=torch.long, device=device)
    logits = features.new_zeros(rows, 1000)
    for loss in (
        head(features, labels),
        torchops.cross_entropy(logits, labels, reduction="sum", dtype=torch.float32),
    ):
        assert_close(loss, torch.tensor(rows * math.log(1000), device=device))


def test_mxnets_sum_is_rounded_once(device):
    for classes, rows in ((3, 150), (7, 131), (10, 111)):
        logits = torch.zeros(rows, classes, dtype=torch.bfloat16, device=device)
        loss = mxnet.softmax_cross_entropy(logits, torch.zeros(rows, device=device))
        assert_close(loss, logits.new_tensor([rows * math.log(classes)]), rtol=0, atol=0)
