"""The gradients that sigmas and guides get by default where the lattice runs."""

import itertools
import math

import pytest
import torch
from skimage import data as photos
from torch.testing import assert_close

import torchops
from tests.direct.oracles import squared_distances, with_gradients
from tests.lattice.oracles import pixel_grid, plain_filter, relative_error


def on_the_lattice(data, guide, sigma_spatial, sigma_color, **options):
    sigmas = {"sigma_spatial": sigma_spatial, "sigma_color": sigma_color}
    return torchops.bilateral_filter(data, guide, **sigmas, method="lattice", **options)


def positions(guide, sigma_spatial, sigma_color):
    grid = pixel_grid(*guide.shape[2:]).to(guide.device) / sigma_spatial[..., None, None]
    return torch.cat([grid, guide / sigma_color[..., None, None]], dim=1)


def by_the_formula(data, guide, sigma_spatial, sigma_color, mask):
    """The lattice's matrix, whose entries change as the Gaussian's would."""
    pos = positions(guide, sigma_spatial, sigma_color)
    identity = torch.eye(mask[0].numel(), device=data.device).view(1, -1, *mask.shape[1:])
    matrix = (
        plain_filter(identity.expand(len(pos), -1, -1, -1), pos.detach(), mask=mask).flatten(2).mT
    )
    exponents = -squared_distances(pos, pos) / 2
    matrix = matrix * (exponents - exponents.detach()).exp()
    matrix = matrix / matrix.sum(2, keepdim=True).clamp(min=1e-30)
    return (data.flatten(2) @ matrix.mT).view(data.shape)


def problem(device, channels=2, guide_channels=2):
    tensors = [torch.randn(3, channels, 7, 9), torch.rand(3, guide_channels, 7, 9)]
    tensors += [torch.rand(3, 2) + 1, torch.rand(3, guide_channels) + 0.3]
    return [tensor.to(device).double() for tensor in tensors], torch.rand(
        3, 7, 9, device=device
    ) > 0.2


@pytest.mark.parametrize("wanted", list(itertools.product([False, True], repeat=3))[1:], ids=str)
@pytest.mark.parametrize("create_graph", [pytest.param(False, marks=pytest.mark.sanitize), True])
def test_each_choice_of_gradients_gives_the_formula(device, wanted, create_graph):
    tensors, mask = problem(device)
    leaves = [t.requires_grad_() for t, w in zip(tensors, [*wanted, wanted[2]], strict=True) if w]
    losses = [
        on_the_lattice(*tensors, mask=mask).sin().sum(),
        by_the_formula(*tensors, mask).sin().sum(),
    ]
    assert_close(*(torch.autograd.grad(loss, leaves, create_graph=create_graph) for loss in losses))


@pytest.mark.parametrize(("channels", "guide_channels"), [(1, 1), (4, 3), (35, 7)])
def test_any_channels_in_float32(device, channels, guide_channels):
    tensors, mask = problem(device, channels, guide_channels)
    actual = with_gradients(lambda *t: on_the_lattice(*t, mask=mask), [t.float() for t in tensors])
    expected = with_gradients(lambda *t: by_the_formula(*t, mask), tensors)
    for one, other in zip(actual, expected, strict=True):
        assert relative_error(one, other) < 1e-4


def test_every_order_and_mode_gives_the_formula(device):
    tensors, mask = problem(device)
    directions = [torch.randn(2, *tensor.shape).to(tensor) for tensor in tensors]

    def loss_of(function):
        def loss(steps):
            moved = [
                t + torch.tensordot(steps, d, 1) for t, d in zip(tensors, directions, strict=True)
            ]
            return function(*moved, mask=mask).sin().sum()

        return loss

    def third(loss):
        steps = origin.clone().requires_grad_()
        return torch.autograd.grad(
            torch.autograd.functional.hessian(loss, steps, True).sum(), steps
        )

    origin, ours, formula = (
        tensors[0].new_zeros(2),
        loss_of(on_the_lattice),
        loss_of(by_the_formula),
    )
    hessian = torch.autograd.functional.hessian(formula, origin)
    assert_close(
        torch.func.jacfwd(ours)(origin), torch.autograd.functional.jacobian(formula, origin)
    )
    assert_close(torch.autograd.functional.hessian(ours, origin), hessian)
    assert_close(torch.func.hessian(ours)(origin), hessian)
    assert_close(third(ours), third(formula))


def test_vmap_over_a_sigma(device):
    image = torch.rand(2, 1, 6, 7, device=device).double()
    slope = torch.func.grad(lambda sigma: on_the_lattice(image, image, sigma, 0.3).square().sum())
    sigmas = image.new_tensor([1.0, 2.0, 5.0])
    assert_close(torch.func.vmap(slope)(sigmas), torch.stack([slope(sigma) for sigma in sigmas]))


@pytest.mark.compiles
def test_it_compiles_and_exports(device):
    tensors, mask = problem(device)

    class Filter(torch.nn.Module):
        def forward(self, *inputs):
            return on_the_lattice(*inputs, mask=mask)

    program = torch.export.export(Filter(), tuple(tensors))
    compiled = torch.compile(Filter(), fullgraph=True, backend="aot_eager")
    for function in (compiled, program.module(), program.run_decompositions().module()):
        assert_close(with_gradients(function, tensors), with_gradients(Filter(), tensors))


@pytest.mark.unemulated
@pytest.mark.parametrize("method", ["lattice", "direct"])
@pytest.mark.parametrize("kind", ["4,000 pixels", "CT"])
def test_float32_loses_nothing_to_far_flung_positions(device, method, kind):
    if kind == "CT":
        levels = torch.tensor([-1000.0, 40, 3000]).repeat_interleave(20)
        image, sigmas = (levels + 2 * torch.randn(1, 1, 30, 60)).round(), [2.0, 2.0]
    else:
        image, sigmas = torch.rand(1, 1, 6, 4000), [2.0, 0.25]

    def run(image, sigmas):
        return torchops.bilateral_filter(
            image, sigma_spatial=sigmas[0], sigma_color=sigmas[1], method=method
        )

    results = [
        with_gradients(run, [image.to(device, dtype), torch.tensor(sigmas).to(device, dtype)])
        for dtype in (torch.float32, torch.float64)
    ]
    for actual, expected in zip(*results, strict=True):
        assert relative_error(actual, expected) < 5e-3


@pytest.mark.unemulated
@pytest.mark.parametrize("sigmas", [(1, 0.1), (3, 0.3), (8, 0.1), (8, 0.3), (16, 0.2)], ids=str)
def test_the_default_gradient_in_the_sigmas_follows_the_true_filters(device, sigmas):
    clean = (
        torch.from_numpy(photos.coffee()[100:164, 200:264] / 255).permute(2, 0, 1)[None].to(device)
    )
    noisy = clean + 0.05 * torch.randn_like(clean)

    def slopes(denoise):
        logarithms = clean.new_tensor([math.log(sigma) for sigma in sigmas]).requires_grad_()
        loss = (denoise(*logarithms.exp()) - clean).square().mean().log()
        return torch.autograd.grad(loss, logarithms)[0]

    actual = slopes(lambda s, c: torchops.bilateral_filter(noisy, sigma_spatial=s, sigma_color=c))
    expected = slopes(
        lambda s, c: torchops.gauss_transform(
            noisy, positions(noisy, s.view(1, 1), c.view(1, 1)), True
        )
    )
    assert relative_error(actual, expected) < 0.25
