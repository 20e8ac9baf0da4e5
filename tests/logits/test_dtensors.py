"""DTensors, in real processes, against torch's operators on the whole tensors."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import loss_parallel
from torch.testing import assert_close

import torchops
from tests.logits import oracle, test_kl_div, test_linear, test_token_scores
from tests.logits.test_linear import EVERY_OPTION, peak_bytes, problem

pytestmark = pytest.mark.unemulated
R, S0, S1, S2 = Replicate(), Shard(0), Shard(1), Shard(2)
mesh_of = functools.cache(lambda shape: init_device_mesh("cpu", shape))


def results(function, tensors, options):
    """The value and the gradients, as whole tensors. Class weights and a teacher get none."""
    learns = [k for k, t in tensors.items() if t.is_floating_point()]
    learns = [k for k in learns if not k.startswith(("weight", "teacher"))]
    leaves = {name: tensors[name].detach().requires_grad_() for name in learns}
    value = function(**tensors | leaves, **options)
    assert isinstance(value, DTensor) == any(isinstance(t, DTensor) for t in tensors.values())
    value = whole(value)
    gradients = torch.autograd.grad(value.sin().sum(), list(leaves.values()))
    for leaf, gradient in zip(leaves.values(), gradients, strict=True):
        assert getattr(gradient, "placements", None) == getattr(leaf, "placements", None)
    return value.detach(), *map(whole, gradients)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def distributed(tensors, shape, placements):
    mesh = mesh_of(shape)
    return tensors | {k: distribute_tensor(tensors[k], mesh, p) for k, p in placements.items()}


def on_a_rank(rank, function, tensors, shape, placements, options):
    return results(function, distributed(tensors, shape, placements), options)


@pytest.fixture
def check(ranks_of_size):
    def run(ours, theirs, tensors, shape, placements, **options):
        ranks = ranks_of_size(torch.Size(shape).numel())
        actual = ranks.run(on_a_rank, ours, tensors, shape, placements, options)
        assert_close(actual, [results(theirs, tensors, options)] * ranks.size)

    return run


# Of a (5, 4, 7) tensor: three ranks split its axis 1 as 2, 2 and 0.
LOGITS = [
    ((2,), [S0]),
    ((2,), [S1]),
    ((2,), [R]),
    ((3,), [S1]),
    ((3,), [S2]),
    ((2, 2), [S0, S1]),
    ((2, 2), [S1, S2]),
    ((2, 2), [S1, S1]),
    ((2, 2), [S0, S0]),
]


@pytest.mark.parametrize(("shape", "placements"), LOGITS, ids=str)
def test_softmax(check, shape, placements):
    tensors = {"input": torch.randn(5, 4, 7, dtype=torch.float64) * 300}
    tensors["input"][1:] /= 300
    for name in ("softmax", "log_softmax"):
        functions = getattr(torchops, name), getattr(F, name)
        check(*functions, tensors, shape, {"input": placements}, dim=1)


@pytest.mark.parametrize(("shape", "placements"), LOGITS, ids=str)
def test_cross_entropy(check, shape, placements):
    input, labels = torch.randn(5, 4, 7, dtype=torch.float64), torch.randint(4, (5, 7))
    labels[:2, 1:] = -100  # so that the ranks' rows weigh differently
    weight = torch.rand(4, dtype=torch.float64)
    for reduction in ("none", "mean", "sum"):
        for others, their_placements, options in (
            ({"target": labels}, {}, {}),
            ({"target": labels, "weight": weight}, {"target": [S0] * len(shape)}, EVERY_OPTION),
            ({"target": torch.rand_like(input)}, {"target": placements}, EVERY_OPTION),
        ):
            layout = (shape, {"input": placements, **their_placements})
            functions = torchops.cross_entropy, oracle.cross_entropy
            check(*functions, {"input": input, **others}, *layout, reduction=reduction, **options)


LAYERS = [
    ((2,), {"linear_weight": [S0]}),
    ((3,), {"input": [R], "linear_weight": [S0], "linear_bias": [S0]}),
    ((3,), {"input": [S1], "linear_weight": [R], "target": [S1]}),
    ((2,), {"input": [S1], "linear_weight": [S0]}),  # sequence parallel
    ((2,), {"input": [S2], "linear_weight": [S1]}),
    ((2, 2), {"input": [S0, R], "linear_weight": [R, S0], "target": [S0, R]}),
    ((2, 2), {"input": [S0, S1], "linear_weight": [S0, S0]}),
]


@pytest.mark.parametrize(("shape", "placements"), LAYERS, ids=str)
def test_linear_cross_entropy(check, shape, placements):
    tensors, functions = problem("cpu"), (torchops.linear_cross_entropy, test_linear.unfused)
    others = {"target": torch.rand(3, 7, 19).double(), "weight": torch.rand(19).double()}
    for reduction in ("none", "mean", "sum"):
        check(*functions, tensors, shape, placements, reduction=reduction)
        check(*functions, tensors | others, shape, placements, reduction=reduction, **EVERY_OPTION)


@pytest.mark.parametrize(("shape", "placements"), LAYERS[1:3] + LAYERS[5:6], ids=str)
def test_token_scores_and_the_divergence(check, shape, placements):
    check(test_token_scores.fused, test_token_scores.unfused, problem("cpu"), shape, placements)
    placements = {name.replace("target", "mask"): value for name, value in placements.items()}
    for reduction in ("none", "mean"):
        functions = torchops.linear_kl_div, test_kl_div.unfused
        check(*functions, test_kl_div.problem("cpu"), shape, placements, reduction=reduction)


def beside_loss_parallel(rank, size, tensors):
    placements = {"input": [R], "linear_weight": [S0], "linear_bias": [S0]}
    tensors = distributed(tensors, (size,), placements)

    def unfused(loss, target, input, linear_weight, linear_bias):
        return loss(F.linear(input, linear_weight, linear_bias), target)

    def step(function):
        leaves = {name: tensors[name].detach().requires_grad_() for name in placements}
        loss = function(target=tensors["target"], **leaves)
        loss.backward()
        return [whole(t) for t in (loss.detach(), *(leaf.grad for leaf in leaves.values()))]

    with loss_parallel():
        expected = step(functools.partial(unfused, F.cross_entropy))
    assert_close(step(torchops.linear_cross_entropy), expected)
    assert_close(step(functools.partial(unfused, torchops.cross_entropy)), expected)
    return expected[0]


@pytest.mark.parametrize("size", [2, 3])
def test_it_equals_loss_parallel(ranks_of_size, size):
    tensors = problem("cpu", (21,))
    losses = ranks_of_size(size).run(beside_loss_parallel, size, tensors)
    assert_close(losses, [test_linear.unfused(**tensors)] * size)


def peak_of_a_sharded_module(rank):
    torch.manual_seed(0)
    head, mesh = torchops.LinearCrossEntropyLoss(16, 8001), mesh_of((2,))
    head.linear.weight = torch.nn.Parameter(distribute_tensor(head.linear.weight, mesh, [S0]))
    features, labels = torch.randn(1024, 16, requires_grad=True), torch.randint(8001, (1024,))
    return peak_bytes(lambda: head(features, labels).backward())


def test_a_sharded_weight_is_never_gathered_nor_are_its_logits_held(ranks_of_size):
    weight, chunk = 4 * 4001 * 16, 4 * 4001 * 128
    assert max(ranks_of_size(2).run(peak_of_a_sharded_module)) < 1.5 * weight + 1.1 * chunk


def of_partial_halves(rank, logits, labels):
    input = DTensor.from_local(logits / 2, mesh_of((2,)), [Partial()])
    return whole(torchops.cross_entropy(input, labels)), whole(torchops.softmax(input, 1))


def test_partial_sums_are_added_first_and_keep_their_dtype(ranks_of_size):
    logits, labels = torch.randn(5, 4).bfloat16(), torch.randint(4, (5,))
    expected = F.cross_entropy(logits.float(), labels).bfloat16(), logits.softmax(1)
    assert_close(ranks_of_size(2).run(of_partial_halves, logits, labels), [expected] * 2)


def compiled(input, target):
    torch.compiler.reset()
    fullgraph = input.placements == (S0,)  # Sharded classes break the graph.
    return torch.compile(torchops.cross_entropy, backend="aot_eager", fullgraph=fullgraph)(
        input, target
    )


@pytest.mark.compiles
@pytest.mark.parametrize("placement", [S0, S1], ids=str)
def test_compiled(check, placement):
    tensors = {"input": torch.randn(6, 4), "target": torch.randint(4, (6,))}
    check(compiled, F.cross_entropy, tensors, (2,), {"input": [placement]})


def compiled_linear(**tensors):
    torch.compiler.reset()
    return torch.compile(torchops.linear_cross_entropy, backend="aot_eager")(**tensors)


@pytest.mark.compiles
@pytest.mark.parametrize("placements", [{"linear_weight": [S0]}, {"input": [S1]}], ids=str)
def test_the_linear_loss_compiled(check, placements):
    check(compiled_linear, test_linear.unfused, problem("cpu", (3, 8)), (2,), placements)


@pytest.mark.parametrize("placement", [S0, S1], ids=str)
@pytest.mark.parametrize(
    ("function", "target", "error", "message"),
    [
        (torchops.cross_entropy, [0, 1, 2, 4], IndexError, "target 4 is out of range"),
        (torchops.cross_entropy, [0, 1], ValueError, r"indices of shape \(4,\)"),
        (torchops.vocab_parallel_cross_entropy, [0] * 4, TypeError, "give it to cross_entropy"),
    ],
)
def test_a_mistake_raises_on_every_rank(ranks_of_size, placement, function, target, error, message):
    tensors = {"input": torch.zeros(4, 4), "target": torch.tensor(target)}
    layout = ((2,), {"input": [placement]})
    for result in ranks_of_size(2).attempt(on_a_rank, function, tensors, *layout, {}):
        assert isinstance(result, Exception)
        with pytest.raises(error, match=message):
            raise result


@pytest.mark.parametrize(
    ("function", "placement"),
    [(test_token_scores.fused, S0), (torchops.linear_cross_entropy, R)],
)
def test_plain_features_that_may_differ_by_rank_are_refused(ranks_of_size, function, placement):
    layout = ((2,), {"linear_weight": [placement]})
    for result in ranks_of_size(2).attempt(on_a_rank, function, problem("cpu"), *layout, {}):
        assert isinstance(result, TypeError)
        assert "DTensor.from_local" in str(result)
