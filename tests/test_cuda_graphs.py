"""Operators that wait for the device are kept out of the CUDA graphs that the compiler captures."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import torchops
from tests.every_operator import declared_operators, run_every_operator
from tools import emulated_gpu
from torchops._harness import modes


class Recorder(TorchDispatchMode):
    """Which of our operators ran, also inside others, and with `profiles` whether each waited."""

    def __init__(self, device, profiles):
        super().__init__()
        self.keys = torch.DispatchKeySet(getattr(torch.DispatchKey, device.upper()))
        self.profiles, self.waited = profiles, {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace != "torchops":
            return operator(*args, **(kwargs or {}))
        self.waited.setdefault(operator, False)
        if not self.profiles:
            with self:
                return operator.redispatch(self.keys, *args)
        with torch.profiler.profile() as profiler:
            result = operator(*args)
        self.waited[operator] |= any(e.name == "cudaStreamSynchronize" for e in profiler.events())
        return result


@pytest.mark.sanitize
def test_the_sanitizers_see_every_native_operator(device):
    with Recorder(device, profiles=False) as recorder:
        run_every_operator(device)
    assert {op.overload for op in declared_operators() if op.has_kernels} <= set(recorder.waited)


def test_exactly_the_operators_that_wait_are_tagged(device, monkeypatch):
    def run():
        run_every_operator(device)
        # In a graph, operators that are made of others stay whole, and some checks are operators.
        with monkeypatch.context() as patch:
            patch.setattr(modes, "is_fx_traced", lambda: True)
            run_every_operator(device)

    if emulated_gpu.IS_LOADED:
        waited = emulated_gpu.count(run).waited
    elif device == "cuda":
        with Recorder(device, profiles=True) as recorder:
            run()
        waited = recorder.waited
    else:
        pytest.skip("needs a GPU or the emulator")
    tagged = {
        op.overload: torch.Tag.cudagraph_unsafe in op.overload.tags for op in declared_operators()
    }
    assert waited == {operator: tagged[operator] for operator in waited}
    if emulated_gpu.IS_LOADED:  # The profiler does not look inside an operator.
        unproven = {op.name() for op in tagged if op not in waited and not tagged[op]}
        assert unproven == {"torchops::overwriting_cross_entropy"}  # It never enters a graph.


@pytest.mark.slow
@pytest.mark.parametrize("learns", [False, True])
def test_a_crf_compiles_to_cuda_graphs(device, learns):
    if device != "cuda":
        pytest.skip("needs a GPU")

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
