"""Rows with gaps between them, which keep a GPU's matrix products aligned at any vocabulary."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import torchops
from torchops.logits import _linear_chunks, _linear_products


@pytest.mark.sanitize
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize(("classes", "gap"), [(1, 7), (21, 3), (64, 1), (64, 64), (2051, 61)])
def test_the_gaps_are_neither_read_nor_written(device, classes, gap, inplace):
    leaf = torch.randn(37, classes, device=device, requires_grad=True)
    padded = F.pad(leaf, (0, gap), value=torch.nan)
    labels = torch.randint(-1, classes, (37,), device=device)
    options = {"ignore_index": -1, "label_smoothing": 0.1}
    ours = torchops.cross_entropy(padded[:, :classes], labels, inplace_backward=inplace, **options)
    theirs = F.cross_entropy(leaf, labels, **options)
    assert_close(*((loss, torch.autograd.grad(loss, leaf)) for loss in (ours, theirs)))
    assert padded[:, classes:].isnan().all()


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("classes", [5, 129, 1001])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_linear_loss_in_padded_rows(device, monkeypatch, dtype, classes, soft):
    monkeypatch.setattr(_linear_chunks, "_zeroes_first", lambda gradient: False)
    monkeypatch.setattr(_linear_products, "_aligns", lambda weight: True)
    shapes = (21, 16), (classes, 16), (classes,)
    inputs = [(torch.randn(shape) / 2).to(device, dtype).requires_grad_() for shape in shapes]
    target = torch.rand(21, classes).softmax(1) if soft else torch.randint(classes, (21,))
    target = target.to(device)
    ours = torchops.linear_cross_entropy(*inputs[:2], target, linear_bias=inputs[2], chunk_size=10)
    theirs = F.cross_entropy(F.linear(*(tensor.float() for tensor in inputs)), target)
    results = [(loss, *torch.autograd.grad(loss, inputs)) for loss in (ours, theirs)]
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() <= max(torch.finfo(dtype).eps, 1e-5) * expected.norm()
