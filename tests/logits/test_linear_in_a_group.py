"""linear_cross_entropy with a group, in real processes, against one process's unfused loss."""

import contextlib
import math
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import torchops
from tests.logits.test_linear import (
    EVERY_OPTION,
    exact,
    peak_bytes,
    problem,
    relative_errors,
    value_and_gradients,
)
from tests.logits.test_plain_kernels import plain_kernels
from tests.logits.test_vocab_parallel import Calls

CLASS_AXES = {"linear_weight": 0, "linear_bias": 0, "target": -1}


def in_the_world(**arguments):
    return torchops.linear_cross_entropy(**arguments, group=dist.group.WORLD)


def own_part(tensors, sizes, rank):
    axes = {k: axis for k, axis in CLASS_AXES.items() if tensors[k].is_floating_point()}
    return tensors | {k: tensors[k].split(sizes, axis)[rank] for k, axis in axes.items()}


def on_a_shard(rank, sizes, tensors, options, context):
    with context():
        return value_and_gradients(
            in_the_world, own_part(tensors, sizes, rank), ["weight"], **options
        )


def joined(ranks_of_size, sizes, tensors, context=contextlib.nullcontext, **options):
    parts = ranks_of_size(len(sizes)).run(on_a_shard, sizes, tensors, options, context)
    for name in ("value", "input"):
        assert_close([part[name] for part in parts], [parts[0][name]] * len(parts), rtol=0, atol=0)
    split = {name: axis for name, axis in CLASS_AXES.items() if name in parts[0]}
    return parts[0] | {k: torch.cat([part[k] for part in parts], axis) for k, axis in split.items()}


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("sizes", [(7, 12), (1, 17, 1), (10, 0, 9)], ids=str)
def test_it_equals_the_loss_of_one_process(ranks_of_size, device, sizes, reduction):
    tensors = problem(device)
    weight = {"weight": torch.rand(19, dtype=torch.float64, device=device)}
    soft = {"target": torch.rand(3, 7, 19, dtype=torch.float64, device=device)}
    for extra in ({}, weight, soft, soft | weight):
        for options, context in (
            ({}, contextlib.nullcontext),
            ({**EVERY_OPTION, "chunk_size": 4}, contextlib.nullcontext),
            (EVERY_OPTION, plain_kernels),
        ):
            options = {**options, "reduction": reduction}
            actual = joined(ranks_of_size, sizes, tensors | extra, context, **options)
            assert_close(actual, exact(tensors | extra, frozen=["weight"], **options))


def test_float16_allows_for_the_other_ranks_targets_and_weights(ranks_of_size):
    tensors = problem("cpu", dtype=torch.float32)
    tensors["target"] = torch.rand(3, 7, 19)
    tensors["weight"] = torch.ones(19)
    tensors["target"][..., :7], tensors["weight"][:7] = 1e-6, 1e-6
    halves = partial(torch.autocast, "cpu", torch.float16)
    actual = joined(ranks_of_size, (7, 12), tensors, halves)
    assert max(relative_errors(actual, exact(tensors, frozen=["weight"])).values()) < 3e-3


def checked_numerically(rank, tensors, reduction):
    """All ranks move the same whole weight, so its gradient is the sum of their parts."""

    def loss(input, weight):
        weight = weight.clone()
        if weight.requires_grad:
            weight.register_hook(lambda gradient: gradient if gradient is None else total(gradient))
        own = {"input": input, "linear_weight": weight.split((2, 3))[rank]}
        return in_the_world(**own, target=tensors["target"], reduction=reduction, **EVERY_OPTION)

    def total(gradient):
        dist.all_reduce(gradient := gradient.clone())
        return gradient

    inputs = [tensors[name].requires_grad_() for name in ("input", "linear_weight")]
    return torch.autograd.gradcheck(loss, inputs)


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_gradcheck(ranks_of_size, reduction):
    tensors = problem("cpu", (4,), 2, 5)
    assert ranks_of_size(2).run(checked_numerically, tensors, reduction) == [True] * 2


def cost_of_a_step(rank, rows, features, classes):
    torch.manual_seed(0)
    tensors = problem("cpu", (rows,), features, classes, torch.float32)
    tensors["target"].clamp_(min=0)
    peak = peak_bytes(lambda: value_and_gradients(in_the_world, tensors))
    with Calls() as calls:
        value_and_gradients(in_the_world, tensors)
    return peak, calls.sent


def test_no_rank_holds_its_logits_or_waits(ranks_of_size):
    rows, features, classes = 1024, 16, 4000
    for peak, sent in ranks_of_size(2).run(cost_of_a_step, rows, features, classes):
        assert peak < 4 * (rows + classes) * features + 1.25 * 4 * 128 * classes
        assert sent == 135 + rows * (5 + features)


def call(rank, changes_of_rank_1):
    tensors = {"input": torch.zeros(2, 4), "linear_weight": torch.zeros(2 + rank, 4)}
    changes = changes_of_rank_1 if rank == 1 else {}
    return in_the_world(**tensors | {"target": torch.tensor([0, 4])} | changes)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"target": torch.tensor([0, -100])}, ValueError, "same on every rank"),
        ({"target": torch.tensor([0, 5])}, IndexError, "target 5 .* 0 to 4"),
        ({"linear_weight": torch.zeros(3, 5)}, ValueError, r"on rank 1: .* \(3, 5\)"),
        ({"linear_weight": None}, TypeError, "on rank 1: linear_weight must be"),
        ({"chunk_size": 1}, ValueError, "chunks of 128.*rank 1.*chunks of 1"),
        ({"input": torch.zeros(2, 4, requires_grad=True)}, ValueError, "without backward"),
    ],
)
def test_a_mistake_raises_on_every_rank(ranks_of_size, change, error, message):
    ranks = ranks_of_size(2)
    for result in ranks.attempt(call, change):
        assert isinstance(result, Exception)
        with pytest.raises(error, match=message):
            raise result
    assert [value.item() for value in ranks.run(call, {})] == pytest.approx([math.log(5)] * 2)


def differentiate_twice(rank):
    input = torch.zeros(2, 4, requires_grad=True)
    loss = in_the_world(input=input, linear_weight=torch.zeros(3, 4), target=torch.tensor([0, 4]))
    torch.autograd.grad(loss, input, create_graph=True)


def test_second_derivatives_raise(ranks_of_size):
    for result in ranks_of_size(2).attempt(differentiate_twice):
        assert isinstance(result, NotImplementedError)
