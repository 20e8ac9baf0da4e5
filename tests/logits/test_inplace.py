import pytest
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchops
from tests.logits.layouts import each_layout


def overwriting(logits, target, **options):
    return torchops.cross_entropy(logits, target, inplace_backward=True, **options)


@pytest.fixture
def leaf(device):
    return torch.randn(6, 5, device=device, requires_grad=True)


@pytest.fixture
def labels(device):
    return torch.arange(6, device=device) % 5


@each_layout
@pytest.mark.parametrize("soft", [False, True])
def test_the_same_gradient_replaces_the_logits(device, layout, soft):
    leaf = torch.randn(layout.shape, device=device, requires_grad=True)
    target = torch.rand_like(leaf, requires_grad=True) if soft else leaf.argmin(1)
    logits = layout.place(leaf, device, torch.float32)
    inputs = (logits, target)[: 1 + soft]
    expected = torch.autograd.grad(torchops.cross_entropy(logits, target), inputs)
    loss = overwriting(logits, target)
    assert torch.equal(logits, leaf)
    gradients = torch.autograd.grad(loss, inputs)
    assert_close(gradients, expected, rtol=0, atol=0)
    assert gradients[0].data_ptr() == logits.data_ptr()


def test_autograd_raises_if_it_still_needs_the_logits(leaf, labels):
    logits = leaf * 2
    other = logits.square().sum()
    overwriting(logits, labels).backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        other.backward()


@pytest.mark.parametrize(
    "make_logits",
    [
        lambda leaf: leaf,
        lambda leaf: leaf.view(5, 6).T,
        lambda leaf: (leaf * 2)[:1].expand(6, 5),
        lambda leaf: (leaf * 2).flatten().unfold(0, 5, 2)[:6],
    ],
    ids=["leaf", "view_of_leaf", "expanded", "overlapping"],
)
def test_ignored_for_memory_that_is_not_its_own(leaf, labels, make_logits):
    logits = make_logits(leaf)
    before = logits.clone()
    expected = torch.autograd.grad(F.cross_entropy(make_logits(leaf), labels), leaf)
    assert_close(torch.autograd.grad(overwriting(logits, labels), leaf), expected)
    assert torch.equal(logits, before)


class Aliasing(torch.autograd.Function):
    """Returns `alias(input)`, and passes the gradient on."""

    @staticmethod
    def forward(ctx, input, alias):
        return alias(input)

    @staticmethod
    def backward(ctx, upstream):
        return upstream, None


def with_swapped_data(tensor):
    result = tensor.clone()
    result.data = tensor.data
    return result


UNTRACKED_ALIASES = {
    "unsafe_chunk": lambda x: x.unsafe_chunk(1)[0],
    "unsafe_split_with_sizes": lambda x: x.unsafe_split_with_sizes([6])[0],
    "_unsafe_view": lambda x: torch.ops.aten._unsafe_view(x, (6, 5)),
    "detach": lambda x: Aliasing.apply(x, Tensor.detach),
    "data": lambda x: Aliasing.apply(x, lambda x: x.data),
    "dlpack": lambda x: Aliasing.apply(x, lambda x: torch.from_dlpack(x.detach())),
    "changed_in_place": lambda x: Aliasing.apply(x, lambda x: x.data).mul_(1),
    "swapped_data": with_swapped_data,
}


@pytest.mark.parametrize("viewed", [False, True])
@pytest.mark.parametrize("name", UNTRACKED_ALIASES)
def test_a_parameter_is_safe_behind_an_alias_that_is_no_view(leaf, labels, name, viewed):
    before = leaf.detach().clone().requires_grad_()
    logits = UNTRACKED_ALIASES[name](leaf)
    overwriting(logits.view(6, 5) if viewed else logits, labels).backward()
    F.cross_entropy(before, labels).backward()
    assert torch.equal(leaf, before)
    assert_close(leaf.grad, before.grad)


@pytest.mark.parametrize("alias", [lambda x: x, lambda x: x.unsafe_chunk(1)[0]])
def test_a_result_that_its_operator_saved_is_safe(leaf, labels, alias):
    expected = torch.autograd.grad(F.cross_entropy(leaf.exp(), labels), leaf)
    assert_close(torch.autograd.grad(overwriting(alias(leaf.exp()), labels), leaf), expected)


@pytest.mark.parametrize(
    "head",
    [
        lambda x, weight: F.linear(x, weight),
        lambda x, weight: F.linear(x.flatten(0, 1), weight, weight[0]),
        lambda x, weight: F.linear(x, weight).div_(2),
        lambda x, weight: Aliasing.apply(x, Tensor.clone),
    ],
    ids=["linear", "with_bias", "scaled_in_place", "function"],
)
def test_the_logits_of_usual_heads_are_overwritten(leaf, labels, head):
    logits = head(leaf.view(2, 3, 5), leaf.new_ones(5, 5))
    before = logits.clone()
    overwriting(logits.view(6, 5), labels).backward()
    assert not torch.equal(logits, before)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(
    "keep",
    [Tensor.detach, lambda x: torch.nn.Parameter(x.detach()), lambda x: x.unsafe_chunk(1)[0]],
)
def test_an_alias_of_a_heads_logits_is_safe(leaf, labels, keep, bias):
    logits = F.linear(leaf.view(2, 3, 5), leaf.new_ones(5, 5), leaf[0] if bias else None)
    kept, before = keep(logits), logits.clone()
    overwriting(logits.view(6, 5), labels).backward()
    assert torch.equal(kept, before)


def test_ignored_where_the_target_shares_the_memory(leaf):
    def gradient(cross_entropy):
        values = leaf.abs()
        return torch.autograd.grad(cross_entropy(values[1:], values[:-1]), leaf)

    assert_close(gradient(overwriting), gradient(F.cross_entropy))


def with_create_graph(loss, leaf):
    return torch.autograd.grad(loss(leaf), leaf, create_graph=True)


def with_retain_graph(loss, leaf):
    return torch.autograd.grad(loss(leaf), leaf, retain_graph=True)


def with_checkpointing(loss, leaf):
    return torch.autograd.grad(checkpoint(loss, leaf, use_reentrant=False), leaf)


def with_batched_upstream(loss, leaf):
    return torch.autograd.grad(loss(leaf), leaf, leaf.new_tensor([1, 2]), is_grads_batched=True)


def with_func(loss, leaf):
    return torch.func.grad(loss)(leaf)


def with_compile(loss, leaf):
    torch.compiler.reset()
    return torch.autograd.grad(torch.compile(loss, backend="aot_eager", fullgraph=True)(leaf), leaf)


@pytest.mark.parametrize(
    "differentiate",
    [
        with_create_graph,
        with_retain_graph,
        with_checkpointing,
        with_batched_upstream,
        with_func,
        pytest.param(with_compile, marks=pytest.mark.compiles),
    ],
)
def test_ignored_where_backward_is_not_a_plain_one(leaf, labels, differentiate):
    # `exp` needs its result again, after the loss's backward.
    expected = differentiate(lambda x: F.cross_entropy(x.exp(), labels), leaf)
    assert_close(differentiate(lambda x: overwriting(x.exp(), labels), leaf), expected)


@pytest.mark.unemulated
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize(
    "shape", [(256, 4001), (2, 64, 64, 128), (2, 64, 128, 64)], ids=["rows", "planes", "last"]
)
def test_extra_memory_is_the_gradient_and_a_few_numbers_a_row(device, shape, inplace):
    logits = torch.randn(shape, device=device, requires_grad=True) * 1
    logits = logits.movedim(-1, 1) if shape[-1] == 64 else logits
    labels = logits.argmax(1)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        torch.autograd.grad(
            torchops.cross_entropy(logits, labels, inplace_backward=inplace), logits
        )
    field = "self_cpu_memory_usage" if device == "cpu" else "self_device_memory_usage"
    allocated = sum(max(getattr(event, field), 0) for event in profile.events())
    gradient = 0 if inplace else logits.nbytes
    assert gradient < allocated <= gradient + logits.nbytes // 8
