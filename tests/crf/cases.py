"""The CRF's rows in the table of autograd tests."""

import torch

import torchops
from tests.autograd_case import Case
from tests.lattice.cases import every_third_masked, random


def numbers(*values):
    return [torch.tensor(value, dtype=torch.float64) for value in values]


def dense_crf(logits, image, weight, sigma_spatial, sigma_color, smooth_weight, smooth_sigma):
    return torchops.dense_crf(
        logits,
        image,
        iterations=2,
        sigma_spatial=sigma_spatial,
        sigma_color=sigma_color,
        weight=weight,
        smooth_sigma=smooth_sigma,
        smooth_weight=smooth_weight,
    )


def binary_mean_field(logits, pos, compatibility):
    mask = every_third_masked(logits)
    return torchops.mean_field(logits, [(pos, compatibility)], iterations=2, mask=mask)


def loss(logits, image, sigma_spatial):
    return torchops.dense_crf_loss(logits, image, sigma_spatial=sigma_spatial, sigma_color=1.5)


CASES = [
    Case(
        "dense-crf",
        dense_crf,
        lambda: random((1, 3, 2, 3), (1, 1, 2, 3), (3, 3))() + numbers(1.5, 1.5, 0.75, 1.0),
    ),
    Case("mean-field-binary-masked", binary_mean_field, random((2, 1, 5), (2, 2, 5), (2,))),
    Case(
        "dense-crf-loss",
        loss,
        lambda: random((2, 3, 2, 3), (2, 1, 2, 3))() + numbers(1.5),
        autocast_dtype=torch.float32,
    ),
]
