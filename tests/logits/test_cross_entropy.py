import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import torchops
from tests.logits import oracle
from tests.logits.layouts import (
    DTYPES,
    LAYOUTS,
    Layout,
    assert_matches,
    axes_reversed,
    classes_last,
    each_dtype,
    each_layout,
    random_values,
)

EVERY_OPTION = {"label_smoothing": 0.2, "z_loss": 0.01, "softcap": 4.0, "logit_scale": 1.5}


def random_labels(shape, ignore_index=-100):
    labels = torch.randint(shape[1], shape[:1] + shape[2:])
    labels.view(-1)[1::4] = ignore_index
    return labels


def random_probabilities(shape, dtype):
    return torch.rand(shape, dtype=torch.float64).mul(4).softmax(1).to(dtype)


def check_against_oracle(device, layout, dtype, target, weighted=False, **options):
    soft = target.is_floating_point()
    values = random_values(layout.shape, dtype, 3).requires_grad_()
    weight = torch.rand(layout.shape[1]) + 0.5 if weighted else None
    exact_target = target.double().clone().requires_grad_() if soft else target
    expected = oracle.cross_entropy(
        values, exact_target, weight.double() if weighted else None, **options
    )

    input = layout.place(values.detach(), device, dtype).requires_grad_()
    target = target.to(device).detach().requires_grad_(soft)
    loss = torchops.cross_entropy(input, target, weight.to(device) if weighted else None, **options)
    assert loss.dtype == dtype
    assert_matches(loss, expected, scale=max(expected.abs().max().item(), 1))

    upstream = random_values(expected.shape, dtype)
    expected.backward(upstream)
    gradients = torch.autograd.grad(loss, (input, target)[: 1 + soft], upstream.to(device, dtype))
    # Where the prediction is right, two terms of the upstream gradient's size cancel.
    rows = expected.numel() if options.get("reduction", "mean") != "mean" else values[:, 0].numel()
    scale = max(
        upstream.abs().max().item() * expected.numel() / rows, values.grad.abs().max().item()
    )
    assert_matches(gradients[0], values.grad, scale)
    assert gradients[0].stride() == torch.empty_like(input).stride()
    if soft:
        assert_matches(
            gradients[1], exact_target.grad, max(scale, exact_target.grad.abs().max().item())
        )
    assert torch.equal(input.detach().cpu().double(), values)


@each_layout
@each_dtype
def test_labels(device, layout, dtype):
    check_against_oracle(device, layout, dtype, random_labels(layout.shape))


@each_layout
@each_dtype
def test_labels_with_every_option(device, layout, dtype):
    labels = random_labels(layout.shape)
    check_against_oracle(device, layout, dtype, labels, True, reduction="none", **EVERY_OPTION)


@each_layout
@each_dtype
def test_probabilities_with_every_option(device, layout, dtype):
    target = random_probabilities(layout.shape, dtype)
    check_against_oracle(device, layout, dtype, target, True, reduction="none", **EVERY_OPTION)


@each_layout
def test_float32_probabilities_for_half_logits(device, layout):
    target = random_probabilities(layout.shape, torch.float32)
    check_against_oracle(device, layout, torch.bfloat16, target)


@pytest.mark.parametrize("target_dtype", [torch.float64, torch.float16])
def test_probabilities_of_any_other_dtype(device, target_dtype):
    target = random_probabilities((9, 7), torch.float16).to(target_dtype)
    input = torch.randn(9, 7)
    expected = torch.nn.functional.cross_entropy(input, target.requires_grad_().float())
    actual = torchops.cross_entropy(input.to(device), target.to(device)).cpu()
    assert_close(actual, expected)
    assert_close(
        *(torch.autograd.grad(loss, target) for loss in (actual, expected)), rtol=1e-3, atol=0
    )


@pytest.mark.parametrize(
    ("dtype", "ignore_index"),
    [(torch.uint8, 255), (torch.uint8, 3), (torch.int16, -1), (torch.int32, -100)],
    ids=str,
)
def test_small_integer_masks(device, dtype, ignore_index):
    layout = Layout("", (2, 200, 5, 8))
    mask = random_labels(layout.shape, ignore_index).to(dtype)
    check_against_oracle(device, layout, torch.float32, mask, True, ignore_index=ignore_index)


def test_the_default_ignore_index_does_not_wrap_to_a_byte(device):
    mask = torch.tensor([-100 % 256], dtype=torch.uint8)
    check_against_oracle(device, Layout("", (1, 200)), torch.float32, mask)


@settings(max_examples=60)
@given(
    shape=st.tuples(st.integers(1, 40), st.integers(1, 260)).flatmap(
        lambda rows: st.sampled_from([(), (2,), (16,), (5, 8)]).map(
            lambda spatial: (rows[0] % 3 + 1, rows[1], *spatial) if spatial else rows
        )
    ),
    arrange=st.sampled_from([None, classes_last, axes_reversed]),
    dtype=st.sampled_from(DTYPES),
    soft=st.booleans(),
    weighted=st.booleans(),
    reduction=st.sampled_from(["none", "mean", "sum"]),
    options=st.sets(st.sampled_from(sorted(EVERY_OPTION))),
)
def test_any_mix_of_options(device, shape, arrange, dtype, soft, weighted, reduction, options):
    torch.manual_seed(0)
    target = random_probabilities(shape, dtype) if soft else random_labels(shape)
    chosen = {name: EVERY_OPTION[name] for name in options}
    layout = Layout("", shape, arrange)
    check_against_oracle(device, layout, dtype, target, weighted, reduction=reduction, **chosen)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_every_walk_in_brief(device, dtype):
    for layout in LAYOUTS:
        check_against_oracle(device, layout, dtype, random_labels(layout.shape))
        target = random_probabilities(layout.shape, torch.float32)
        check_against_oracle(device, layout, dtype, target, True, reduction="none", **EVERY_OPTION)
        input = layout.place(torch.randn(layout.shape), device, dtype).requires_grad_()
        output = torchops.softmax(input, 1)
        output.backward(output.detach())
        assert_matches(output, input.cpu().double().softmax(1))


@pytest.mark.unemulated
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        Layout("rows", (341, 50257)),
        Layout("planes", (3, 21, 512, 521)),
        Layout("odd_planes", (3, 21, 511, 523)),
        Layout("channels_last", (3, 21, 511, 523), classes_last),
    ],
    ids=lambda layout: layout.name,
)
def test_results_too_large_for_the_caches(device, layout, dtype):
    check_against_oracle(device, layout, dtype, random_labels(layout.shape), reduction="none")
    values = random_values(layout.shape, dtype)
    assert_matches(torchops.softmax(layout.place(values, device, dtype), 1), values.softmax(1))


@pytest.mark.parametrize("shape", [(300, 1000), (4, 21, 64, 64), (9000, 10)], ids=str)
@pytest.mark.unemulated
def test_results_repeat_bit_for_bit_on_any_number_of_threads(device, shape):
    input = torch.randn(shape, device=device, requires_grad=True)
    labels, weight = random_labels(shape).to(device), torch.rand(shape[1], device=device)
    results = []
    threads = torch.get_num_threads()
    try:
        for count in (1, 3, 7):
            torch.set_num_threads(count)
            loss = torchops.cross_entropy(input, labels, weight)
            results.append((loss, *torch.autograd.grad(loss, input)))
    finally:
        torch.set_num_threads(threads)
    assert_close(results[1:], [results[0]] * 2, rtol=0, atol=0)


def test_vmap_over_labels_gives_per_sample_gradients(device):
    inputs, weight = torch.randn(6, 4, 5, device=device), torch.rand(5, device=device)
    labels = random_labels((6, 5, 4)).to(device)

    def gradients(loss, *batches):
        return torch.func.vmap(torch.func.grad_and_value(lambda x, t: loss(x, t, weight)))(*batches)

    for batches in [(inputs, labels), (inputs[:, 0], labels[:, 0])]:
        expected = gradients(torch.nn.functional.cross_entropy, *batches)
        assert_close(gradients(torchops.cross_entropy, *batches), expected)


def test_module_keeps_its_options_and_weight(device):
    options = {"ignore_index": 1, "reduction": "sum", **EVERY_OPTION}
    weight = torch.rand(5)
    module = pickle.loads(pickle.dumps(torchops.CrossEntropyLoss(weight, **options))).to(device)
    input, labels = torch.randn(8, 5), torch.arange(8) % 5
    expected = oracle.cross_entropy(input, labels, weight, **options)
    assert_close(module(input.to(device), labels.to(device)).cpu(), expected)
    assert list(module.state_dict()) == list(torch.nn.CrossEntropyLoss(weight).state_dict())
    assert repr(torchops.CrossEntropyLoss(softcap=30.0)) == "CrossEntropyLoss(softcap=30.0)"


def test_meta_tensors_give_shapes():
    input = torch.empty(2, 5, 3, device="meta", requires_grad=True)
    losses = torchops.cross_entropy(input, input.argmax(1), reduction="none")
    assert losses.shape == (2, 3)
    assert torch.autograd.grad(losses.sum(), input)[0].shape == input.shape


def test_training_follows_the_same_curve_as_with_torch(device):
    points = torch.randn(96, 8, device=device)
    labels = (points @ torch.randn(8, 6, device=device)).argmax(1)

    def curve(criterion):
        torch.manual_seed(1)
        layers = torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 6)
        model = torch.nn.Sequential(*layers).to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.9)
        losses = []
        for _ in range(60):
            optimizer.zero_grad()
            losses.append(criterion(model(points), labels))
            losses[-1].backward()
            optimizer.step()
        return torch.stack(losses).detach()

    expected = curve(torch.nn.CrossEntropyLoss(label_smoothing=0.05))
    assert expected[-1] < expected[0] / 3
    for inplace in (False, True):
        ours = torchops.CrossEntropyLoss(label_smoothing=0.05, inplace_backward=inplace)
        assert_close(curve(ours), expected, rtol=1e-4, atol=0)
