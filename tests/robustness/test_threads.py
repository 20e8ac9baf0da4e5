"""Concurrent calls give what one thread gives, which the other tests compare with oracles."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torchops
from tests.lattice.oracles import plain_filter
from tests.robustness.workloads import Workloads, assert_same

pytestmark = pytest.mark.unemulated

THREADS = 8


def at_once(task):
    """The results of task(0) .. task(7), each on a thread of its own."""
    start = threading.Barrier(THREADS)

    def run(index):
        start.wait()
        return task(index)

    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(run, range(THREADS)))


def test_eight_threads_run_every_kernel_at_once(device):
    workloads = [Workloads(seed, 40 + 5 * seed, device) for seed in range(THREADS)]
    expected = [workload.run_all() for workload in workloads]
    for index, results in enumerate(at_once(lambda index: workloads[index].run_all())):
        assert_same(results, expected[index])


def test_eight_threads_share_one_lattice_and_its_gradient(device):
    pos = torch.randn(1, 3, 3000, dtype=torch.float64, device=device, requires_grad=True)
    data = [torch.randn(1, 1 + 3 * index, 3000).to(pos) for index in range(THREADS)]
    lattice, rounds = torchops.Lattice(pos), 5

    def task(index):
        outputs = [lattice.filter(data[index], index % 2 == 0) for _ in range(rounds)]
        for output in outputs:
            output.square().sum().backward()
        return outputs

    results = at_once(task)
    expected = [plain_filter(data[index], pos, index % 2 == 0) for index in range(THREADS)]
    assert_close(results, [[output] * rounds for output in expected])
    total = rounds * sum(output.square().sum() for output in expected)
    assert_close(pos.grad, torch.autograd.grad(total, pos)[0])


def test_one_threads_error_stays_its_own(device):
    if device != "cpu":
        pytest.skip("on CUDA a stray label is a device-side assertion")
    workloads = Workloads()
    expected = workloads.loss_planes()

    def task(index):
        for _ in range(20):
            if index % 2:
                with pytest.raises(IndexError, match=f"target {-index} is"):
                    torchops.cross_entropy(workloads.planes, torch.full((2, 72, 72), -index))
            else:
                assert_close(workloads.loss_planes(), expected, rtol=0, atol=0)

    at_once(task)


class SlowCentres(nn.Module):
    """Gives other threads the time to enter while it runs."""

    def __init__(self):
        super().__init__()
        self.centre = nn.Parameter(torch.ones(3))

    def forward(self, features):
        threading.Event().wait(0.002)
        return (features * self.centre).sum()


def test_eight_threads_share_a_criterion_with_parameters():
    inner = SlowCentres()
    centre = inner.centre
    wrappers = [torchops.ScaledCriterion(inner, 0.5) for _ in range(2)]
    at_once(lambda index: wrappers[index % 2](torch.ones(3)).backward())
    assert inner.centre is centre
    assert centre.grad.tolist() == [0.5 * THREADS] * 3
    assert copy.deepcopy(wrappers[0])(torch.ones(3)) == 3
