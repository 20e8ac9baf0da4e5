import math
import pickle

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader

import torchops
from tests.crf.oracles import gaussian_matrix, image_positions, lattice_matrix, matrix_mean_field
from tests.direct.oracles import window_matrix, with_gradients
from tests.lattice.oracles import pixel_grid
from torchops.crf import Term, infer
from torchops.lattice import build_lattice

TOLERANCES = {torch.float32: {"rtol": 1e-4, "atol": 1e-4}, torch.float64: {}}


def both_paths(function, logits):
    """Without gradients the fused kernels run, and with them the composed steps."""
    return function(logits.detach()), function(logits.detach().requires_grad_()).detach()


@pytest.mark.parametrize("classes", [2, 5, 21, 33, 81])
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_mean_field_follows_its_definition(device, classes, dtype):
    logits = torch.randn(2, classes, 75, device=device, dtype=dtype)
    positions = [torch.randn(n, d, 75, device=device) for n, d in ((2, 3), (1, 2), (2, 1))]
    compatibilities = [2.0, torch.randn(classes), torch.randn(classes, classes)]
    terms = list(zip(positions, compatibilities, strict=True))
    expected = matrix_mean_field(logits, [(lattice_matrix(p), c) for p, c in terms], 3)
    for actual in both_paths(lambda x: torchops.mean_field(x, terms, iterations=3), logits):
        assert_close(actual, expected.to(dtype), **TOLERANCES[dtype])


# On CUDA: terms that the update slices, those beyond its two, and matrices that span panels.
@pytest.mark.sanitize
@pytest.mark.parametrize("classes", [3, 37])
@pytest.mark.parametrize("kinds", ["d", "m", "ddd", "mddmd"])
def test_any_mix_of_diagonal_and_matrix_terms(device, classes, kinds):
    logits = torch.randn(2, classes, 131, device=device)
    terms = [
        (
            torch.randn(1 + index % 2, 1 + index, 131, device=device),
            torch.randn((classes,) * (1 + (kind == "m"))),
        )
        for index, kind in enumerate(kinds)
    ]
    expected = matrix_mean_field(logits, [(lattice_matrix(p), c) for p, c in terms], 2)
    actual = torchops.mean_field(logits, terms, iterations=2)
    assert_close(actual, expected.float(), **TOLERANCES[torch.float32])


@pytest.mark.sanitize
@pytest.mark.parametrize("classes", [3, 37])
def test_a_given_start_and_unequal_factors(device, classes):
    logits, initial = torch.rand(2, 2, classes, 131, device=device)
    pos, (sending, receiving) = torch.randn(1, 2, 131), torch.rand(2, 2, 1, 131, device=device)
    diagonal = torch.randn(classes, device=device)
    term = Term(build_lattice(pos.to(device)), sending, receiving, diagonal)
    messages = (initial * sending) @ lattice_matrix(pos).mT.to(logits) * receiving
    expected = (logits + messages * diagonal[:, None]).softmax(1)
    actual = infer(logits, [term], 1, result="probabilities", initial=initial)
    assert_close(actual, expected, **TOLERANCES[torch.float32])


@pytest.mark.parametrize("shape", [(20, 24), (6, 8, 10)])
@pytest.mark.parametrize(("method", "tolerance"), [("lattice", 0.005), ("auto", 1e-4)])
def test_dense_crf_is_close_to_the_true_gaussians(device, shape, method, tolerance):
    image = ((pixel_grid(*shape)[:, -1:] > 4) * 100 + torch.randint(8, (2, 1, *shape))).to(device)
    logits = torch.randn(2, 3, *shape).to(device)
    options = {"sigma_spatial": 6.0, "sigma_color": 10.0, "weight": 2.0, "smooth_weight": 1.0}
    actual = torchops.dense_crf(
        logits, image, iterations=5, smooth_sigma=2.0, method=method, **options
    )
    terms = [
        (gaussian_matrix(image_positions(image, 6, 10)), 2.0),
        (gaussian_matrix(image_positions(image[:, :0], 2, 1)), 1.0),
    ]
    expected = matrix_mean_field(logits, terms, 5).exp()
    assert (actual.exp() - expected).abs().mean() < tolerance
    assert (logits.softmax(1) - expected).abs().mean() > 0.02


def test_the_defaults_and_the_spacing(device):
    image = torch.randint(20, (1, 2, 3, 5, 6), device=device).byte()
    logits = torch.randn(1, 4, 3, 5, 6, device=device).double()
    grid = pixel_grid(3, 5, 6).to(device) * torch.tensor([4, 0.5, 1], device=device).view(
        3, 1, 1, 1
    )
    appearance = torch.cat([grid / 67, image.double() / 3], dim=1)
    expected = matrix_mean_field(
        logits, [(lattice_matrix(appearance), 4), (lattice_matrix(grid), 3)], 10
    )
    assert_close(torchops.dense_crf(logits, image, spacing=(4, 0.5, 1), method="lattice"), expected)
    terms = [
        (window_matrix(image, 67, 3, (4, 0.5, 1)), 4),
        (window_matrix(image[:, :0], 1, 1, (4, 0.5, 1)), 3),
    ]
    assert_close(
        torchops.dense_crf(logits, image, spacing=(4, 0.5, 1)), matrix_mean_field(logits, terms, 10)
    )


@pytest.mark.parametrize("classes", [3, 37])
@pytest.mark.parametrize(
    "axes", [1, pytest.param(2, marks=pytest.mark.sanitize)], ids=["diagonal", "matrix"]
)
def test_direct_terms_with_a_mask_and_sigmas_by_item(device, classes, axes):
    logits, image = (torch.randn(2, count, 7, 19, device=device) for count in (classes, 2))
    mask = (torch.arange(19, device=device) < 15).expand(2, 7, 19)
    weights = torch.randn(2, *[classes] * axes, device=device)
    sigmas = torch.rand(3, 2, 1, device=device) + 0.6

    def ours(logits, sigmas):
        names = ["sigma_spatial", "sigma_color", "smooth_sigma", "weight", "smooth_weight"]
        options = dict(zip(names, [*sigmas, *weights], strict=True))
        return torchops.dense_crf(logits, image, iterations=2, mask=mask, **options)[..., :15]

    def by_matrices(logits, sigmas):
        kernels = (
            window_matrix(image[..., :15], *sigmas[:2]),
            window_matrix(image[:, :0, :, :15], sigmas[2], 1),
        )
        return matrix_mean_field(
            logits[..., :15], list(zip(kernels, weights, strict=True)), 2
        ).float()

    expected = with_gradients(by_matrices, [logits, sigmas])
    assert_close(ours(logits, sigmas), expected[0], **TOLERANCES[torch.float32])
    assert_close(with_gradients(ours, [logits, sigmas]), expected, **TOLERANCES[torch.float32])


@pytest.mark.unemulated
@pytest.mark.parametrize("function", [torchops.dense_crf, torchops.dense_crf_loss])
def test_each_item_of_a_batch_takes_its_own_method(device, function):
    logits, image = (
        torch.randn(2, 3, 60, 70, device=device),
        torch.randint(40, (2, 3, 60, 70), device=device).byte(),
    )
    sigmas = logits.new_tensor([[2.0], [30.0]])
    apart = [
        function(logits[i, None], image[i, None], sigma_spatial=sigmas[i].item()) for i in range(2)
    ]
    expected = torch.cat(apart) if function is torchops.dense_crf else sum(apart) / 2
    for actual in both_paths(lambda x: function(x, image, sigma_spatial=sigmas), logits):
        assert_close(actual, expected, **TOLERANCES[torch.float32])


def test_a_wide_integer_image_is_not_rounded(device):
    logits, image = (
        torch.randn(1, 3, 40, device=device),
        torch.randint(9, (1, 1, 40), device=device),
    )
    expected = torchops.dense_crf(logits, image.byte())
    assert_close(
        torchops.dense_crf(logits, image + 2**30, sigma_color=3),
        expected,
        **TOLERANCES[torch.float32],
    )


# Several tiles with spill rows, a lattice per item and a shared one, and both parities of D.
@pytest.mark.unemulated
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("method", ["auto", "lattice"])
def test_the_fused_kernel_equals_the_differentiable_path(device, masked, method):
    image = torch.randint(40, (2, 3, 70, 61), device=device).byte()
    mask = torch.rand(2, 70, 61, device=device) > 0.2 if masked else None
    logits = torch.randn(2, 35, 70, 61, device=device).double()
    assert_close(
        *both_paths(
            lambda x: torchops.dense_crf(x, image, iterations=3, mask=mask, method=method), logits
        )
    )


@pytest.mark.parametrize("prebuilt", [False, True])
def test_masked_points_neither_send_nor_receive(device, prebuilt):
    logits, pos = torch.randn(2, 1, 3, 40, device=device).double()
    mask = torch.arange(40, device=device).view(1, 40) < 30
    logits[..., -1] = math.nan
    kernel = lattice_matrix(pos[..., :30])
    source = torchops.Lattice(pos) if prebuilt else pos.masked_fill(~mask, math.nan)
    refined = matrix_mean_field(logits[..., :30], [(kernel, 2)], 10)
    expected = torch.cat([refined, logits[..., 30:].log_softmax(1)], dim=2)
    for actual in both_paths(lambda x: torchops.mean_field(x, [(source, 2)], mask=mask), logits):
        assert_close(actual, expected, equal_nan=True)


def test_one_channel_is_a_binary_logit(device):
    logits, pos = torch.randn(2, 1, 1, 30, device=device).double()
    pair = torch.cat([torch.zeros_like(logits), logits], dim=1)
    logits[..., :2] = torch.tensor([math.inf, -math.inf])
    pair[0, :, :2] = torch.tensor([[-math.inf, 0], [0, -math.inf]])
    expected = matrix_mean_field(pair, [(lattice_matrix(pos), 2)], 10).diff(dim=1)
    for actual in both_paths(lambda x: torchops.mean_field(x, [(pos, 2)]), logits):
        assert_close(actual, expected)


def test_minus_infinity_forbids_a_class(device):
    logits, pos = torch.randn(2, 1, 3, 30, device=device)
    logits[:, 0, :10] = -math.inf
    for actual in both_paths(lambda x: torchops.mean_field(x, [(pos, 5)]), logits):
        assert torch.equal(actual.isfinite(), logits.isfinite())
    output = torchops.mean_field(logits.requires_grad_(), [(pos.requires_grad_(), 5)])
    assert all(g.isfinite().all() for g in torch.autograd.grad(output[:, 1].sum(), (logits, pos)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_dtype_and_layout_are_kept(device, dtype):
    image = torch.randint(9, (2, 3, 6, 7), device=device).byte()
    logits = torch.randn(2, 4, 6, 7, device=device).to(dtype, memory_format=torch.channels_last)
    expected = torchops.dense_crf(logits.double().contiguous(), image, iterations=2)
    for actual in both_paths(lambda x: torchops.dense_crf(x, image, iterations=2), logits):
        assert actual.is_contiguous(memory_format=torch.channels_last)
        assert_close(actual, expected.to(dtype), rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_layout_of_the_mask_does_not_reach_the_result(device, layout):
    image = torch.randint(9, (2, 3, 6, 7), device=device).byte()
    logits = torch.randn(2, 4, 6, 7, device=device).contiguous(memory_format=layout)
    mask = (torch.rand(2, 7, 6, device=device) > 0.3).mT
    for actual in both_paths(lambda x: torchops.dense_crf(x, image, mask=mask), logits):
        assert actual.stride() == logits.stride()


@pytest.mark.parametrize("shape", [(0, 3, 4, 5), (2, 3, 0, 5), (1, 3, 1, 1)])
@pytest.mark.parametrize("method", ["auto", "lattice"])
def test_empty_and_tiny_inputs(device, shape, method):
    image = torch.zeros(shape, dtype=torch.uint8, device=device)
    logits = torch.zeros(shape, device=device)
    for actual in both_paths(lambda x: torchops.dense_crf(x, image, method=method), logits):
        assert_close(actual, logits - math.log(3))


def test_no_iterations_or_no_terms_give_the_log_softmax(device):
    logits, pos = torch.randn(2, 1, 3, 9, device=device)
    assert_close(torchops.mean_field(logits, [(pos, 1)], iterations=0), logits.log_softmax(1))
    assert_close(torchops.mean_field(logits, []), logits.log_softmax(1))


@pytest.mark.parametrize("values", [[math.nan, 0], [0, math.nan], [math.inf, 0], [-math.inf] * 2])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_logits_without_a_softmax(device, values, requires_grad):
    logits, image = torch.zeros(2, 1, 2, 70, device=device)
    logits[0, :, 69] = torch.tensor(values)
    for function in (torchops.dense_crf, torchops.dense_crf_loss):
        with pytest.raises(ValueError, match="logits must not hold NaN"):
            function(logits.clone().requires_grad_(requires_grad), image.byte())


MISTAKES = [
    ({"sigma_color": 0}, ValueError, "sigma_color must be positive"),
    ({"sigma_color": 1e-12}, ValueError, "is a sigma too small"),
    ({"smooth_sigma": torch.tensor(0.0)}, ValueError, "smooth_sigma must be positive"),
    ({"smooth_sigma": 1e-20}, ValueError, "smooth_sigma must be finite"),
    ({"image": torch.rand(1, 3, 8, 9)}, ValueError, r"sigma_color must be given.*0\.\.1.*0\.0118"),
    (
        {"image": torch.full((1, 3, 8, 9), math.nan), "sigma_color": 1},
        ValueError,
        "image must be finite",
    ),
    (
        {"image": torch.ones(1, 3, 16, 18).byte()},
        ValueError,
        "logits must have image's spatial shape",
    ),
    ({"image": torch.ones(8, 9, 3).byte()}, ValueError, r"channel-first, \(B, C, \*S\)"),
    ({"image": torch.ones(1, 8, 9, 3).byte()}, ValueError, "channel-first"),
    ({"logits": torch.ones(1, 0, 8, 9)}, ValueError, "at least one class"),
    ({"logits": torch.ones(1, 4, 8, 9).long()}, TypeError, "logits must have dtype"),
    (
        {"weight": [1, 2, 3]},
        ValueError,
        r"weight must be a number, or have shape \(4,\).*got \(3,\)",
    ),
    ({"smooth_weight": torch.ones(4, 3)}, ValueError, "smooth_weight must be a number"),
    ({"weight": math.nan}, ValueError, "weight must be finite"),
    ({"weight": "4"}, TypeError, "weight must be a number"),
    ({"method": "window"}, ValueError, "method must be 'auto' or 'direct' or 'lattice'"),
    ({"pos_grad": None}, ValueError, "pos_grad must be"),
    ({"iterations": -1}, ValueError, "iterations must be at least 0"),
    ({"iterations": 2.0}, TypeError, "iterations must be an integer"),
]


@pytest.mark.parametrize(("changes", "error", "message"), MISTAKES)
@pytest.mark.parametrize("method", ["auto", "lattice"])
def test_mistakes_are_named(changes, error, message, method):
    arguments = {"logits": torch.ones(1, 4, 8, 9), "image": torch.ones(1, 3, 8, 9).byte()}
    with pytest.raises(error, match=message):
        torchops.dense_crf(**arguments | {"method": method} | changes)


def test_mistaken_terms_are_named():
    logits = torch.ones(1, 2, 5)
    with pytest.raises(TypeError, match="terms must be a list of"):
        torchops.mean_field(logits, (logits, 1.0))
    with pytest.raises(ValueError, match=r"terms\[1\]'s spatial shape"):
        torchops.mean_field(logits, [(logits, 1), (logits[..., :4], 1)])
    with pytest.raises(ValueError, match="without queries"):
        torchops.mean_field(logits, [(torchops.Lattice(logits, query=logits), 1)])


@pytest.mark.parametrize("learnable", [False, True])
@pytest.mark.parametrize("weight", [4.0, [1.0, 2.0, 3.0], [[1, 0, 2], [0, 3, 0], [-1, 0, 1]]])
def test_the_module_starts_as_the_function(device, learnable, weight):
    module = torchops.DenseCRF(3, learnable=learnable, iterations=2, weight=weight)
    module = pickle.loads(pickle.dumps(module)).to(device)
    logits, image = (
        torch.randn(2, 3, 6, 7, device=device),
        torch.randint(9, (2, 3, 6, 7), device=device).byte(),
    )
    output = module(logits, image)
    assert_close(
        output, torchops.dense_crf(logits, image, iterations=2, weight=weight), rtol=1e-4, atol=1e-4
    )
    assert len(list(module.parameters())) == 6 * learnable
    assert "sigma_spatial=67" in repr(module)
    if learnable:
        assert all(g.any() for g in torch.autograd.grad(output[:, 0].sum(), module.parameters()))
    with pytest.raises(ValueError, match="sigma_color must be given"):
        module(logits, image.float())
    with pytest.raises(ValueError, match="num_classes=3 channels, got 2"):
        module(logits[:, :2], image)


@pytest.mark.compiles
@pytest.mark.parametrize("side", [6, 50])
def test_inference_compiles(device, side):
    logits = torch.randn(2, 3, side, side, device=device)
    image = torch.randint(9, logits.shape, device=device).byte()
    module = torchops.DenseCRF(3, iterations=2).to(device)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        assert_close(compiled(logits, image), module(logits, image))
        with pytest.raises(ValueError, match="logits must not hold NaN"):
            compiled(logits * math.nan, image)


def refine_item(item):
    return torchops.dense_crf(*item, iterations=2)


@pytest.mark.parametrize("start_method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_inside_dataloader_workers(start_method):
    items = [
        (torch.randn(1, 3, 60, 60), torch.randint(50, (1, 3, 60, 60)).byte()) for _ in range(4)
    ]
    expected = [refine_item(item) for item in items]
    loader = DataLoader(
        items,
        batch_size=None,
        collate_fn=refine_item,
        num_workers=2,
        timeout=120,
        multiprocessing_context=start_method,
    )
    assert_close(list(loader), expected)
