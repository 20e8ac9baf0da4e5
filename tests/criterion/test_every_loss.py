"""ScaledCriterion around each loss in torch.nn."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torchops

pytestmark = pytest.mark.unemulated


def scores():
    return torch.randn(4, 5)


def probabilities():
    return scores().softmax(1)


def labels():
    return torch.tensor([1, 0, 4, 2])


def signs(*shape):
    return torch.randint(2, shape) * 2 - 1


def ctc_inputs():
    lengths = torch.tensor([6, 5]), torch.tensor([3, 2])
    return torch.randn(6, 2, 5).log_softmax(2), torch.tensor([[1, 2, 3], [4, 1, 0]]), *lengths


# Each loss's inputs, and the arguments that make it.
SAMPLES = {
    "AdaptiveLogSoftmaxWithLoss": (lambda: (scores(), labels()), 5, 5, [2], 2.0),
    "BCELoss": (lambda: (probabilities(), probabilities()),),
    "BCEWithLogitsLoss": (lambda: (scores(), probabilities()),),
    "CTCLoss": (ctc_inputs,),
    "CosineEmbeddingLoss": (lambda: (scores(), scores(), signs(4)),),
    "CrossEntropyLoss": (lambda: (scores(), labels()),),
    "GaussianNLLLoss": (lambda: (scores(), scores(), probabilities()),),
    "HingeEmbeddingLoss": (lambda: (scores(), signs(4, 5)),),
    "HuberLoss": (lambda: (scores(), scores()),),
    "KLDivLoss": (lambda: (probabilities().log(), probabilities()), None, None, "batchmean"),
    "L1Loss": (lambda: (scores(), scores()),),
    "LinearCrossEntropyLoss": (lambda: (scores(), labels()), 5, 5),
    "MSELoss": (lambda: (scores(), scores()),),
    "MarginRankingLoss": (lambda: (scores(), scores(), signs(4, 5)),),
    "MultiLabelMarginLoss": (lambda: (scores(), torch.tensor([[3, 0, -1, 0, 0]] * 4)),),
    "MultiLabelSoftMarginLoss": (lambda: (scores(), probabilities()),),
    "MultiMarginLoss": (lambda: (scores(), labels()),),
    "NLLLoss": (lambda: (probabilities().log(), labels()),),
    "PoissonNLLLoss": (lambda: (scores(), probabilities()),),
    "SmoothL1Loss": (lambda: (scores(), scores()),),
    "SoftMarginLoss": (lambda: (scores(), signs(4, 5)),),
    "TripletMarginLoss": (lambda: (scores(), scores(), scores()),),
    "TripletMarginWithDistanceLoss": (lambda: (scores(), scores(), scores()),),
}


@pytest.mark.parametrize("name", [name for name in dir(nn) if name.endswith("Loss")])
def test_the_value_stays_and_the_gradients_scale(device, name):
    if name not in SAMPLES:
        pytest.skip(f"{name} is newer than these tests")
    make_inputs, *arguments = SAMPLES[name]
    plain = getattr(nn, name)(*arguments).to(device)
    scales = {"grad_scale": -0.3, "param_grad_scale": 7 if list(plain.parameters()) else None}
    wrapped = torchops.ScaledCriterion(copy.deepcopy(plain), **scales).to(device)
    inputs = [x.to(device).requires_grad_(x.is_floating_point()) for x in make_inputs()]
    differentiable = [x for x in inputs if x.requires_grad]

    def run(criterion):
        result = criterion(*inputs)
        loss = result.loss if isinstance(result, tuple) else result
        return result, torch.autograd.grad(loss, [*differentiable, *criterion.parameters()])

    (expected, gradients), (actual, scaled) = run(plain), run(wrapped)
    assert type(actual) is type(expected)
    assert_close(actual, expected, rtol=0, atol=0)
    factors = [-0.3] * len(differentiable) + [7] * len(list(plain.parameters()))
    assert gradients[0].any()
    assert_close(scaled, [g * factor for g, factor in zip(gradients, factors, strict=True)])
