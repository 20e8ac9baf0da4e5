"""A scaled gradient is no derivative, so each case applies two scales whose product is 1."""

import torch

import torchops
from tests.autograd_case import Case

SCALED_SQUARES = torchops.ScaledCriterion(lambda x, y: (x - y).square().sum(0), 4.0)


def normal():
    return torch.randn(3, 2, dtype=torch.float64)


def there_and_back(x):
    return torchops.ScaleGradFunction.apply(torchops.scale_grad(x, x.new_full((), -4)), -0.25).sin()


def wrapped(x, y):
    return SCALED_SQUARES(torchops.scale_grad(x, 0.25), y=torchops.scale_grad(y, 0.25))


CASES = [
    Case("scale_grad", there_and_back, lambda: (normal(),)),
    Case(
        "ScaledCriterion",
        wrapped,
        lambda: (normal(), normal()),
        {"cpu": None, "cuda": torch.float32},
    ),
]
