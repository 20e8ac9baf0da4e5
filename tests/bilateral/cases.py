"""The guided filters' rows in the table of autograd tests."""

import torch

import torchops
from tests.autograd_case import Case
from tests.lattice.cases import every_third_masked, random


def with_sigmas(*shapes, spatial, color):
    return lambda: [*random(*shapes)(), *(torch.tensor(s).double() for s in (spatial, color))]


def by_default(image, sigma_spatial, sigma_color):
    return torchops.bilateral_filter(image, sigma_spatial=sigma_spatial, sigma_color=sigma_color)


def guided_by_item(data, guide, sigma_spatial, sigma_color):
    sigmas = {"sigma_spatial": sigma_spatial, "sigma_color": sigma_color}
    return torchops.bilateral_filter(data, guide, **sigmas, mask=every_third_masked(data))


def on_the_lattice(image, sigma_spatial, sigma_color):
    sigmas = {"sigma_spatial": sigma_spatial, "sigma_color": sigma_color}
    return torchops.bilateral_filter(image, **sigmas, method="lattice", pos_grad="exact")


def upsample(data, guide, sigma_spatial, sigma_color):
    sigmas = {"sigma_spatial": sigma_spatial, "sigma_color": sigma_color}
    return torchops.bilateral_upsample(data, guide, **sigmas, mask=every_third_masked(data))


CASES = [
    Case("bilateral", by_default, with_sigmas((1, 2, 3, 4), spatial=[1.0, 2.0], color=1.25)),
    Case(
        "bilateral-guided-by-item",
        guided_by_item,
        with_sigmas((2, 2, 6), (1, 2, 6), spatial=[[1.0], [2.5]], color=[1.5, 1.0]),
    ),
    Case(
        "bilateral-lattice",
        on_the_lattice,
        with_sigmas((1, 2, 3, 4), spatial=[1.5, 2.0], color=1.25),
    ),
    Case("upsample", upsample, with_sigmas((2, 2, 3), (1, 1, 7), spatial=2.0, color=1.5)),
]
