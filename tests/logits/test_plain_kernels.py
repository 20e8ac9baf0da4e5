"""The plain-torch kernels, which serve devices such as MPS, standing in for the native ones."""

import contextlib
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import torchops
from tests.logits.layouts import Layout, classes_last
from tests.logits.test_cross_entropy import (
    EVERY_OPTION,
    check_against_oracle,
    random_labels,
    random_probabilities,
)
from torchops import _native
from torchops._harness.operator import OPERATORS

LAYOUT = Layout("", (2, 5, 3, 4), classes_last)


@contextlib.contextmanager
def plain_kernels():
    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(_native, "serves", return_value=False))
        for name, operator in OPERATORS.items():
            if name.startswith(("softmax", "cross_entropy", "shard_", "token_scores_", "kl_div_")):
                patches.enter_context(
                    mock.patch.object(operator, "overload", operator._run_reference)
                )
        yield


@pytest.fixture(autouse=True)
def no_native_kernel_runs():
    with plain_kernels(), torch.profiler.profile() as profile:
        yield
    assert not [event.name for event in profile.events() if event.name.startswith("torchops::")]


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_cross_entropy(reduction, dtype):
    for target in (random_labels(LAYOUT.shape), random_probabilities(LAYOUT.shape, dtype)):
        check_against_oracle("cpu", LAYOUT, dtype, target, reduction=reduction)
        check_against_oracle(
            "cpu", LAYOUT, dtype, target, True, reduction=reduction, **EVERY_OPTION
        )


def test_overwriting_and_softmax():
    leaf, labels = torch.randn(4, 3, requires_grad=True), torch.tensor([0, 2, 1, 1])
    ours = torchops.cross_entropy(torchops.softmax(leaf, 0) * 3, labels, inplace_backward=True)
    theirs = torch.nn.functional.cross_entropy(leaf.softmax(0) * 3, labels)
    assert_close(*((loss, torch.autograd.grad(loss, leaf)) for loss in (ours, theirs)))


def test_a_label_out_of_range_raises():
    with pytest.raises(IndexError, match="target 3 is out of range"):
        torchops.cross_entropy(torch.zeros(2, 3), torch.tensor([-100, 3]))
