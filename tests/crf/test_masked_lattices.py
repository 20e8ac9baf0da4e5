"""`mean_field` with a `Lattice` and a mask is the CRF of the points that both keep."""

import pytest
import torch
from torch.testing import assert_close

import torchops
from tests.crf.oracles import lattice_matrix, matrix_mean_field

POINTS = 40


@pytest.fixture
def logits(device):
    return torch.randn(2, 3, POINTS, dtype=torch.float64, device=device)


@pytest.fixture
def pos(logits):
    return torch.randn_like(logits[:1])


def first(*counts, like):
    return (torch.arange(POINTS) < torch.tensor(counts).unsqueeze(1)).to(like.device)


def cropped_crf(logits, pos, *counts):
    items = []
    for item, count in zip(logits.split(1), counts, strict=True):
        refined = matrix_mean_field(item[..., :count], [(lattice_matrix(pos[..., :count]), 2)], 3)
        items.append(torch.cat([refined, item[..., count:].log_softmax(1)], dim=2))
    return torch.cat(items)


def refined(logits, lattice, mask):
    return torchops.mean_field(logits, [(lattice, 2)], iterations=3, mask=mask)


@pytest.mark.parametrize(
    ("built_with", "called_with", "kept"),
    [
        (None, (25,), (25, 25)),
        (None, (40, 20), (40, 20)),
        ((30,), (35, 20), (30, 20)),
        ((30, 20), (35,), (30, 20)),
        ((30, 20), (25,), (25, 20)),
    ],
)
def test_masked_points_relay_nothing(logits, pos, built_with, called_with, kept):
    pos.requires_grad_()
    lattice = torchops.Lattice(pos, mask=built_with and first(*built_with, like=pos))
    mask, expected = first(*called_with, like=pos), cropped_crf(logits, pos, *kept)
    with torch.no_grad():
        assert_close(refined(logits, lattice, mask), expected)
    actual = refined(logits, lattice, mask)
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(output[:, 0].sum(), pos) for output in (actual, expected)))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_mask_that_changed_since_the_build(logits, pos, mode):
    with mode():
        mask = first(30, like=pos)
        lattice = torchops.Lattice(pos, mask=mask)
        mask[:, 20:] = False
        assert_close(refined(logits, lattice, mask), cropped_crf(logits, pos, 20, 20))


def test_mapped_masks(logits, pos):
    lattice, masks = torchops.Lattice(pos), first(30, 20, like=pos).unsqueeze(1)
    actual = torch.func.vmap(lambda mask: refined(logits, lattice, mask))(masks)
    assert_close(actual, torch.stack([cropped_crf(logits, pos, n, n) for n in (30, 20)]))


@pytest.mark.compiles
def test_compiled(logits, pos):
    compiled = torch.compile(refined, fullgraph=True, backend="aot_eager")
    actual = compiled(logits, torchops.Lattice(pos), first(30, 20, like=pos))
    assert_close(actual, cropped_crf(logits, pos, 30, 20))


def test_the_lattices_own_mask_needs_no_build(logits, pos):
    mask = first(30, like=pos)
    lattice = torchops.Lattice(pos, mask=mask)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        refined(logits, lattice, mask)
    called = {event.name for event in profile.events()}
    assert "torchops::lattice_forward" in called
    assert "torchops::lattice_build" not in called
