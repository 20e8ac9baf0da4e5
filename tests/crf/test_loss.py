import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import torchops
from tests.crf.oracles import gaussian_matrix, image_positions, lattice_matrix, matrix_loss
from tests.direct.oracles import window_matrix


def smooth_scene(device, size):
    coarse = torch.randn(2, 6, 4, 4, device=device)
    logits, colors = F.interpolate(coarse, size, mode="bicubic").split(3, dim=1)
    return logits * 3, (colors * 20 + 128).byte()


@pytest.mark.parametrize("method", ["auto", "lattice"])
def test_it_follows_its_definition(device, method):
    logits, image = smooth_scene(device, 20)
    pos = image_positions(image, 6, 15)
    kernel = lattice_matrix(pos) if method == "lattice" else window_matrix(image, 6, 15)
    actual = torchops.dense_crf_loss(logits.double(), image, sigma_spatial=6, method=method)
    assert_close(actual, matrix_loss(logits, kernel))
    tolerance = 0.06 if method == "lattice" else 0.005
    assert_close(actual, matrix_loss(logits, gaussian_matrix(pos)), rtol=tolerance, atol=0)


def test_its_range(device):
    image = torch.randint(256, (1, 3, 9, 9), device=device).byte()
    one_label = torch.tensor([0, -math.inf, -math.inf], device=device).view(1, 3, 1, 1)
    assert torchops.dense_crf_loss(one_label.expand(1, 3, 9, 9), image) == 0
    undecided = torch.zeros(1, 1, 9, 9, device=device)
    assert float(torchops.dense_crf_loss(undecided, image)) == pytest.approx(0.5)


@pytest.mark.parametrize("masked", [False, True])
def test_a_smaller_grid_gives_about_the_same(device, masked):
    logits, image = smooth_scene(device, 48)
    mask = (torch.arange(48, device=device) < 31).expand(2, 48, 48) if masked else None
    if masked:
        logits[..., 31:] = math.nan
    full, small = (
        torchops.dense_crf_loss(logits, image, sigma_spatial=5, mask=mask, scale_factor=factor)
        for factor in (1, 0.5)
    )
    assert_close(small, full, rtol=0.06, atol=0)


def test_an_image_without_channels_shrinks_too(device):
    logits, image = smooth_scene(device, 48)
    full, small = (
        torchops.dense_crf_loss(logits, image[:, :0], sigma_spatial=5, scale_factor=factor)
        for factor in (1, 0.5)
    )
    assert_close(small, full, rtol=0.06, atol=0)


def test_padding_changes_nothing(device):
    logits, image = smooth_scene(device, 12)
    padded = F.pad(logits, (0, 3), value=math.nan).requires_grad_()
    mask = padded[:, 0].isfinite()
    mask[1] = False
    module = pickle.loads(pickle.dumps(torchops.DenseCRFLoss(sigma_spatial=4)))
    loss = module(padded, F.pad(image, (0, 3)), mask=mask)
    assert_close(loss, torchops.dense_crf_loss(logits[:1], image[:1], sigma_spatial=4) / 2)
    (gradient,) = torch.autograd.grad(loss, padded)
    assert torch.equal(gradient != 0, mask.unsqueeze(1).expand_as(gradient))


def test_mistakes_are_named():
    logits = torch.zeros(1, 2, 4, 4)
    with pytest.raises(ValueError, match=r"sigma_color must be given.*15/255"):
        torchops.DenseCRFLoss()(logits, logits)
    with pytest.raises(ValueError, match="scale_factor must be above 0"):
        torchops.DenseCRFLoss(scale_factor=0)
