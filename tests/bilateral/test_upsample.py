import math

import pytest
import torch
import torch.nn.functional as F
from scipy import ndimage
from skimage import data as photos
from torch.testing import assert_close

import torchops
from tests.direct.oracles import scaled, squared_distances, with_gradients
from tests.lattice.oracles import pixel_grid, relative_error


def at_samples(features, shape):
    """The mean at a third and two thirds of each sample's pixels, by matrices of hat functions."""
    for axis, coarse in enumerate(shape, start=2):
        pixels = torch.arange(features.shape[axis], device=features.device).double()
        ratio = len(pixels) / coarse
        places = [pixels[:coarse] * ratio + (ratio - 1) * share for share in (1 / 3, 2 / 3)]
        matrix = sum((1 - (pixels[:, None] - place).abs()).clamp(min=0) for place in places) / 2
        features = (features.double().movedim(axis, -1) @ matrix).movedim(-1, axis)
    return features


def by_definition(data, guide, sigma_spatial, sigma_color, mask):
    """A softmax over the known samples."""
    grid = pixel_grid(*guide.shape[2:]).to(guide.device).expand(len(guide), -1, *guide.shape[2:])
    coarse = [at_samples(features, data.shape[2:]) for features in (grid, guide)]
    squared = sum(
        squared_distances(scaled(fine, sigma), scaled(samples, sigma))
        for fine, samples, sigma in zip(
            (grid, guide), coarse, (sigma_spatial, sigma_color), strict=True
        )
    )
    squared = torch.where(mask.flatten(1)[:, None], squared, math.inf)
    squared = torch.where(squared - squared.amin(2, keepdim=True) <= 5 * math.pi, squared, math.inf)
    values = torch.where(mask[:, None], data, 0).double().flatten(2)
    return (values @ (-squared / 2).softmax(2).mT).unflatten(2, guide.shape[2:])


def upsample(data, guide, sigma_spatial=2, sigma_color=0.3, mask=None):
    sigmas = {"sigma_spatial": sigma_spatial, "sigma_color": sigma_color}
    return torchops.bilateral_upsample(data, guide, **sigmas, mask=mask)


@pytest.mark.parametrize(
    ("coarse", "fine"),
    [
        ((9,), (70,)),
        pytest.param((5, 6), (17, 24), marks=pytest.mark.sanitize),
        ((8, 9), (8, 9)),
        ((2, 3, 4), (5, 3, 9)),
    ],
    ids=str,
)
@pytest.mark.parametrize("guide_items", [1, 2])
def test_values_and_gradients(device, coarse, fine, guide_items):
    mask = torch.rand(2, *coarse, device=device) > 0.4
    data = torch.where(mask[:, None], torch.randn(2, 7, *coarse, device=device), math.nan)
    others = torch.rand(guide_items, 3, *fine), torch.rand(2, len(fine)) + 1.5, torch.tensor(0.3)
    tensors = [data, *(tensor.to(device) for tensor in others)]
    results = [
        with_gradients(lambda *t, f=f: f(*t, mask), tensors) for f in (upsample, by_definition)
    ]
    for actual, expected in zip(*results, strict=True):
        assert relative_error(actual, expected) < 1e-4


def test_samples_lie_where_torch_puts_them(device):
    ramp = torch.arange(12.0, device=device).view(1, 1, 12)
    output = upsample(ramp, torch.zeros(1, 1, 42, device=device), sigma_spatial=3)
    expected = F.interpolate(ramp, 42, mode="linear", align_corners=False)
    assert_close(output[..., 12:-12], expected[..., 12:-12], rtol=0, atol=0.01)


@pytest.mark.parametrize("sigma_color", [0.1, 1e-7])
def test_one_known_sample_fills_any_hole(device, sigma_color):
    mask = torch.zeros(2, 3, 300, dtype=torch.bool, device=device)
    mask[0, 1, 0] = True
    data = torch.where(mask[:, None], 7.0, math.nan).requires_grad_()
    output = upsample(data, torch.rand(1, 3, 3, 300, device=device), 0.5, sigma_color, mask)
    assert_close(output, torch.tensor([7.0, 0], device=device).view(2, 1, 1, 1).expand_as(output))
    for create_graph in (True, False):
        (gradient,) = torch.autograd.grad(output.sum(), data, create_graph=create_graph)
        assert_close(gradient, mask[:, None] * 900.0)


def test_integers_halves_and_channels_last(device):
    data = torch.randint(200, (2, 4, 5, 3), device=device).movedim(3, 1)
    guide = torch.randint(256, (2, 3, 9, 11), device=device).byte()
    expected = by_definition(data, guide, 2, 40, torch.ones_like(data[:, 0]).bool())
    for given, dtype in [(torch.uint8, torch.float32), (torch.bfloat16, torch.bfloat16)]:
        output = upsample(data.to(given), guide, 2, 40)
        assert output.is_contiguous(memory_format=torch.channels_last)
        assert_close(output, expected.to(dtype), rtol=max(1e-5, torch.finfo(dtype).eps), atol=1e-3)


@pytest.mark.parametrize("shape", [(0, 2, 3), (2, 0, 3), (2, 2, 0)], ids=str)
def test_empty_inputs(device, shape):
    output = upsample(torch.ones(shape, device=device), torch.rand(1, 1, 8, device=device))
    assert_close(output, torch.zeros(*shape[:2], 8, device=device))


@pytest.mark.unemulated
def test_it_beats_plain_interpolation_on_real_depth(device):
    left, _, disparity = photos.stereo_motorcycle()
    photo = torch.from_numpy(left / 255).float().permute(2, 0, 1)[None].to(device)
    truth = torch.from_numpy(disparity)[None, None].to(device)
    known = truth.isfinite() & (torch.rand_like(truth) < 0.02)
    nearest = ndimage.distance_transform_edt(~known[0, 0].cpu().numpy(), return_indices=True)[1]
    results = upsample(truth, photo, 4, 0.08, known[:, 0]), truth[0, 0][tuple(nearest)]
    ours, plain = ((result - truth)[truth.isfinite()].abs().mean() for result in results)
    assert ours < 0.8 * plain


MISTAKES = [
    ({"input": torch.ones(4, 5)}, ValueError, r"input must have shape \(B, C, \*S\)"),
    ({"guide": torch.ones(2, 3, 8, 4)}, ValueError, r"no smaller on any, got \(8, 4\)"),
    ({"guide": torch.ones(2, 8, 10)}, ValueError, "guide must have input's spatial axes"),
    ({"guide": torch.ones(2, 80, 100, 3)}, ValueError, "guide must be channel-first"),
    ({"guide": torch.ones(3, 3, 8, 10)}, ValueError, "guide must have batch size 2 or 1"),
    ({"guide": torch.full((2, 3, 8, 10), math.nan)}, ValueError, "guide must be finite"),
    ({"guide": None}, TypeError, "guide must be a torch.Tensor"),
    ({"guide": torch.ones(1, 1, 1, 1).expand(1, 1, 2**15, 2**15)}, ValueError, "too many points"),
    ({"mask": torch.ones(2, 8, 10).bool()}, ValueError, "mask must have shape.*input's"),
    ({"mask": torch.ones(2, 4, 5)}, TypeError, "mask must have dtype bool"),
    ({"sigma_spatial": 0}, ValueError, "sigma_spatial must be positive"),
    ({"sigma_color": torch.tensor(-1.0)}, ValueError, "sigma_color must be positive"),
    ({"sigma_color": 1e-20}, ValueError, "is a sigma too small"),
]


@pytest.mark.parametrize(("changes", "error", "message"), MISTAKES)
def test_mistakes_are_named(changes, error, message):
    arguments = {"input": torch.ones(2, 1, 4, 5), "guide": torch.ones(2, 3, 8, 10)}
    with pytest.raises(error, match=message):
        torchops.bilateral_upsample(**arguments | {"sigma_spatial": 1, "sigma_color": 1} | changes)
