"""Operators that wait for the device are kept out of the CUDA graphs that the compiler captures."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import torchops
from tests.robustness.workloads import Workloads


@pytest.fixture(autouse=True)
def needs_a_gpu(device):
    if device != "cuda":
        pytest.skip("needs a GPU")


class WaitRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.waited = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace != "torchops":
            return operator(*args, **(kwargs or {}))
        with torch.profiler.profile() as profiler:
            result = operator(*args, **(kwargs or {}))
        waits = any(event.name == "cudaStreamSynchronize" for event in profiler.events())
        self.waited[operator] = self.waited.get(operator, False) or waits
        return result


def test_exactly_the_operators_that_wait_are_tagged(device):
    workloads = Workloads(side=16, device=device)
    with WaitRecorder() as recorder:
        workloads.run_all()
    tagged = {op: torch.Tag.cudagraph_unsafe in op.tags for op in recorder.waited}
    assert recorder.waited == tagged
    assert set(tagged.values()) == {False, True}


@pytest.mark.slow
@pytest.mark.parametrize("learns", [False, True])
def test_a_crf_compiles_to_cuda_graphs(device, learns):
    def step(logits, image):
        return torchops.dense_crf(logits * 2, image, iterations=2).exp()

    torch.compiler.reset()
    compiled = torch.compile(step, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):  # It warms up, records, and then replays.
        logits = torch.randn(1, 3, 12, 12, device=device, requires_grad=learns)
        image = torch.randint(9, (1, 3, 12, 12), device=device).byte()
        results = [function(logits, image) for function in (compiled, step)]
        if learns:
            results = [(q, *torch.autograd.grad(q[:, 0].sum(), logits)) for q in results]
        assert_close(*results, rtol=1e-3, atol=1e-4)
