import math

import pytest
import torch
from torch.testing import assert_close

import torchops


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64])
def test_probabilities(device, dtype):
    labels = torch.tensor([[2, 255, 0]], dtype=dtype, device=device)
    logits = torchops.logits_from_labels(labels, 3, confidence=0.8, ignore_index=255)
    expected = torch.tensor([[[0.1, 1 / 3, 0.8], [0.1, 1 / 3, 0.1], [0.8, 1 / 3, 0.1]]])
    assert_close(logits.exp().cpu(), expected)


def test_a_certain_binary_mask():
    logits = torchops.logits_from_labels(torch.tensor([[True, False]]), 1, confidence=1)
    assert logits.tolist() == [[[math.inf, -math.inf]]]


@pytest.mark.parametrize("label", [255, 3, -1])
def test_a_label_out_of_range(device, label):
    with pytest.raises(IndexError, match=f"labels holds {label}.*ignore_index={label}"):
        torchops.logits_from_labels(torch.tensor([[0, label]], device=device), 3)


def test_other_mistakes():
    with pytest.raises(TypeError, match="labels must have dtype"):
        torchops.logits_from_labels(torch.zeros(1, 4), 3)
    with pytest.raises(ValueError, match="confidence must be above 0"):
        torchops.logits_from_labels(torch.zeros(1, 4).long(), 3, confidence=70)
