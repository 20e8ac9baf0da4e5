"""`bilateral_filter(method="direct")`, against dense matrices."""

import itertools
import math

import pytest
import torch
from torch.testing import assert_close

import torchops
from tests.direct.oracles import true_bilateral, window_filter, with_gradients
from tests.lattice.oracles import pixel_grid, relative_error
from torchops.direct import _reference

TOLERANCES = {torch.float32: 1e-4, torch.float64: 1e-11}


def direct(data, guide=None, **options):
    return torchops.bilateral_filter(data, guide, method="direct", **options)


def both_ways(tensors, **options):
    def call(function):
        def run(data, guide, sigma_spatial, sigma_color):
            sigmas = {"sigma_spatial": sigma_spatial, "sigma_color": sigma_color}
            return function(data, guide, **sigmas, **options)

        return with_gradients(run, tensors)

    return zip(call(direct), call(window_filter), strict=True)


# A row of several bands, a window of several runs, one wider than the image, a last axis too
# short for the lanes, four axes, and axes of one point.
GRIDS = [((700,), 2.3), ((17, 21), 2.1), ((5, 6), 40.0), ((37, 3, 2), 1.2), ((3, 4, 3, 5), 0.9)]
GRIDS += [((1, 9, 1), 1.5), ((7, 8), 0.3)]


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize(("shape", "sigma"), GRIDS, ids=str)
def test_values_and_gradients_on_any_grid(device, dtype, shape, sigma):
    sigmas = sigma * torch.linspace(1, 1.2, len(shape))
    tensors = [torch.randn(2, 2, *shape), torch.rand(2, 3, *shape), sigmas, torch.tensor(0.4)]
    for actual, expected in both_ways([tensor.to(device, dtype) for tensor in tensors]):
        assert relative_error(actual, expected) < TOLERANCES[dtype]


# On both sides of each group of channels that the kernels hold in registers.
@pytest.mark.parametrize(("channels", "guide_channels"), [(1, 1), (4, 0), (5, 4), (7, 5), (27, 9)])
@pytest.mark.parametrize("masked", [False, pytest.param(True, marks=pytest.mark.sanitize)])
def test_any_channels_with_sigmas_by_item_and_nan_under_the_mask(
    device, channels, guide_channels, masked
):
    data, guide = torch.randn(2, channels, 6, 19), torch.rand(2, guide_channels, 6, 19)
    mask = torch.rand(2, 6, 19) > 0.3 if masked else None
    if masked:
        mask[1, 2] = False
        data, guide = (torch.where(mask[:, None], values, math.nan) for values in (data, guide))
    sigmas = torch.tensor([[1.1, 1.7], [2.4, 0.7]]), torch.rand(2, guide_channels) + 0.5
    tensors = [tensor.to(device) for tensor in (data, guide, *sigmas)]
    options = {"mask": mask.to(device) if masked else None, "spacing": (1.5, 0.8)}
    for actual, expected in both_ways(tensors, **options):
        assert_close(actual, expected.float(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("shared", ["guide", "mask", "sigma"])
def test_the_batch_may_share_any_argument(device, shared):
    def batch(name):
        return 1 if name == shared else 3

    tensors = [torch.randn(3, 2, 5, 7), torch.rand(batch("guide"), 2, 5, 7)]
    tensors += [torch.rand(batch("sigma"), 1) + 1, torch.rand(batch("sigma"), 1) + 0.3]
    mask = torch.rand(batch("mask"), 5, 7, device=device) > 0.2
    for actual, expected in both_ways([t.to(device).double() for t in tensors], mask=mask):
        assert_close(actual, expected)


@pytest.mark.parametrize("sigma_color", [0.3, (0.3, 0.5, 0.2), 1e7, 1e-7])
def test_an_image_that_guides_itself_gets_both_gradients(device, sigma_color):
    def run(function):
        return with_gradients(
            lambda image, sigma: function(
                image, image, sigma_spatial=sigma, sigma_color=sigma_color
            ),
            [image, torch.tensor(1.4, device=device)],
        )

    image = torch.rand(2, 3, 9, 18, device=device)
    for actual, expected in zip(run(direct), run(window_filter), strict=True):
        assert_close(actual, expected.float(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("wanted", list(itertools.product([False, True], repeat=3))[1:], ids=str)
def test_each_choice_of_gradients_agrees_with_the_composed_backward(device, wanted):
    tensors = [torch.randn(1, 2, 6, 7), torch.rand(1, 2, 6, 7), torch.tensor([1.3, 0.4])]
    data, guide, sigmas = (
        t.to(device).requires_grad_(w) for t, w in zip(tensors, wanted, strict=True)
    )
    loss = direct(data, guide, sigma_spatial=sigmas[0], sigma_color=sigmas[1]).square().sum()
    leaves = [tensor for tensor in (data, guide, sigmas) if tensor.requires_grad]
    composed = torch.autograd.grad(loss, leaves, create_graph=True)
    assert_close(torch.autograd.grad(loss, leaves), composed, rtol=1e-4, atol=1e-5)


def test_third_derivatives(device):
    image = torch.rand(1, 2, 4, 5, dtype=torch.float64, device=device)

    def third(function):
        sigmas = image.new_tensor([1.0, 0.5]).requires_grad_()
        value = function(image, image, sigma_spatial=sigmas[0], sigma_color=sigmas[1]).sin().sum()
        for _ in range(3):
            (slopes,) = torch.autograd.grad(value, sigmas, create_graph=True)
            value = slopes.sum()
        return slopes

    assert_close(third(direct), third(window_filter))


@pytest.mark.unemulated
@pytest.mark.parametrize("sigma", [0.25, 0.39, 0.56, 0.8, 1, 1.5, 2, 3])
@pytest.mark.parametrize("noise", [0, 0.05])
def test_it_is_within_two_percent_of_the_true_filters_change(device, sigma, noise):
    grid = pixel_grid(70, 80).to(device)
    image = (
        torch.sin(grid / 9).prod(1, keepdim=True)
        + (grid[:, 1:] > 40)
        + noise * torch.randn_like(grid)
    )
    expected = true_bilateral(image, sigma, 0.3)
    actual = torchops.bilateral_filter(image, sigma_spatial=sigma, sigma_color=0.3)
    assert relative_error(actual - image, expected - image) < 0.02


@pytest.mark.parametrize("sigma_color", [1.7, (1.7, 2.3)])
@pytest.mark.parametrize("unit", [1, 2.0**-30, 2.0**30])
def test_large_guide_values_keep_their_differences(device, sigma_color, unit):
    offsets = torch.randint(8, (1, 2, 12, 12), device=device).float()
    data, sigmas = torch.randn_like(offsets), offsets.new_tensor(sigma_color)
    actual = direct(data, (offsets + 2**23) * unit, sigma_spatial=2, sigma_color=sigmas * unit)
    assert_close(actual, window_filter(data, offsets, sigma_spatial=2, sigma_color=sigmas).float())


@pytest.mark.parametrize("guide_channels", [0, 2])
def test_strides_and_halves(device, guide_channels):
    wide = torch.rand(2, 14, 11, 5, device=device).bfloat16()
    data, guide = (
        wide[:, ::2, :, :3].movedim(3, 1),
        wide[:, 1::2, :, 5 - guide_channels :].movedim(3, 1),
    )
    expected = window_filter(data, guide, sigma_spatial=1.5, sigma_color=0.5)
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        actual = direct(data.to(dtype), guide, sigma_spatial=1.5, sigma_color=0.5)
        assert actual.is_contiguous(memory_format=torch.channels_last)
        assert_close(actual, expected.to(dtype))


@pytest.mark.parametrize("shape", [(0, 2, 4, 4), (2, 0, 4, 4), (2, 2, 0, 4)], ids=str)
def test_empty_inputs(device, shape):
    data = torch.ones(shape, device=device)
    tensors = [data, data.new_ones(shape[0], 1, *shape[2:]), data.new_ones(()), data.new_ones(())]
    output, *gradients = with_gradients(
        lambda x, guide, s, c: direct(x, guide, sigma_spatial=s, sigma_color=c), tensors
    )
    assert output.shape == shape
    assert_close(gradients, [torch.zeros_like(tensor) for tensor in tensors])


def test_an_infinite_sigma_ignores_its_axis(device):
    image = torch.rand(1, 2, 5, 6, device=device)
    sigmas = [image.new_tensor([math.inf, 0.05]), image.new_tensor(math.inf)]
    output, *gradients = with_gradients(
        lambda s, c: direct(image, sigma_spatial=s, sigma_color=c), sigmas
    )
    assert_close(output, image.mean(2, keepdim=True).expand_as(image))
    assert_close(gradients, [torch.zeros_like(sigma) for sigma in sigmas])


def test_the_result_and_fixed_data_may_change_in_place_before_backward(device):
    data, guide = torch.rand(2, 1, 2, 5, 6, device=device)
    sigma = torch.tensor(1.0, device=device, requires_grad=True)
    expected = window_filter(data, guide, sigma_spatial=sigma, sigma_color=0.5).mul(2).sum()
    actual = direct(data, guide, sigma_spatial=sigma, sigma_color=0.5).mul_(2).sum()
    assert_close(*(torch.autograd.grad(loss, sigma) for loss in (actual, expected)))
    residual = data.requires_grad_() * 1
    residual += direct(residual, guide, sigma_spatial=1, sigma_color=0.5)
    assert torch.autograd.grad(residual.sum(), data)[0].sum().item() == pytest.approx(2 * 60)


@pytest.mark.parametrize("guide_channels", [0, 2])
def test_the_plain_kernels(device, guide_channels):
    data, guide = (
        torch.rand(2, count, 6, 7, device=device).double() for count in (3, guide_channels)
    )
    sigmas = torch.tensor([[1.0, 0.6], [2.0, 9.0]], device=device).double()
    mask = torch.rand(2, 6, 7, device=device) > 0.2 if guide_channels else None
    if guide_channels:
        scales = torch.cat([1 / sigmas, torch.full_like(sigmas, 2)], dim=1)
        actual = _reference.window_sum(data, guide, scales, mask, True)
    else:
        sums = [_reference.separable_sum(x, 1 / sigmas, [0, 0]) for x in (data, data * 0 + 1)]
        actual = sums[0] / sums[1]
    assert_close(
        actual, window_filter(data, guide, sigma_spatial=sigmas, sigma_color=0.5, mask=mask)
    )


# The second has more columns than one strip of a later pass.
@pytest.mark.parametrize("shape", [(70,), (3, 2, 530), (4, 3, 5, 2), (40, 9)], ids=str)
def test_without_a_guide_it_is_a_gaussian_blur(device, shape):
    tensors = [torch.randn(1, 2, *shape), torch.linspace(0.8, 3, len(shape))]
    guide = torch.empty(1, 0, *shape, device=device)
    results = [
        with_gradients(
            lambda x, s, function=function: function(x, guide, sigma_spatial=s, sigma_color=1),
            [tensor.to(device) for tensor in tensors],
        )
        for function in (direct, window_filter)
    ]
    for actual, expected in zip(*results, strict=True):
        assert relative_error(actual, expected) < 2e-5
