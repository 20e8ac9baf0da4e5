import collections

import pytest
import torch
import torch.nn.functional as F

from torchops import ScaledCriterion


@pytest.mark.parametrize(
    "wrap", [lambda x: collections.UserDict({0: x}), lambda x: collections.deque([x], maxlen=4)]
)
def test_tensors_are_found_in_other_containers(wrap):
    input = torch.ones((), requires_grad=True)
    container = wrap(input)
    ScaledCriterion(lambda given: 3 * given[0], 0.5)(container).backward()
    assert input.grad == 1.5
    assert container[0] is input


def test_a_sparse_input():
    input = torch.eye(2, requires_grad=True)
    ScaledCriterion(torch.sparse.sum, 0.5)(input.to_sparse()).backward()
    assert input.grad.tolist() == [[0.5, 0], [0, 0.5]]


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.compiles)])
def test_a_tensor_given_twice_stays_one_tensor(compiled):
    criterion = ScaledCriterion(lambda a, b: a * b if a is b else a + 0, 0.5)
    if compiled:
        criterion = torch.compile(criterion, backend="aot_eager", fullgraph=True)
    input = torch.tensor(3.0, requires_grad=True)
    loss = criterion(input, b=input)
    loss.backward()
    assert (loss, input.grad) == (9, 3)


def test_scales_set_in_inference_mode_can_be_set_again():
    with torch.inference_mode():
        criterion = ScaledCriterion(F.mse_loss, 2.0, param_grad_scale=1.0)
    criterion.grad_scale = criterion.param_grad_scale = 0.25
    input = torch.ones((), requires_grad=True)
    criterion(input, torch.zeros(())).backward()
    assert input.grad == 0.5
