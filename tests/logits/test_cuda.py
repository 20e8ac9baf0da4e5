"""What only a real GPU can show."""

import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

import torchops
from tests.ranks import only_rank


@pytest.fixture(autouse=True)
def needs_a_gpu(device):
    if device != "cuda":
        pytest.skip("needs a GPU")


def step(logits, labels):
    loss = torchops.cross_entropy(torchops.log_softmax(logits, 1), labels, label_smoothing=0.1)
    return loss.detach(), *torch.autograd.grad(loss, logits)


@pytest.mark.parametrize("shape", [(64, 50257), (2, 21, 32, 32)], ids=str)
def test_a_graph_captures_both_directions(device, shape):
    logits = torch.randn(shape, device=device, requires_grad=True)
    labels = logits.argmin(1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # on a stream of its own, and any wait for the host raises
        captured = step(logits, labels)
    with torch.no_grad():
        logits.normal_()
    graph.replay()
    assert_close(captured, step(logits, labels), rtol=0, atol=0)


def test_a_target_on_the_cpu_raises(device):
    with pytest.raises(ValueError, match="target must be on input's device"):
        torchops.cross_entropy(torch.zeros(2, 3, device=device), torch.tensor([0, 1]))


@pytest.mark.parametrize("label", [-4, 3])
def test_a_label_out_of_range_is_a_device_side_assertion(device, label):
    # It spoils the CUDA context, so it needs a process of its own.
    program = (
        "import torch, torchops; logits = torch.zeros(1, 3).cuda();"
        f"torchops.cross_entropy(logits, torch.tensor([{label}]).cuda()).item()"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "device-side assert" in result.stderr
    assert "target_is_a_class_index" in result.stderr


def test_nccl_refuses_an_input_on_the_cpu(device):
    with only_rank(device), pytest.raises(ValueError, match="input must be on cuda"):
        torchops.vocab_parallel_cross_entropy(torch.zeros(2, 3), torch.tensor([0, 1]))
