import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests.lattice.oracles import pixel_grid, plain_filter
from torchops.compat import rloss
from torchops.lattice._geometry import gaussian_scale


# Round sigmas would put pixels on faces of the unshifted lattice, where rounding picks vertices.
def expected_filter(images, values, sigma_rgb, sigma_xy):
    grid = pixel_grid(*images.shape[2:]).flip(1).float().to(images).expand(len(images), -1, -1, -1)
    pos = torch.cat([grid / sigma_xy, images / sigma_rgb], dim=1)
    dims = pos.shape[1]
    scale = 2 ** (dims + 1) / (1 + 2**-dims) / gaussian_scale(dims)
    return (plain_filter(values, pos, offset=False) * scale).float()


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_the_filters_write_into_flat_arrays(channels):
    images, values = torch.randint(60, (2, channels, 6, 7)).float(), torch.rand(2, 4, 6, 7)
    expected = expected_filter(images, values, 15, 4.3)
    batch, single = np.zeros(values.numel(), np.float32), np.zeros(values[1].numel(), np.float32)
    rloss.bilateralfilter_batch(
        images.numpy().ravel(), values.numpy().ravel(), batch, 2, 4, 6, 7, 15, 4.3
    )
    rloss.bilateralfilter(
        images[1].numpy().ravel(), values[1].numpy().ravel(), single, 6, 7, 15, 4.3
    )
    assert_close(torch.from_numpy(batch), expected.flatten())
    assert_close(torch.from_numpy(single), expected[1].flatten())
    with pytest.raises(ValueError, match="outs must have as many values"):
        rloss.bilateralfilter_batch(images.numpy(), values.numpy(), single, 2, 4, 6, 7, 15, 4.3)
    with pytest.raises(ValueError, match="images must have N x H x W = 84 values for each"):
        rloss.bilateralfilter_batch(
            images[0, 0].numpy(), values.numpy(), batch, 2, 4, 6, 7, 15, 4.3
        )


def test_the_loss(device):
    images, regions = (
        torch.rand(2, 3, 12, 14) * 60,
        (torch.rand(2, 12, 14) > 0.2).float(),
    )
    probabilities = torch.rand(2, 4, 12, 14, device=device, requires_grad=True)
    actual = rloss.DenseCRFLoss(0.1, 15, 8.6, 0.5)(images, probabilities, regions)
    small = F.avg_pool2d(probabilities, 2) * regions[:, None, ::2, ::2].to(device)
    filtered = expected_filter(images[..., ::2, ::2].to(device), small, 15, 4.3)
    expected = (-0.1 * (small * filtered).sum() / 2).view(1)
    assert_close(actual, expected, rtol=1e-5, atol=0)
    assert_close(
        *(
            torch.autograd.grad(loss, probabilities, retain_graph=True)
            for loss in (actual, expected)
        )
    )


def test_the_loss_of_nothing():
    images, regions = torch.ones(2, 3, 4, 4), torch.ones(2, 4, 4)
    assert rloss.DenseCRFLoss(1, 15, 100, 0.5)(images[:0], images[:0], regions[:0]).tolist() == [0]
    with pytest.raises(ValueError, match=r"scale_factor=0\.1 leaves no pixel"):
        rloss.DenseCRFLoss(1, 15, 100, 0.1)(images, images, regions)


@pytest.mark.compiles
def test_the_loss_compiles_as_one_graph(device):
    images, probabilities = torch.rand(2, 2, 3, 8, 10, device=device)
    arguments = (images * 60, probabilities.requires_grad_(), torch.ones(2, 8, 10, device=device))
    loss = rloss.DenseCRFLoss(0.1, 15, 8.6, 0.5)
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    assert_close(compiled(*arguments), loss(*arguments))


IMAGES, FLAT = torch.ones(1, 3, 4, 4), np.zeros(3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: rloss.DenseCRFLoss("1", 15, 100, 1), TypeError, "weight must be a number"),
        (lambda: rloss.DenseCRFLoss(True, 15, 100, 1), TypeError, "weight.*got bool"),
        (lambda: rloss.DenseCRFLoss(torch.tensor(True), 15, 100, 1), TypeError, "weight.*bool"),
        (lambda: rloss.DenseCRFLoss(1, 15, 100, True), TypeError, "scale_factor.*got bool"),
        (lambda: rloss.bilateralfilter(FLAT, FLAT, FLAT, 1, 1, True, 9), TypeError, "got bool"),
        (lambda: rloss.DenseCRFLoss(np.nan, 15, 100, 1), ValueError, "weight must be finite"),
        (lambda: rloss.DenseCRFLoss(1, 15, 100, np.inf), ValueError, "scale_factor must be finite"),
        (
            lambda: rloss.DenseCRFLoss(1, 15, 100, 1)(IMAGES, IMAGES[:, :0], IMAGES[:, 0]),
            ValueError,
            "at least one channel",
        ),
        (
            lambda: rloss.bilateralfilter(FLAT, FLAT, FLAT, 1, 1, (15, 9), 100),
            ValueError,
            "sigmargb must have 1 value, got 2",
        ),
        (
            lambda: rloss.bilateralfilter(FLAT, FLAT, FLAT, 1, 1, 15, 0),
            ValueError,
            "sigmaxy must be positive",
        ),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
