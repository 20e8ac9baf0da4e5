"""The sharded losses in a group of one, which is all of NCCL that a single GPU can show."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import torchops
from tests.ranks import only_rank


@pytest.mark.sanitize
@pytest.mark.parametrize("label_smoothing", [0.0, 0.1])
@pytest.mark.parametrize("is_fused", [False, True])
def test_they_equal_torchs_loss(device, is_fused, label_smoothing):
    layer = [torch.randn(rows, 8, device=device, requires_grad=True) for rows in (33, 1001)]
    labels, options = (
        torch.randint(1001, (33,), device=device),
        {"label_smoothing": label_smoothing},
    )
    theirs = F.cross_entropy(F.linear(*layer), labels, **options)
    expected = theirs, torch.autograd.grad(theirs, layer)
    with only_rank(device) as group:
        for _ in range(2):  # Only a group's first call is checked by the host.
            if is_fused:
                ours = torchops.linear_cross_entropy(*layer, labels, group=group, **options)
            else:
                ours = torchops.vocab_parallel_cross_entropy(F.linear(*layer), labels, **options)
            assert_close((ours, torch.autograd.grad(ours, layer)), expected)
