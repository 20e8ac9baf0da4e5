"""Modules with parameters train under DistributedDataParallel as they do in one process."""

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import torchops

pytestmark = pytest.mark.unemulated
BATCH, STEPS = 6, 3


class CentreLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.centres = nn.Parameter(torch.randn(3, 3))

    def forward(self, features, labels):
        return (features.movedim(1, -1) - self.centres[labels]).square().mean()


class Model(nn.Module):
    def __init__(self, make_head, loss):
        super().__init__()
        self.body, self.head, self.loss = nn.Conv2d(3, 3, 1), make_head(), loss

    def forward(self, image, labels):
        return self.loss(self.head, self.body(image), image, labels)


MODELS = {
    "ScaledCriterion": (
        lambda: torchops.ScaledCriterion(CentreLoss(), 0.3, param_grad_scale=2.0),
        lambda head, features, image, labels: head(features, labels),
    ),
    "DenseCRF": (
        lambda: torchops.DenseCRF(3, iterations=2, sigma_spatial=3.0, sigma_color=0.5),
        lambda head, features, image, labels: torchops.cross_entropy(head(features, image), labels),
    ),
    "BilateralFilter": (
        lambda: torchops.BilateralFilter(2.0, 0.5, learnable=True),
        lambda head, features, image, labels: (head(features, image) - image).square().mean(),
    ),
    "LinearCrossEntropyLoss": (
        lambda: torchops.LinearCrossEntropyLoss(3, 3, bias=True, chunk_size=16),
        lambda head, features, image, labels: head(features.movedim(1, -1), labels),
    ),
}


def train(rank, name, size, steps=STEPS):
    """A size of None trains on the whole batch, without DistributedDataParallel."""
    torch.manual_seed(0)
    model = Model(*MODELS[name]).double()
    wrapped = model if size is None else DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(steps):
        optimizer.zero_grad()
        # Two passes, so that the gradients accumulate and buffers are broadcast in between.
        for _ in range(2):
            batch = torch.rand(BATCH, 3, 5, 6).double(), torch.randint(3, (BATCH, 5, 6))
            wrapped(*(tensor[rank :: size or 1] for tensor in batch)).backward()
        optimizer.step()
    return {name: parameter.detach() for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("name", MODELS)
def test_the_result_is_that_of_one_process(ranks_of_size, name, size):
    start, expected = train(0, name, None, steps=0), train(0, name, None)
    assert any(key.startswith("head.") for key in start)
    assert not any(torch.equal(start[key], expected[key]) for key in start)
    for parameters in ranks_of_size(size).run(train, name, size):
        assert_close(parameters, expected, rtol=1e-9, atol=1e-9)
