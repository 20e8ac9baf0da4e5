"""What a kernel's failed allocation raises. Each input is one element, expanded."""

import pytest
import torch

import torchops
from tests.robustness.isolation import run_alone
from tools import emulated_gpu

CALLS = {
    "result": lambda huge: torchops.softmax(huge, 1),
    "copy": lambda huge: torchops.cross_entropy(huge, huge),
    "direct": lambda huge: torch.ops.torchops.softmax(huge, 1, False, False),
}


@pytest.mark.parametrize("call", CALLS)
def test_running_out_of_memory_is_torchs_error(device, call):
    huge = torch.zeros(1, device=device).expand(2**30, 2**20)
    with pytest.raises(torch.OutOfMemoryError, match=rf"^{device.upper()} out of memory\. "):
        CALLS[call](huge)
    assert torchops.softmax(huge[:1, :2], 1).tolist() == [[0.5, 0.5]]


def test_another_failure_keeps_its_cause(device):
    too_large_to_count = torch.zeros(1, device=device).expand(2**42, 2**20)
    with pytest.raises(RuntimeError, match="overflow") as raised:
        torchops.softmax(too_large_to_count, 1)
    assert not isinstance(raised.value, torch.OutOfMemoryError)


def check_allocating_after_a_crash(device):
    logits, label = torch.zeros(1, 3, device=device), torch.tensor([3], device=device)
    large = logits[:, :1].expand(2**12, 2**12)  # The caching allocator must ask the device for it.
    with pytest.raises(RuntimeError, match="device-side assert"):
        torchops.cross_entropy(logits, label).item()
    with pytest.raises(RuntimeError, match="device-side assert") as raised:
        torchops.softmax(large, 1)
    assert "out of memory" not in str(raised.value)


def test_an_earlier_crash_is_not_called_out_of_memory(device):
    if device == "cpu" and not emulated_gpu.IS_LOADED:
        pytest.skip("needs a GPU or the emulator")
    run_alone(check_allocating_after_a_crash, device, TORCHOPS_EMULATOR_SPOILS="1")
