"""Launches, waits and bytes, as the emulator counts them. docs/cuda-counts.md has more."""

import pytest
import torch
import torch.nn.functional as F

import torchops
from tests.ranks import only_rank
from tools.emulated_gpu import IS_LOADED, count

# All take `device`, as only such tests run on the emulator.
pytestmark = [
    pytest.mark.usefixtures("device"),
    pytest.mark.skipif(not IS_LOADED, reason="needs the emulator"),
]


def test_torchs_operators_are_counted_by_their_operands():
    values = torch.ones(100)
    counts = count(lambda: (values.view(10, 10) + values[:1].expand(10, 10)).sum().item())
    assert (counts.launches, counts.waits, counts.bytes) == (2, 1, (400 + 4 + 400) + (400 + 4))


@pytest.mark.parametrize(
    "read", [lambda x: x.tolist(), torch.nonzero, lambda x: x[x > 0], lambda x: x.new_tensor([1])]
)
def test_each_way_to_wait_is_counted(read):
    values = torch.ones(3)
    assert count(lambda: read(values)).waits == 1


def test_softmax_moves_each_value_once():
    logits = torch.randn(16, 1024)
    counts = count(lambda: torchops.softmax(logits, 1))
    assert (counts.launches, counts.waits, counts.bytes) == (1, 0, 2 * logits.nbytes)


def test_cross_entropy_reads_twice_and_writes_once():
    logits, labels = torch.randn(16, 8191, requires_grad=True), torch.randint(8191, (16,))
    upstream = torch.ones(())
    counts = count(
        lambda: torch.autograd.grad(torchops.cross_entropy(logits, labels), logits, upstream)
    )
    assert (counts.launches, counts.waits) == (3, 0)
    assert counts.bytes == pytest.approx(3 * logits.nbytes, rel=0.01)


@pytest.mark.parametrize(("dims", "spread", "waits"), [(5, 100, 1), (5, 1e4, 3), (9, 1, 2)])
def test_a_build_waits_once_if_its_guess_holds(dims, spread, waits):
    pos = torch.rand(1, dims, 50) * spread
    query = pos if waits == 1 else None
    assert count(lambda: torchops.Lattice(pos, query=query)).waits == waits


@pytest.mark.parametrize("shape", [(48, 48), (20, 20, 20)], ids=str)
def test_five_crf_iterations(shape):
    logits, image = torch.randn(1, 21, *shape), torch.randint(256, (1, 1, *shape)).byte()
    image = image.expand(1, 5 - len(shape), *shape)
    counts = count(lambda: torchops.dense_crf(logits, image, iterations=5))
    assert torch.ops.torchops.lattice_build.default in counts.waited
    assert counts.waits == 2
    assert counts.launches <= 100 - 2  # From 2^16 vertices up, the sort makes one more pass.


def test_no_thread_adds_up_a_vertex_alone():
    data = torch.rand(1, 1, 2**18)
    lattice = torchops.Lattice(torch.zeros_like(data))
    # Each of the two vertices has a part of its sum in 512 blocks.
    assert count(lambda: lattice.filter(data)).longest_thread < 512 / 4


def linear_step(capability):
    """Its counts, once the branches that only CUDA takes have given the right gradients."""
    layer = [(torch.randn(rows, 16) / 2).bfloat16().requires_grad_() for rows in (24, 1001)]
    labels, gradients = torch.randint(1001, (24,)), []

    def step():
        loss = torchops.linear_cross_entropy(*layer, labels, chunk_size=16)
        gradients.extend(torch.autograd.grad(loss, layer))

    counts = count(step, capability)
    exact = F.cross_entropy(F.linear(*(tensor.double() for tensor in layer)), labels)
    for actual, expected in zip(gradients, torch.autograd.grad(exact, layer), strict=True):
        assert (actual - expected).norm() <= torch.finfo(torch.bfloat16).eps * expected.norm()
    assert counts.waits == 0
    return counts


def test_an_odd_vocabulary_gets_aligned_products_that_sum_in_float32():
    products = linear_step((9, 0)).products
    assert [result.dtype for *_, result in products].count(torch.float32) == 2 * 2 * 2
    large = [operands for operands in products if any(1001 // 64 * 64 in t.shape for t in operands)]
    assert len(large) == 2 * 3
    for operand in (tensor for operands in large for tensor in operands):
        assert operand.data_ptr() % 16 == max(operand.stride()) * operand.element_size() % 16 == 0


def test_a_t4_multiplies_no_bfloat16():
    products = linear_step((7, 5)).products
    assert {tensor.dtype for operands in products for tensor in operands} == {torch.float32}


def test_a_later_step_of_the_sharded_loss():
    logits, labels = torch.randn(16, 4096, requires_grad=True), torch.randint(4096, (16,))

    def step():
        torch.autograd.grad(torchops.vocab_parallel_cross_entropy(logits, labels), logits)

    with only_rank("cpu"):
        first, later = count(step), count(step)
    assert first.waits > later.waits == 0
    assert later.launches <= 10
