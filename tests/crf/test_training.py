"""Backward from each iteration's Q alone, and large batches in parts."""

import pytest
import torch
from torch.testing import assert_close

import torchops
from tests.lattice.oracles import relative_error
from torchops.crf import _parts


def saved_bytes(function):
    storages = {}

    def note(tensor):
        # Kept, so that a later tensor cannot take the address of one that was freed.
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        result = function()
    assert result.requires_grad
    return sum(storage.nbytes() for storage in storages.values())


@pytest.mark.parametrize(
    "options", [{}, {"method": "lattice"}, {"method": "lattice", "pos_grad": "exact"}], ids=str
)
@pytest.mark.parametrize("classes", [1, 5])
def test_an_iteration_keeps_only_its_probabilities(device, options, classes):
    logits = torch.randn(1, classes, 12, 12, device=device, requires_grad=True)
    image = torch.rand(1, 3, 12, 12, device=device, requires_grad=True)
    crfs = [
        torchops.DenseCRF(classes, iterations=n, sigma_color=0.2, **options).to(device)
        for n in (2, 6)
    ]
    few, many = (saved_bytes(lambda crf=crf: crf(logits, image)) for crf in crfs)
    assert many - few == 4 * logits.nbytes


# From 8 classes on, the sigmas of a lattice of small range take a way of their own.
@pytest.mark.parametrize(("classes", "sigma_color"), [(1, 0.3), (3, 0.3), (9, 0.3), (9, 0.003)])
@pytest.mark.parametrize("method", ["direct", "lattice"])
@pytest.mark.parametrize("images", [1, 2])
def test_it_gives_the_gradients_of_the_reference(device, classes, sigma_color, method, images):
    crf = torchops.DenseCRF(
        classes, iterations=3, sigma_spatial=3.0, sigma_color=sigma_color, method=method
    ).to(device)
    logits, cotangent = torch.randn(2, 2, classes, 8, 9, device=device)
    image, mask = (
        torch.rand(images, 1, 8, 9, device=device),
        torch.rand(images, 8, 9, device=device) > 0.2,
    )
    learned = dict(crf.named_parameters())

    def run(learned, logits):
        return torch.func.functional_call(crf, learned, (logits, image), {"mask": mask})

    of_learned, of_logits = torch.func.vjp(run, learned, logits)[1](cotangent)
    output = run(learned, logits.requires_grad_())
    for create_graph in (False, False, True):
        actual = torch.autograd.grad(
            output, [logits, *learned.values()], cotangent, True, create_graph
        )
        for one, other in zip(actual, [of_logits, *of_learned.values()], strict=True):
            assert relative_error(one, other) < 2e-3


def test_backward_may_run_in_inference_mode(device):
    crf = torchops.DenseCRF(3, iterations=2, sigma_color=0.3).to(device)
    loss = crf(*torch.rand(2, 1, 3, 6, 7, device=device))[:, 0].sum()
    expected = torch.autograd.grad(loss, list(crf.parameters()), retain_graph=True)
    with torch.inference_mode():
        assert_close(torch.autograd.grad(loss, list(crf.parameters())), expected)


def test_the_logits_may_change_before_backward(device):
    source = torch.randn(1, 3, 6, 7, device=device, requires_grad=True)
    image = torch.randint(9, (1, 3, 6, 7), device=device).byte()
    logits = source * 1
    losses = [torchops.dense_crf(x, image, iterations=2)[:, 0].sum() for x in (source, logits)]
    logits.zero_()
    assert_close(*(torch.autograd.grad(loss, source) for loss in losses))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("differs", ["nothing", "image", "mask", "sigma"])
def test_a_batch_in_parts_equals_the_whole(monkeypatch, differs, layout):
    def batch(name):
        return 5 if name == differs else 1

    logits, image = (
        torch.randn(5, 3, 6, 7).contiguous(memory_format=layout),
        torch.rand(batch("image"), 2, 6, 7),
    )
    options = {
        "mask": torch.rand(batch("mask"), 6, 7) > 0.2,
        "sigma_color": torch.rand(batch("sigma"), 1) + 0.1,
    }
    whole, sizes, refine = torchops.dense_crf(logits, image, **options), [], _parts.refine
    monkeypatch.setattr(_parts, "_POINTS_AT_ONCE", 100)
    monkeypatch.setattr(
        _parts, "refine", lambda *given: sizes.append(len(given[0])) or refine(*given)
    )
    assert_close(torchops.dense_crf(logits, image, **options), whole, check_stride=True)
    assert sizes == [2, 2, 1]
    with pytest.raises(ValueError, match="sigma_color must have batch size 5"):
        torchops.dense_crf(logits, image, sigma_color=torch.ones(6, 1))
