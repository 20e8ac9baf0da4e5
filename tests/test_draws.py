"""On a GPU the tests draw the CPU's numbers. The meta device stands in for one."""

import pytest
import torch

from tests.draws import draw_on_the_cpu
from tests.robustness.isolation import run_alone


def test_a_gpu_draws_the_cpus_numbers(device):
    if device == "cpu":
        pytest.skip("needs a GPU")

    def draws(device):
        torch.manual_seed(0)
        first = torch.randn(2, 20, device=device)
        return first, torch.rand_like(first.T), torch.randint(3, 9, (5,), device=device)

    torch.testing.assert_close(draws(device), draws("cpu"), rtol=0, atol=0, check_device=False)


def check_the_meta_device():
    def state_after_drawing(device):
        torch.manual_seed(0)
        torch.empty(2, 20, device=device).normal_(1, 2).T.uniform_().random_(3, 9)
        return torch.get_rng_state()

    assert not torch.equal(state_after_drawing("meta"), state_after_drawing("cpu"))
    _library = draw_on_the_cpu("Meta")
    assert torch.equal(state_after_drawing("meta"), state_after_drawing("cpu"))


def test_another_device_takes_its_numbers_from_the_cpus_generator():
    run_alone(check_the_meta_device)
