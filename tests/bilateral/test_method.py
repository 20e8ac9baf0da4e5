"""The choice that `method="auto"` makes."""

import pytest
import torch
from torch.testing import assert_close

import torchops
from tests.direct.oracles import with_gradients
from tests.lattice.oracles import pixel_grid


def filtered(image, sigma, **options):
    return torchops.bilateral_filter(image, sigma_spatial=sigma, sigma_color=0.3, **options)


CHOICES = [
    ((3, 64, 64), 5, "direct"),
    ((3, 64, 64), 6, "lattice"),
    ((1, 90, 90), 3.5, "direct"),
    ((1, 90, 90), 4, "lattice"),
    ((1, 20, 20, 20), 2, "direct"),
    ((1, 20, 20, 20), 3, "lattice"),
    ((3, 32, 32), 1e6, "direct"),
    ((3, 41, 41), 67, "lattice"),
    ((1, 12, 12, 12, 12), 50, "lattice"),
    ((1, 3, 4000), 20, "direct"),  # The window is clipped to three rows.
    ((1, 200, 200), (0.5, 15), "direct"),
    ((0, 300, 300), 100, "direct"),
    ((0, 9000), 2000, "lattice"),
]


@pytest.mark.unemulated
@pytest.mark.parametrize("wrap", [lambda sigma: sigma, torch.tensor], ids=["numbers", "tensor"])
@pytest.mark.parametrize(("shape", "sigma", "method"), CHOICES, ids=str)
def test_what_it_takes(device, wrap, shape, sigma, method):
    guide = torch.rand(1, *shape, device=device)
    data, options = torch.rand(2, 1, *shape[1:], device=device), {"guide": guide}
    expected = filtered(data, sigma, method=method, **options)
    assert torch.equal(filtered(data, wrap(sigma), **options), expected)


@pytest.mark.unemulated
def test_it_counts_in_pixels(device):
    image = torch.rand(1, 1, 70, 70, device=device)
    assert_close(filtered(image, 40, spacing=20), filtered(image, 2, method="direct"))
    assert_close(filtered(image, 1, spacing=0.125), filtered(image, 8, method="lattice"))


@pytest.mark.unemulated
@pytest.mark.parametrize("masked", [False, True])
def test_each_item_takes_its_own(device, masked):
    image = torch.rand(3, 1, 50, 60, device=device).double()
    mask = torch.rand(3, 50, 60, device=device) > 0.2 if masked else None
    sigmas = image.new_tensor([[1.5], [20], [3]])

    def apart(image, sigmas):
        masks = mask.split(1) if masked else [None] * 3
        items = zip(image.split(1), sigmas, masks, ["direct", "lattice", "direct"], strict=True)
        return torch.cat(
            [filtered(x, sigma, mask=m, method=method) for x, sigma, m, method in items]
        )

    together = with_gradients(lambda x, sigma: filtered(x, sigma, mask=mask), [image, sigmas])
    assert_close(together, with_gradients(apart, [image, sigmas]))


@pytest.mark.unemulated
def test_transforms_choose_as_eager_code_does(device):
    image, sigmas = (
        torch.rand(1, 1, 50, 50, device=device).double(),
        torch.tensor([2.0, 12.0]).double().to(device),
    )

    def loss(sigma):
        return filtered(image, sigma).square().sum()

    (expected,) = torch.autograd.grad(sum(map(loss, sigmas.requires_grad_())), sigmas)
    assert_close(torch.stack([torch.func.grad(loss)(sigma) for sigma in sigmas]), expected)
    assert_close(torch.func.vmap(torch.func.grad(loss))(sigmas), expected)
    assert_close(torch.func.vmap(torch.func.jacfwd(loss))(sigmas), expected)


@pytest.mark.compiles
@pytest.mark.parametrize("dynamic", [False, True])
def test_one_graph_serves_a_tensor_sigma_on_either_side(device, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(filtered, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    image = torch.rand(2, 3, 50, 60, device=device)
    for index, sigma in enumerate(image.new_tensor([1.0, 12.0])):
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            assert_close(
                with_gradients(compiled, [image, sigma]), with_gradients(filtered, [image, sigma])
            )
    with pytest.raises(ValueError, match="sigma_spatial must be finite"):
        compiled(image.requires_grad_(), image.new_tensor(-1.0).requires_grad_())


@pytest.mark.compiles
@pytest.mark.parametrize(("sigma", "unused"), [(2.0, "lattice"), (12.0, "window")])
def test_a_graph_holds_only_the_method_that_fixed_numbers_take(sigma, unused):
    program = torch.export.export(torchops.BilateralFilter(sigma, 0.3), (torch.rand(1, 3, 64, 64),))
    used = [str(node.target) for node in program.graph.nodes if "torchops" in str(node.target)]
    assert used
    assert not any(unused in name for name in used)


@pytest.mark.compiles
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_program_and_a_trace_choose_anew_for_each_size():
    module, small = torchops.BilateralFilter(12, 0.3), torch.rand(1, 3, 8, 9)
    sizes = {2: torch.export.Dim("height"), 3: torch.export.Dim("width")}
    program = torch.export.export(module, (small,), dynamic_shapes=[sizes]).module()
    for function in (program, torch.jit.trace(module, small)):
        for image in (small, torch.rand(1, 3, 60, 70)):
            assert_close(function(image), module(image))


@pytest.mark.compiles
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_trace_of_one_item_takes_a_batch():
    def run(image, sigmas):
        refined = torchops.dense_crf(
            image, image, sigma_spatial=sigmas, sigma_color=0.3, iterations=1
        )
        return filtered(image, 12.0) + filtered(image, sigmas) + refined

    traced = torch.jit.trace(run, (torch.rand(1, 3, 8, 9), torch.ones(1, 1)))
    batch = torch.rand(2, 3, 40, 50), torch.tensor([[2.0], [20.0]])
    assert_close(traced(*batch), run(*batch))


@pytest.mark.compiles
def test_numbers_under_dynamic_shapes():
    torch.compiler.reset()
    module = torchops.BilateralFilter(6.0, 0.3)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager", dynamic=True)
    for image in (torch.rand(2, 3, 9, 10), torch.rand(4, 3, 50, 60)):
        assert_close(compiled(image), module(image))


def test_the_lattice_with_exact_gradients_is_the_permutohedral_filter(device):
    def by_hand(image, sigma):
        grid = pixel_grid(9, 11).to(image) / sigma
        return torchops.permutohedral_filter(image, torch.cat([grid, image / 0.3], dim=1), True)

    tensors = [torch.rand(1, 2, 9, 11, device=device), torch.tensor(1.7, device=device)]
    ours = with_gradients(lambda x, s: filtered(x, s, method="lattice", pos_grad="exact"), tensors)
    assert_close(ours, with_gradients(by_hand, tensors))
