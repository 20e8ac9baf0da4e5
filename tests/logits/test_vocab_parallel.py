"""The sharded loss, in real processes, against torch's loss on the whole logits."""

import contextlib
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import torchops
from tests.logits import oracle
from tests.logits.test_plain_kernels import plain_kernels
from torchops.logits import _ranks

SHARDS = [(4, 7), (1, 9, 1), (0, 11), (6, 0, 5)]
EVERY_OPTION = {"label_smoothing": 0.2, "z_loss": 0.1, "softcap": 3.0, "logit_scale": 1.7}
OPTIONS = [{}, {"label_smoothing": 0.1}, {"label_smoothing": 1.0}, {"z_loss": 0.01}, EVERY_OPTION]
LABELS = torch.tensor([[0, 10, -100], [4, 3, 9]])


def value_and_gradients(loss, logits, target, **options):
    inputs = [t.detach().requires_grad_() for t in (logits, target) if t.is_floating_point()]
    value = loss(inputs[0] * 1, inputs[-1] if len(inputs) == 2 else target, **options)
    upstream = torch.linspace(-1, 2, value.numel()).view(value.shape).to(value)
    return value.detach(), torch.autograd.grad(value, inputs, upstream)


def on_a_shard(rank, device, sizes, logits, target, options, plain=False):
    target = target.split(sizes, -1)[rank] if target.is_floating_point() else target
    tensors = logits.split(sizes, -1)[rank].to(device), target.to(device)
    options = {k: v.to(device) if torch.is_tensor(v) else v for k, v in options.items()}
    with plain_kernels() if plain else contextlib.nullcontext():
        return value_and_gradients(torchops.vocab_parallel_cross_entropy, *tensors, **options)


def whole_loss(logits, target, inplace_backward=False, **options):
    target = target.movedim(-1, 1) if target.is_floating_point() else target
    return oracle.cross_entropy(logits.movedim(-1, 1), target, **options)


@pytest.fixture
def sharded(ranks_of_size, device):
    """The value, which every rank must agree on, and the joined gradients."""

    def run(sizes, logits, target, plain=False, **options):
        ranks = ranks_of_size(len(sizes))
        values, gradients = zip(
            *ranks.run(on_a_shard, device, sizes, logits, target, options, plain), strict=True
        )
        for value in values:
            assert_close(value, values[0], rtol=0, atol=0, equal_nan=True)
        joined = tuple(torch.cat(parts, -1).cpu() for parts in zip(*gradients, strict=True))
        return values[0].cpu(), joined

    return run


@pytest.mark.parametrize("plain", [False, True], ids=["native", "plain"])
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("sizes", SHARDS, ids=str)
def test_it_equals_the_loss_of_one_process(sharded, sizes, reduction, plain):
    logits = torch.randn(2, 3, 11, dtype=torch.float64) * 3
    for target in (LABELS, torch.rand_like(logits)):
        for weight in (None, torch.rand(11, dtype=torch.float64)):
            for options in OPTIONS:
                options = {**options, "weight": weight, "reduction": reduction}
                expected = value_and_gradients(whole_loss, logits, target, **options)
                assert_close(sharded(sizes, logits, target, plain, **options), expected)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_long_rows_are_rounded_once(sharded, dtype, inplace):
    logits, labels = torch.randn(5, 7001).to(dtype), torch.tensor([0, 7000, 4999, 5000, 255])
    logits[0, 0] = 16  # its gradient, p - 1, cancels
    options = {"reduction": "none", "ignore_index": 255, "inplace_backward": inplace}
    value, (gradient,) = sharded((5000, 2001), logits, labels.short(), **options)
    expected, (of_logits,) = value_and_gradients(whole_loss, logits.double(), labels, **options)
    assert gradient.dtype == dtype
    assert_close(value, expected.float())
    tolerance = {"rtol": max(torch.finfo(dtype).eps, 1e-5), "atol": 1e-6, "check_dtype": False}
    assert_close(gradient, of_logits, **tolerance)


@pytest.mark.parametrize("sizes", [(1, 3), (2, 2), (4, 0), (1, 1, 2), (0, 3, 1)], ids=str)
def test_smoothing_is_spread_over_all_shards(sharded, sizes):
    logits = torch.tensor([[1.0, 2.0, 3.0, 4.0]])
    value, _ = sharded(sizes, logits, torch.tensor([0]), label_smoothing=0.1)
    assert value.item() == pytest.approx(3.2901897)


INF, NAN, LN2 = math.inf, math.nan, math.log(2)
HARD_CASES = {
    "large logits": ([[1e8, 1e8]], [1], LN2, [[0.5, -0.5]]),
    "a shard of -inf": ([[-INF, 10.0]], [1], 0, [[0, 0]]),
    "a shard of -inf, probabilities": ([[-INF, 0.0]], [[0.0, 1.0]], 0, [[0, 0]]),
    "a forbidden target": ([[-INF, 0.0]], [0], INF, [[-1, 1]]),
    "a forbidden probability": ([[-INF, 0.0]], [[0.5, 0.5]], INF, [[-0.5, 0.5]]),
    "ignored NaN": ([[NAN, -INF], [0.0, 0.0]], [-100, 0], LN2, [[0, 0], [-0.5, 0.5]]),
    "counted NaN": ([[NAN, 0.0]], [1], NAN, [[NAN, NAN]]),
    "all ignored": ([[1.0, 2.0]], [-100], 0, [[0, 0]]),
    "no rows": (torch.zeros(0, 2), torch.zeros(0, dtype=torch.long), 0, torch.zeros(0, 2)),
    "unbatched": ([0.0, 0.0], 1, LN2, [0.5, -0.5]),
}


@pytest.mark.parametrize("plain", [False, True], ids=["native", "plain"])
@pytest.mark.parametrize("name", HARD_CASES)
def test_hard_cases(sharded, name, plain):
    logits, target, loss, gradient = map(torch.as_tensor, HARD_CASES[name])
    value, gradients = sharded((1, 1), logits, target, plain)
    assert_close((value, -gradients[0]), (loss.float(), gradient.float()), equal_nan=True)


def call(rank, changes_of_rank_1, changes_of_all, is_first=False):
    if is_first:
        _ranks._agreed_devices.clear()
    arguments = {"input": torch.zeros(2, 2 + rank), "target": torch.tensor([0, 8])}
    changes = changes_of_all | (changes_of_rank_1 if rank == 1 else {})
    return torchops.vocab_parallel_cross_entropy(**arguments | changes)


@pytest.mark.parametrize(
    ("of_rank_1", "of_all", "error", "message"),
    [
        ({}, {"target": torch.tensor([0, 9])}, IndexError, "target 9 .* 0 to 8"),
        ({"target": torch.tensor([-4, 8])}, {}, IndexError, "target -4 is out of range"),
        ({"target": torch.tensor([8, 0])}, {}, ValueError, "same on every rank"),
        ({"target": torch.tensor([0])}, {}, ValueError, r"on rank 1: .* of shape \(2,\)"),
        ({"target": torch.zeros(2, 3)}, {}, ValueError, "class indices.*rank 1.*probabilities"),
        ({"input": torch.zeros(1, 3), "target": torch.tensor([0])}, {}, ValueError, r"\(1,\)"),
        ({"input": torch.zeros(2, 3).double()}, {}, ValueError, "float32.*rank 1.*float64"),
        ({"input": torch.zeros(2, 3, device="meta")}, {}, ValueError, "on rank 1: .* got meta"),
        ({"input": None}, {}, TypeError, "on rank 1: input must be a torch.Tensor"),
        ({"input": torch.tensor(1.0)}, {}, ValueError, "on rank 1: input must have shape"),
        ({}, {"input": torch.zeros(2, 0)}, ValueError, "at least one class"),
        ({"z_loss": 0.1}, {}, ValueError, "z_loss=0.0.*rank 1.*z_loss=0.1"),
        ({"reduction": "max"}, {}, ValueError, "on rank 1: reduction must be"),
        ({"weight": torch.ones(9)}, {}, ValueError, "no weight.*rank 1.*a weight"),
        ({"weight": torch.ones(4)}, {"weight": torch.ones(9)}, ValueError, r"\(9,\).*\(3,\)"),
        ({}, {"weight": torch.ones(9, requires_grad=True)}, ValueError, "no gradient"),
    ],
)
@pytest.mark.parametrize("is_first", [True, False], ids=["first call", "later call"])
def test_a_mistake_raises_on_every_rank(ranks_of_size, of_rank_1, of_all, error, message, is_first):
    ranks = ranks_of_size(3)
    ranks.run(call, {}, {})
    for result in ranks.attempt(call, of_rank_1, of_all, is_first):
        assert isinstance(result, Exception)
        with pytest.raises(error, match=message):
            raise result
    assert [value.item() for value in ranks.run(call, {}, {})] == pytest.approx([math.log(9)] * 3)


def in_a_subgroup_with_own_weights(rank, logits, weight):
    group = dist.new_group([0, 2])
    shard, own = (tensor.split((4, 7), -1)[rank // 2] for tensor in (logits, weight))
    return torchops.vocab_parallel_cross_entropy(shard, LABELS, group, weight=own, **EVERY_OPTION)


def test_a_subgroup_and_sharded_weights(ranks_of_size):
    logits, weight = torch.randn(2, 3, 11), torch.rand(11)
    first, outsider, second = ranks_of_size(3).attempt(
        in_a_subgroup_with_own_weights, logits, weight
    )
    assert_close([first, second], [whole_loss(logits, LABELS, weight=weight, **EVERY_OPTION)] * 2)
    assert isinstance(outsider, TypeError)
    assert "includes this process" in str(outsider)


class Calls(torch.utils._python_dispatch.TorchDispatchMode):
    """The operators, the numbers sent, and any reading of a tensor by the host."""

    def __enter__(self):
        self.names, self.sent = [], 0
        self.reading = mock.patch.object(torch.Tensor, "tolist", side_effect=AssertionError)
        self.reading.start()
        return super().__enter__()

    def __exit__(self, *details):
        self.reading.stop()
        assert "aten::_local_scalar_dense" not in self.names
        return super().__exit__(*details)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is not torch.ops.aten.detach.default:
            self.names.append(operator.name())
        if operator.namespace == "c10d":
            self.sent += (args[1] if "gather" in operator.name() else args[0][0]).numel()
        return operator(*args, **(kwargs or {}))


def calls_of_a_later_step(rank, rows, classes):
    torchops.vocab_parallel_cross_entropy(torch.zeros(2, 3), torch.tensor([0, 1]))
    logits = torch.randn(rows, classes + rank, requires_grad=True)
    labels, one = torch.zeros(rows, dtype=torch.long), torch.ones(())
    with Calls() as calls:
        loss = torchops.vocab_parallel_cross_entropy(logits, labels, **EVERY_OPTION)
        torch.autograd.grad(loss, logits, one)
    return len(calls.names), calls.sent


def test_a_step_is_nine_calls_with_no_wait_and_five_numbers_a_row(ranks_of_size):
    assert ranks_of_size(2).run(calls_of_a_later_step, 100, 3000) == [(9, 5 * 100 + 135)] * 2


def memory_reused(rank, inplace):
    logits = torch.randn(2, 3, 6, requires_grad=True) * 2
    before = logits.detach().clone()
    loss = torchops.vocab_parallel_cross_entropy(logits, LABELS, inplace_backward=inplace)
    (gradient,) = torch.autograd.grad(loss, logits)
    return torch.equal(logits, gradient), torch.equal(logits, before)


def test_the_logits_are_overwritten_only_on_request(ranks_of_size):
    assert ranks_of_size(2).run(memory_reused, True) == [(True, False)] * 2
    assert ranks_of_size(2).run(memory_reused, False) == [(False, True)] * 2


def parameter_survives(rank):
    parameter = torch.nn.Parameter(torch.ones(2, 3, 6))
    logits = parameter.unsafe_chunk(1)[0]
    torchops.vocab_parallel_cross_entropy(logits, LABELS, inplace_backward=True).backward()
    return bool((parameter == 1).all())


def test_a_parameter_behind_an_untracked_alias_is_not_overwritten(ranks_of_size):
    assert ranks_of_size(2).run(parameter_survives) == [True] * 2


def differentiate_further(rank, how):
    def loss(logits):
        return torchops.vocab_parallel_cross_entropy(logits, LABELS)

    logits = torch.randn(2, 3, 6, requires_grad=True)
    if how == "func":
        return torch.func.grad(loss)(logits)
    return torch.autograd.grad(loss(logits), logits, create_graph=True)


@pytest.mark.parametrize("how", ["func", "create_graph"])
def test_other_derivatives_raise(ranks_of_size, how):
    for result in ranks_of_size(2).attempt(differentiate_further, how):
        assert isinstance(result, NotImplementedError)


def wrapped(rank, how, logits):
    loss = torchops.vocab_parallel_cross_entropy
    shard = logits.split((4, 7), -1)[rank]
    if how == "compile":
        return value_and_gradients(torch.compile(loss, backend="aot_eager"), shard, LABELS)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        return value_and_gradients(loss, shard.bfloat16(), LABELS)


@pytest.mark.parametrize("how", [pytest.param("compile", marks=pytest.mark.compiles), "autocast"])
def test_under_compile_and_autocast(ranks_of_size, how):
    logits = torch.randn(2, 3, 11).bfloat16().float()
    value, (gradient,) = value_and_gradients(whole_loss, logits, LABELS)
    results = ranks_of_size(2).run(wrapped, how, logits)
    for (actual, (part,)), expected in zip(results, gradient.split((4, 7), -1), strict=True):
        assert_close(actual, value)
        assert_close(part, expected.to(part.dtype))


def test_without_a_process_group_it_says_so():
    with pytest.raises(ValueError, match="init_process_group"):
        torchops.vocab_parallel_cross_entropy(torch.zeros(1, 2), torch.tensor([0]))
