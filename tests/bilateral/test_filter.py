import math
import pickle

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import torchops
from tests.direct.oracles import window_filter
from tests.lattice.oracles import gaussian_filter, pixel_grid, plain_filter, relative_error
from torchops.bilateral import float_guide


@pytest.fixture(params=["direct", "lattice"])
def method(request):
    return request.param


def oracle(method, data, guide, sigma_spatial, sigma_color):
    """For a guide of the data's batch size or 1, and sigmas in pixels."""
    if method == "direct":
        return window_filter(data, guide, sigma_spatial=sigma_spatial, sigma_color=sigma_color)
    grid = pixel_grid(*guide.shape[2:]).to(guide.device).expand(len(guide), -1, *guide.shape[2:])
    parts = [
        features.double() / grid.new_tensor(sigma).view(-1, *[1] * (guide.dim() - 2))
        for features, sigma in ((grid, sigma_spatial), (guide, sigma_color))
    ]
    return plain_filter(data, torch.cat(parts, dim=1), True)


@pytest.mark.parametrize("guide_channels", [1, 3, 4])
def test_it_follows_the_exact_bilateral_filter(device, guide_channels, method):
    grid = pixel_grid(30, 40).to(device)
    image = torch.sin(grid / 6) + (grid[:, 1:] > 20) * 3
    guide = ((grid[:, 1:] > 20) + grid[:, :1] / 100).expand(-1, guide_channels, -1, -1)
    actual = torchops.bilateral_filter(
        image, guide, sigma_spatial=3, sigma_color=0.1, method=method
    )
    expected = gaussian_filter(image, torch.cat([grid / 3, guide / 0.1], dim=1), True)
    assert relative_error(actual, expected) < 0.02


@pytest.mark.parametrize("wrap", [list, tuple, np.array, torch.tensor])
def test_values_per_axis_follow_the_tensors_axes(device, wrap, method):
    volume = torch.rand(2, 2, 4, 5, 6, dtype=torch.float64, device=device)
    sigmas, spacing, colors = [1.0, 2.0, 4.0], [3.0, 0.5, 1.0], [0.25, 0.5]
    actual = torchops.bilateral_filter(
        volume,
        sigma_spatial=wrap(sigmas),
        sigma_color=wrap(colors),
        spacing=wrap(spacing),
        method=method,
    )
    assert_close(actual, oracle(method, volume, volume, [1 / 3, 4, 4], colors))


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [(torch.uint8, 0, 256), (torch.int16, -32768, 32768), (torch.uint16, 0, 65536)],
)
def test_integer_images_give_float32_in_their_own_units(device, dtype, low, high, method):
    values = torch.randint(low, high, (1, 1, 5, 6, 7), device=device)
    sigma = (high - low) / 4
    actual = torchops.bilateral_filter(
        values.to(dtype), sigma_spatial=2, sigma_color=sigma, method=method
    )
    assert_close(
        actual, oracle(method, values, values, 2, sigma).float(), rtol=1e-5, atol=sigma * 1e-5
    )


def test_a_shared_integer_guide_and_channels_last(device, method):
    image = torch.rand(3, 4, 8, 9, device=device).to(memory_format=torch.channels_last)
    guide = torch.randint(256, (1, 3, 8, 9), device=device).byte()
    output = torchops.bilateral_filter(image, guide, sigma_spatial=2, sigma_color=64, method=method)
    assert output.is_contiguous(memory_format=torch.channels_last)
    assert_close(output, oracle(method, image, guide, 2, 64).float())


def test_masked_padding_changes_nothing_and_keeps_nan_from_the_sigmas(device, method):
    image = torch.rand(1, 2, 8, 9, device=device)
    padded = torch.nn.functional.pad(image, (0, 3, 0, 2), value=math.nan)
    module = torchops.BilateralFilter(2.0, 0.3, learnable=True, method=method).to(device)
    actual, expected = module(padded, mask=padded[:, 0].isfinite()), module(image)
    assert_close(actual, torch.nn.functional.pad(expected, (0, 3, 0, 2)))
    parameters = list(module.parameters())
    assert_close(*(torch.autograd.grad(y.square().sum(), parameters) for y in (actual, expected)))


def test_sigmas_in_a_list_and_the_spacing_get_gradients(device):
    image = torch.rand(1, 1, 4, 5, dtype=torch.float64, device=device)

    def run(sigma, spacing):
        return torchops.bilateral_filter(
            image, sigma_spatial=[sigma, 2.0], sigma_color=0.4, spacing=spacing
        )

    inputs = [torch.tensor(v, dtype=torch.float64, requires_grad=True) for v in (1.3, [0.7, 1.1])]
    assert torch.autograd.gradcheck(run, inputs)


@pytest.mark.unemulated
@pytest.mark.parametrize(
    "options", [{}, {"method": "lattice"}, {"method": "lattice", "pos_grad": "exact"}], ids=str
)
def test_learning_recovers_the_sigmas(device, options):
    waves = torch.sin(pixel_grid(64, 64) / 4).prod(1, keepdim=True).float()
    image = (waves / 2 + torch.randn_like(waves) / 10).to(device)
    target = torchops.bilateral_filter(image, sigma_spatial=4.0, sigma_color=0.2, **options)
    module = torchops.BilateralFilter(2.0, 0.5, learnable=True, **options).to(device)
    optimizer = torch.optim.Adam(module.parameters(), lr=0.05)
    for _ in range(80):
        optimizer.zero_grad()
        (module(image) - target).square().mean().backward()
        optimizer.step()
    assert module.sigma_spatial.item() == pytest.approx(4.0, rel=0.15)
    assert module.sigma_color.item() == pytest.approx(0.2, rel=0.15)


@pytest.mark.parametrize("learnable", [False, True])
@pytest.mark.parametrize("sigma_spatial", [2, (2, 3), torch.tensor([2.0, 3.0])])
def test_the_module_pickles_and_equals_the_function(learnable, sigma_spatial):
    module = pickle.loads(
        pickle.dumps(torchops.BilateralFilter(sigma_spatial, 0.5, learnable=learnable))
    )
    assert len(list(module.parameters())) == 2 * learnable
    image = torch.rand(1, 2, 6, 7)
    expected = torchops.bilateral_filter(image, sigma_spatial=sigma_spatial, sigma_color=0.5)
    assert_close(module(image), expected)
    assert f"learnable={learnable}" in repr(module)


def test_learned_sigmas_travel_in_the_state_dict():
    module = torchops.BilateralFilter(1, 1, learnable=True)
    module.load_state_dict(torchops.BilateralFilter(4, 0.25, learnable=True).state_dict())
    assert (module.sigma_spatial.item(), module.sigma_color.item()) == pytest.approx((4, 0.25))


@pytest.mark.parametrize("name", ["sigma_spatial", "sigma_color", "spacing"])
@pytest.mark.parametrize("wrap", [float, torch.tensor, lambda value: [1.0, value]])
@pytest.mark.parametrize("value", [0.0, -1.0, math.nan])
def test_a_sigma_must_be_positive(device, name, wrap, value, method):
    arguments = {"sigma_spatial": 1, "sigma_color": 1, "method": method, name: wrap(value)}
    with pytest.raises(ValueError, match=f"{name} must be positive"):
        torchops.bilateral_filter(torch.rand(1, 2, 4, 4, device=device), **arguments)
    if name != "spacing":
        with pytest.raises(ValueError, match=f"{name} must be positive"):
            torchops.BilateralFilter(**arguments, learnable=True)


def test_a_tiny_sigma_gives_the_input_or_names_the_limit(device, method):
    image, options = torch.rand(1, 3, 12, 12, device=device), {"sigma_spatial": 3, "method": method}
    assert_close(torchops.bilateral_filter(image, sigma_color=1e-10, **options), image)
    for sigma in (1e-10, 1e-60):
        with pytest.raises(ValueError, match=r"sigma_color.*1e11"):
            torchops.bilateral_filter(image * 255, sigma_color=sigma, **options)


def test_a_learned_infinite_sigma_has_a_zero_gradient(device, method):
    image = torch.rand(1, 2, 6, 7, device=device)
    module = torchops.BilateralFilter(2.0, (0.3, math.inf), learnable=True, method=method).to(
        device
    )
    module(image).square().sum().backward()
    finite, infinite = module.log_sigma_color.grad
    assert finite.isfinite()
    assert finite != 0
    assert infinite == 0


def test_sigmas_and_spacing_may_differ_by_item(device, method):
    image = torch.rand(1, 2, 6, 7, device=device).expand(3, -1, -1, -1)
    given = {"sigma_spatial": (3, 1), "sigma_color": (3, 2), "spacing": (3, 2)}
    given = {name: torch.rand(shape, device=device) + 0.5 for name, shape in given.items()}
    together = torchops.bilateral_filter(image, image[:1], **given, method=method)
    for item in range(3):
        own = {name: values[item] for name, values in given.items()}
        assert_close(together[item], torchops.bilateral_filter(image[:1], **own, method=method)[0])


def test_a_module_learns_and_takes_sigmas_by_item():
    module = torchops.BilateralFilter(torch.ones(3, 1), 0.5, learnable=True)
    module.sigma_spatial = torch.tensor([[1.0], [2.0], [3.0]])
    assert_close(module.log_sigma_spatial.exp().flatten(), torch.tensor([1.0, 2, 3]))
    module(torch.rand(3, 1, 5, 5))[1].square().sum().backward()
    assert (module.log_sigma_spatial.grad != 0).flatten().tolist() == [False, True, False]


MISTAKES = [
    ({"input": torch.ones(8, 9)}, ValueError, r"input must have shape \(B, C, \*S\)"),
    ({"input": torch.ones(1, 48, 64, 3)}, ValueError, "input must be channel-first"),
    ({"input": torch.ones(1, 3, 8, 9).bool()}, TypeError, "input must have dtype"),
    ({"input": torch.full((1, 3, 8, 9), math.inf)}, ValueError, "input must be finite"),
    ({"guide": torch.full((1, 1, 8, 9), math.nan)}, ValueError, "guide must be finite"),
    ({"guide": torch.ones(1, 3, 9, 8)}, ValueError, "input must have guide's spatial shape"),
    ({"sigma_spatial": [1, 2, 3]}, ValueError, "sigma_spatial must have 1 value or 2.*got 3"),
    ({"sigma_color": [1, 2]}, ValueError, "sigma_color must have 1 value or 3"),
    ({"sigma_color": torch.ones(1, 1, 3)}, ValueError, "sigma_color must have at most two axes"),
    ({"sigma_color": torch.ones(2, 3)}, ValueError, "sigma_color must have batch size 1"),
    ({"sigma_color": torch.ones(4)}, ValueError, r"by batch item, it must have shape \(B, 1\)"),
    ({"sigma_color": [[1, 2, 3]]}, TypeError, "sigma_color must be one tensor"),
    ({"method": "fast"}, ValueError, "method must be"),
    ({"pos_grad": "true"}, ValueError, "pos_grad must be"),
    ({"sigma_color": "3"}, TypeError, "sigma_color must be a number"),
    ({"sigma_color": None}, TypeError, "sigma_color must be a number"),
    ({"mask": torch.ones(8, 9).bool()}, ValueError, "mask must have shape"),
]


@pytest.mark.parametrize(("changes", "error", "message"), MISTAKES)
def test_mistakes_are_named(changes, error, message, method):
    arguments = {"input": torch.ones(1, 3, 8, 9), "sigma_spatial": 1, "sigma_color": 1}
    with pytest.raises(error, match=message):
        torchops.bilateral_filter(**arguments | {"method": method} | changes)


def test_wide_integer_guides_are_not_rounded(device, method):
    image, guide = (
        torch.rand(1, 1, 50, device=device),
        torch.randint(40, (1, 1, 50), device=device) + 2**30,
    )
    actual = torchops.bilateral_filter(
        image, guide.int(), sigma_spatial=4, sigma_color=2, method=method
    )
    assert_close(actual, oracle(method, image, guide, 4, 2).float())


def test_a_half_tensor_in_a_list_rounds_no_other_sigma():
    image = torch.rand(1, 1, 9, 9)
    with torch.autocast("cpu"):
        actual = torchops.bilateral_filter(
            image, sigma_spatial=[torch.tensor(2).half(), 2.345], sigma_color=1
        )
    assert_close(actual, torchops.bilateral_filter(image, sigma_spatial=[2, 2.345], sigma_color=1))
    with pytest.raises(TypeError, match="sigma_spatial must be numbers or one tensor"):
        torchops.BilateralFilter([torch.nn.Parameter(torch.tensor(2.0)), 2], 1)


@pytest.mark.parametrize("learnable", [False, True])
def test_sigmas_can_be_assigned(learnable):
    module = torchops.BilateralFilter(torch.tensor(1.0), 1, learnable=learnable)
    module.sigma_spatial, module.sigma_color = 3.0, torch.tensor(0.5)
    image = torch.rand(1, 1, 9, 9)
    assert_close(module(image), torchops.bilateral_filter(image, sigma_spatial=3, sigma_color=0.5))
    with pytest.raises(ValueError, match="sigma_color must be positive"):
        module.sigma_color = 0


@pytest.mark.parametrize("before", [1, torch.tensor(1.0), torch.nn.Parameter(torch.tensor(1.0))])
def test_an_assigned_parameter_is_trained_until_it_is_replaced(before):
    module, sigma = torchops.BilateralFilter(before, 0.5), torch.nn.Parameter(torch.tensor(2.0))
    module.sigma_spatial = sigma
    assert [id(parameter) for parameter in module.parameters()] == [id(sigma)]
    image = torch.rand(1, 1, 9, 9)
    expected = torchops.bilateral_filter(image, sigma_spatial=sigma, sigma_color=0.5)
    assert_close(*(torch.autograd.grad(y.square().sum(), sigma) for y in (module(image), expected)))
    module.sigma_spatial = torch.nn.Buffer(torch.tensor(3.0))
    assert not list(module.parameters())
    assert module.double().sigma_spatial.dtype == torch.float64


def test_a_learned_sigma_takes_values_in_its_own_precision_but_no_parameter():
    module = torchops.BilateralFilter(1, 1, learnable=True).double()
    module.sigma_spatial, module.sigma_color = 0.1, torch.nn.Buffer(torch.tensor(3.0).half())
    assert module.sigma_spatial.item() == pytest.approx(0.1, rel=1e-14)
    assert module.sigma_color.item() == pytest.approx(3, rel=1e-14)
    with pytest.raises(TypeError, match="sigma_color is learned as log_sigma_color"):
        module.sigma_color = torch.nn.Parameter(torch.tensor(2.0))


@pytest.mark.parametrize("learnable", [False, True])
def test_the_module_can_be_made_on_the_meta_device(learnable):
    with torch.device("meta"):
        module = torchops.BilateralFilter(torch.ones(2), 1, learnable=learnable)
    assert module.sigma_spatial.is_meta


@pytest.mark.compiles
def test_a_changing_sigma_does_not_recompile_each_time():
    def run(image, sigma):
        return torchops.bilateral_filter(image, sigma_spatial=sigma, sigma_color=0.5)

    compiled, image = (
        torch.compile(run, fullgraph=True, backend="aot_eager"),
        torch.rand(1, 1, 9, 9),
    )
    for step in range(12):
        assert_close(compiled(image, 1.5 + step), run(image, 1.5 + step))


@pytest.mark.compiles
def test_export_with_unbounded_sizes():
    module, sizes = (
        torchops.BilateralFilter(2, 0.5),
        {0: torch.export.Dim("b"), 2: torch.export.Dim("n")},
    )
    exported = torch.export.export(module, (torch.rand(2, 3, 9),), dynamic_shapes=[sizes]).module()
    image = torch.rand(4, 3, 20)
    assert_close(exported(image), module(image))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_wide_integer_guide_needs_no_float64_on_mps(monkeypatch, dtype):
    guide, data = torch.ones(1, 1, 2, dtype=dtype), torch.ones(1, 1, 2)
    assert float_guide(guide, data).dtype == torch.float64
    monkeypatch.setattr(torch.Tensor, "is_mps", True)
    assert float_guide(guide, data).dtype == torch.float32
