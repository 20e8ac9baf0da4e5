"""linear_cross_entropy against torch's linear layer and loss, in float64."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import torchops
from tests.logits import oracle
from torchops.logits import _linear_chunks, _linear_products

EVERY_OPTION = {"label_smoothing": 0.2, "z_loss": 0.1, "softcap": 3.0, "logit_scale": 1.7}


def unfused(input, linear_weight, target, linear_bias=None, chunk_size=None, **options):
    logits = F.linear(input, linear_weight, linear_bias)
    flat_target = target.flatten(0, -2) if target.is_floating_point() else target.flatten()
    loss = oracle.cross_entropy(logits.flatten(0, -2), flat_target, **options)
    return loss.view(input.shape[:-1]) if loss.dim() else loss


def problem(device, rows=(3, 7), features=6, classes=19, dtype=torch.float64):
    target = torch.randint(classes, rows)
    target.view(-1)[1::4] = -100
    tensors = {
        "input": torch.randn(*rows, features).to(dtype),
        "linear_weight": (torch.randn(classes, features) / features**0.5).to(dtype),
        "linear_bias": torch.randn(classes).to(dtype),
        "target": target,
    }
    return {name: tensor.to(device) for name, tensor in tensors.items()}


def value_and_gradients(loss, tensors, frozen=(), scale=1.0, **options):
    leaves = {
        name: tensor.detach().requires_grad_()
        for name, tensor in tensors.items()
        if tensor.is_floating_point() and name not in frozen
    }
    value = loss(**tensors | leaves, **options)
    upstream = torch.linspace(-1, 2, value.numel()).view(value.shape).to(value) * scale
    gradients = torch.autograd.grad(value, list(leaves.values()), upstream)
    return {"value": value.detach(), **dict(zip(leaves, gradients, strict=True))}


def exact(tensors, **options):
    doubles = {name: t.double() if t.is_floating_point() else t for name, t in tensors.items()}
    return value_and_gradients(unfused, doubles, **options)


def relative_errors(actual, expected):
    return {k: ((actual[k] - expected[k]).norm() / expected[k].norm()).item() for k in expected}


@pytest.fixture(params=["skipping", "masking"])
def ignoring(request, monkeypatch):
    """Ignored rows are skipped on the CPU; the CPU also runs what other devices do."""
    if request.param == "masking":
        monkeypatch.setattr(_linear_chunks, "_can_count_without_waiting", lambda target: False)


@pytest.fixture(params=["half products", "widened products"])
def multiplying(request, monkeypatch):
    """Every CPU runs what those with and without instructions for half types do, in many tiles."""
    has_instructions = request.param == "half products"
    monkeypatch.setattr(_linear_products, "_cpu_multiplies", lambda dtype: has_instructions)
    monkeypatch.setattr(_linear_products, "_TILE_ELEMENTS", 150)


@pytest.mark.parametrize("chunk_size", [None, 1, 8, 2**40])
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_values_and_gradients(device, ignoring, reduction, chunk_size):
    tensors = problem(device)
    weight = {"weight": torch.rand(19, dtype=torch.float64, device=device)}
    soft = {"target": torch.rand(3, 7, 19, dtype=torch.float64, device=device)}
    for extra in ({}, weight, soft, soft | weight):
        for options in ({}, EVERY_OPTION):
            given = tensors | extra
            options = {**options, "reduction": reduction, "chunk_size": chunk_size}
            frozen = () if "target" in extra else ("weight",)  # torch has no such gradient
            actual = value_and_gradients(torchops.linear_cross_entropy, given, frozen, **options)
            assert_close(actual, exact(given, frozen=frozen, **options))


def test_any_strides_and_label_type(device):
    tensors = problem(device)
    tensors["input"] = tensors["input"].permute(2, 1, 0).contiguous().permute(2, 1, 0)
    tensors["linear_weight"] = tensors["linear_weight"].repeat(2, 2)[::2, ::2]
    tensors["linear_bias"] = tensors["linear_bias"][:1].expand(19)
    tensors["target"] = tensors["target"].to(torch.uint8).T.contiguous().T
    before = {name: tensor.clone() for name, tensor in tensors.items()}
    options = {"ignore_index": 156, "chunk_size": 4}
    actual = value_and_gradients(torchops.linear_cross_entropy, tensors, **options)
    assert_close(actual, exact(tensors, **options))
    assert_close(tensors, before, rtol=0, atol=0)


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_what_an_ignored_row_holds_changes_nothing(device, ignoring, reduction):
    tensors = problem(device)
    expected = exact(tensors, reduction=reduction)
    tensors["input"][tensors["target"] == -100] = math.nan
    actual = value_and_gradients(torchops.linear_cross_entropy, tensors, reduction=reduction)
    assert_close(actual, expected)
    gradient = torch.func.grad(lambda w: torchops.linear_cross_entropy(**tensors | w))
    assert gradient({"linear_weight": tensors["linear_weight"]})["linear_weight"].isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("rows", [0, 5])
def test_a_mean_over_nothing_is_zero(device, ignoring, rows, dtype):
    tensors = problem(device, (rows,), dtype=dtype)
    tensors["target"].fill_(-100)
    for result in value_and_gradients(torchops.linear_cross_entropy, tensors).values():
        assert_close(result, torch.zeros_like(result))


def test_one_row_without_a_batch_axis(device):
    tensors = problem(device, (1,))
    alone = tensors | {"input": tensors["input"][0], "target": tensors["target"][0]}
    assert_close(torchops.linear_cross_entropy(**alone, reduction="none"), unfused(**tensors))


def test_backward_twice_with_different_upstreams(device):
    tensors = problem(device)
    weight = tensors["linear_weight"].requires_grad_()
    (expected,) = torch.autograd.grad(unfused(**tensors), weight)
    loss = torchops.linear_cross_entropy(**tensors)
    (first,) = torch.autograd.grad(3 * loss, weight, retain_graph=True)
    (second,) = torch.autograd.grad(-2 * loss, weight)
    assert_close((first, second), (3 * expected, -2 * expected))


@pytest.mark.unemulated
@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_does_not_drift_over_many_chunks(device, multiplying, dtype, reduction):
    tensors = problem(device, (2048,), 16, 24, dtype)
    tensors["input"] += 2  # so that the sums grow
    options = {"reduction": reduction, "chunk_size": 2}
    actual = value_and_gradients(torchops.linear_cross_entropy, tensors, **options)
    assert [result.dtype for result in actual.values()] == [torch.float32, dtype, dtype, dtype]
    assert max(relative_errors(actual, exact(tensors, **options)).values()) < torch.finfo(dtype).eps


@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize(("scale", "class_weight"), [(2.0**20, 1.0), (1e-9, 1.0), (1.0, 1e6)])
def test_float16_autocast_stays_in_range(device, multiplying, reduction, scale, class_weight):
    tensors = problem(device, (300,), dtype=torch.float32)
    tensors["input"][:, 0], tensors["linear_weight"][:, 0] = 1000, 0
    tensors["target"].fill_(3)  # a chunk's sum for that class is far beyond 65,504
    tensors["weight"] = torch.full((19,), class_weight, device=device)
    options = {"reduction": reduction, "scale": scale, "frozen": ["weight"]}
    with torch.autocast(device, dtype=torch.float16):
        actual = value_and_gradients(torchops.linear_cross_entropy, tensors, **options)
    assert {result.dtype for result in actual.values()} == {torch.float32}
    assert max(relative_errors(actual, exact(tensors, **options)).values()) < 2e-3


def test_float16_keeps_the_gradients_of_rare_classes(device, multiplying):
    tensors = problem(device, (64,), 8, 200, torch.float32)
    tensors["linear_bias"][100:] = -15  # probabilities of about 1e-9
    tensors["target"] %= 100
    with torch.autocast(device, dtype=torch.float16):
        actual = value_and_gradients(torchops.linear_cross_entropy, tensors)["linear_bias"]
    assert_close(actual[100:].double(), exact(tensors)["linear_bias"][100:], rtol=0.1, atol=0)


@pytest.mark.parametrize("extreme", ["ignored upstream", "counts", "weight"])
def test_float16_scaling_allows_for_extremes(device, ignoring, multiplying, extreme):
    tensors = problem(device, dtype=torch.float32)
    upstream = torch.ones(3, 7, device=device)
    if extreme == "ignored upstream":
        upstream[tensors["target"] == -100] = 1e12
    elif extreme == "counts":
        tensors["target"] = torch.rand(3, 7, 19, device=device) * 1e4
    else:
        tensors["input"] /= 1024
        tensors["linear_weight"] *= 1024

    def weighed(loss):
        return lambda **given: loss(**given, reduction="none") * upstream

    with torch.autocast(device, dtype=torch.float16):
        actual = value_and_gradients(weighed(torchops.linear_cross_entropy), tensors)
    assert (
        max(relative_errors(actual, value_and_gradients(weighed(unfused), tensors)).values()) < 5e-3
    )


@pytest.mark.compiles
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_an_exported_head_takes_any_length(reduction):
    head = torchops.LinearCrossEntropyLoss(6, 19, reduction=reduction, dtype=torch.float64)
    first, other = problem("cpu"), problem("cpu", (3, 11))
    lengths = [{1: torch.export.Dim("length")}] * 2
    program = torch.export.export(head, (first["input"], first["target"]), dynamic_shapes=lengths)
    expected = unfused(other["input"], head.linear.weight, other["target"], reduction=reduction)
    assert_close(program.module()(other["input"], other["target"]), expected)


def test_the_losses_of_rows_are_no_view():
    assert not torchops.linear_cross_entropy(**problem("cpu"), reduction="none")._is_view()


def test_autocast_takes_mixed_dtypes_and_leaves_float64(device, multiplying):
    tensors = problem(device, dtype=torch.float32)
    tensors["input"] = tensors["input"].bfloat16()
    with torch.autocast(device, dtype=torch.bfloat16):
        actual = value_and_gradients(torchops.linear_cross_entropy, tensors)
        doubles = problem(device)
        assert_close(value_and_gradients(torchops.linear_cross_entropy, doubles), exact(doubles))
    assert [t.dtype for t in actual.values()][:3] == [torch.float32, torch.bfloat16, torch.float32]
    assert max(relative_errors(actual, exact(tensors)).values()) < 0.01


def products_in_rows(tensors, features, classes, **options):
    """The multiplications in all matrix products, in units of one row's logits."""
    with profile(activities=[ProfilerActivity.CPU], with_flops=True) as run:
        value_and_gradients(torchops.linear_cross_entropy, tensors, **options)
    flops = sum(event.flops for event in run.events() if event.name in ("aten::mm", "aten::addmm"))
    in_place = [event.input_shapes for event in run.events() if event.name == "aten::addmm_"]
    flops += sum(2 * math.prod(shapes[1]) * shapes[2][1] for shapes in in_place)
    return flops / (2 * features * classes)


@pytest.mark.parametrize(
    ("options", "products"),
    [
        ({}, 3),
        ({"reduction": "none"}, 4),
        ({"frozen": ["linear_weight"]}, 2),
        ({"frozen": ["input"]}, 2),
    ],
)
def test_ignored_rows_and_frozen_tensors_cost_no_product(options, products):
    tensors = problem("cpu", (40,))
    del tensors["linear_bias"]
    assert products_in_rows(tensors, 6, 19, chunk_size=8, **options) == products * 30


@pytest.mark.parametrize(
    ("capabilities", "onednn", "factors"),
    [
        ({"avx512_bf16": True}, True, "c10::BFloat16"),
        ({"avx512_bf16": True}, False, "float"),
        ({"avx512_f": True}, True, "float"),
    ],
)
def test_a_cpu_multiplies_in_bfloat16_only_where_it_can(monkeypatch, capabilities, onednn, factors):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: onednn)
    profiling = profile(activities=[ProfilerActivity.CPU], record_shapes=True)
    with profiling as run, torch.autocast("cpu"):
        value_and_gradients(torchops.linear_cross_entropy, problem("cpu", dtype=torch.float32))
    events = run.profiler.kineto_results.events()
    products = [e for e in events if e.name() in ("aten::mm", "aten::addmm", "aten::addmm_")]
    assert {product.dtypes()[0] for product in products} == {factors}


def peak_bytes(function):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        function()
    events = [event for event in run.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return torch.tensor(changes).cumsum(0).max().item()


@pytest.mark.unemulated
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.compiles)])
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_memory_is_the_gradients_and_one_chunk(reduction, compiled):
    features, classes, chunk_size = 64, 4000, 32
    loss = torchops.linear_cross_entropy
    if compiled:
        torch.compiler.reset()
        loss = torch.compile(loss, backend="aot_eager", fullgraph=True)
    for rows in (128, 1024):
        tensors = problem("cpu", (rows,), features, classes, torch.float32)

        def step(tensors=tensors):
            value_and_gradients(loss, tensors, reduction=reduction, chunk_size=chunk_size)

        step()
        gradients, chunk = 4 * (rows + classes) * features, 4 * chunk_size * classes
        assert gradients < peak_bytes(step) < (2 if compiled else 1) * gradients + 1.25 * chunk


def test_no_gradient_is_computed_where_none_is_needed():
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            results = operator(*args, **(kwargs or {}))
            if operator.namespace == "torchops":
                self.numbers = sum(result.numel() for result in results)
            return results

    head = torchops.LinearCrossEntropyLoss(4, 9)
    with torch.no_grad(), Recorder() as recorder:
        head(torch.randn(5, 4), torch.randint(9, (5,)))
    assert recorder.numbers == 1


def test_the_module_ties_its_weight_and_keeps_its_options(device):
    embedding = torch.nn.Embedding(19, 6, device=device, dtype=torch.float64)
    options = {"weight": torch.rand(19, dtype=torch.float64), "ignore_index": 3, **EVERY_OPTION}
    head = torchops.LinearCrossEntropyLoss(
        6, 19, bias=True, device=device, dtype=torch.float64, chunk_size=4, **options
    )
    head.linear.weight = embedding.weight
    tokens = torch.randint(19, (2, 12), device=device)
    hidden, target = embedding(tokens[:, :-1]).tanh(), tokens[:, 1:]
    options["weight"] = options["weight"].to(device)
    losses = (
        head(hidden, target),
        unfused(hidden, embedding.weight, target, head.linear.bias, **options),
    )
    parameters = list(head.parameters())
    assert_close(*(torch.autograd.grad(loss, parameters, retain_graph=True) for loss in losses))
    assert list(head.state_dict()) == ["weight", "linear.weight", "linear.bias"]
    assert "ignore_index=3" in repr(head)
    assert "chunk_size=4" in repr(head)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"input": torch.zeros(3, 5)}, ValueError, r"\(3, 5\) and \(9, 4\)"),
        ({"input": torch.tensor(1.0)}, ValueError, r"input must have shape \(..., H\)"),
        ({"input": torch.zeros(3, 4).long()}, TypeError, "input must have dtype"),
        ({"linear_weight": torch.zeros(0, 4)}, ValueError, "V > 0"),
        ({"linear_weight": torch.zeros(9, 4).half()}, TypeError, "linear_weight .*float16"),
        ({"linear_weight": torch.nn.Linear(4, 9)}, TypeError, "linear_weight .* got Linear"),
        ({"linear_weight": torch.zeros(9, 4, device="meta")}, ValueError, "linear_weight .* meta"),
        ({"linear_bias": torch.zeros(1)}, ValueError, r"linear_bias must have shape \(9,\)"),
        ({"target": torch.zeros(3)}, ValueError, r"indices of shape \(3,\) or .* \(3, 9\)"),
        ({"target": torch.zeros(3, 9), "ignore_index": 0}, ValueError, "needs class indices"),
        ({"weight": torch.ones(4)}, ValueError, r"weight must have shape \(9,\)"),
        ({"chunk_size": 0}, ValueError, "chunk_size must be at least 1"),
        ({"chunk_size": 2.0}, TypeError, "chunk_size must be an integer"),
        ({"reduction": "max"}, ValueError, "reduction must be"),
        pytest.param(
            {"target": torch.tensor([0, 9, 1]), "weight": torch.ones(9)},
            IndexError,
            "target 9 is out of range",
            marks=pytest.mark.unemulated,
        ),
    ],
)
def test_mistakes(change, error, message):
    tensors = {"input": torch.zeros(3, 4), "linear_weight": torch.zeros(9, 4)}
    with pytest.raises(error, match=message):
        torchops.linear_cross_entropy(**tensors | {"target": torch.tensor([0, 1, 2])} | change)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"num_classes": 0}, "num_classes"), ({"weight": torch.ones(3)}, r"shape \(9,\)")],
)
def test_the_module_refuses_mistakes_when_it_is_made(change, message):
    with pytest.raises(ValueError, match=message):
        torchops.LinearCrossEntropyLoss(**{"in_features": 4, "num_classes": 9} | change)
