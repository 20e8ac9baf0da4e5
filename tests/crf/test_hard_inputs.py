import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import torchops
from tests.crf.oracles import image_positions, lattice_matrix, matrix_mean_field


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_large_logits_still_receive_their_messages(device, needs_gradient):
    pos = torch.zeros(1, 1, 3, device=device)
    small = torch.tensor([[[0.0, 0.0, 0.0], [-16.0, -16.0, 0.0]]], device=device)
    expected = matrix_mean_field(small, [(torch.ones(1, 3, 3).to(device).double(), 3.0)], 2)
    large = (small + 1e8).requires_grad_(needs_gradient)
    assert_close(torchops.mean_field(large, [(pos, 3.0)], iterations=2), expected.float())


@pytest.mark.parametrize("padding", [math.nan, -math.inf, math.inf])
def test_padding_without_a_softmax_gets_a_zero_gradient(device, padding):
    logits, pos = torch.randn(2, 1, 3, 6, device=device)
    labels = torch.tensor([[0, 2, 1, 1, -100, -100]], device=device)
    logits[..., 4:] = padding
    output = torchops.mean_field(logits.requires_grad_(), [(pos, 2.0)], mask=labels >= 0)
    cropped = torchops.mean_field(logits[..., :4], [(pos[..., :4], 2.0)])
    (gradient,) = torch.autograd.grad(F.nll_loss(output, labels), logits)
    assert_close(gradient, torch.autograd.grad(F.nll_loss(cropped, labels[:, :4]), logits)[0])
    assert output[..., 4:].isnan().all()


@pytest.mark.parametrize(
    ("weight", "error", "message"),
    [
        ([1, math.nan], ValueError, "weight must be finite.*got nan"),
        ([np.array([1, math.nan])] * 2, ValueError, "weight must be finite.*got nan"),
        ([1, torch.tensor(math.inf)], ValueError, "weight must be finite.*got inf"),
        ([1, 1e39], ValueError, "weight must be finite, from -1e30 to 1e30"),
        (1e39, ValueError, "weight must be finite, from -1e30 to 1e30"),
        (torch.eye(2).to_sparse(), TypeError, "weight must be a dense tensor"),
        ([[1, 0], [0, -math.inf]], ValueError, "weight must be finite.*got -inf"),
        ([torch.ones((), requires_grad=True), 1.0], TypeError, "would lose the gradients"),
    ],
)
def test_a_bad_weight(weight, error, message):
    with pytest.raises(error, match=message):
        torchops.dense_crf(torch.zeros(1, 2, 4), torch.zeros(1, 1, 4).byte(), weight=weight)
    with pytest.raises(error, match=message):
        torchops.DenseCRF(2, weight=weight)


@pytest.mark.parametrize("row", [np.array, torch.tensor])
def test_a_matrix_may_be_a_list_of_rows(row):
    logits, pos = torch.randn(2, 1, 2, 9)
    matrix = [[1.0, -2.0], [0.5, 3.0]]
    actual = torchops.mean_field(logits, [(pos, [row(values) for values in matrix])])
    assert_close(actual, torchops.mean_field(logits, [(pos, torch.tensor(matrix))]))


def test_a_bad_position_names_its_term():
    logits = torch.zeros(1, 2, 4)
    with pytest.raises(ValueError, match=r"terms\[1\]'s pos must be finite"):
        torchops.mean_field(logits, [(logits, 1.0), (logits / 0, 1.0)])


def test_a_learned_sigma_keeps_its_length():
    crf = torchops.DenseCRF(2, sigma_spatial=(2, 3))
    crf.sigma_spatial, crf.sigma_color = 5, [7]
    assert_close([crf.sigma_spatial, crf.sigma_color], [torch.full((2,), 5.0), torch.tensor(7.0)])
    with pytest.raises(ValueError, match=r"sigma_color is learned as 1 value.* set to 3"):
        crf.sigma_color = [1, 2, 3]


@pytest.mark.parametrize(
    "make", [lambda: torchops.DenseCRF(2, learnable=False), torchops.DenseCRFLoss]
)
def test_a_parameter_assigned_to_a_fixed_sigma_is_trained(make):
    module, sigma = make(), torch.nn.Parameter(torch.tensor(0.3))
    module.sigma_color = sigma
    module(torch.randn(1, 2, 9), torch.rand(1, 1, 9)).sum().backward()
    assert [parameter is sigma for parameter in module.parameters()] == [True]
    assert sigma.grad != 0


def test_a_learned_sigma_refuses_a_parameter():
    with pytest.raises(TypeError, match="smooth_sigma is learned as log_smooth_sigma"):
        torchops.DenseCRF(2).smooth_sigma = torch.nn.Parameter(torch.tensor(2.0))


@pytest.mark.parametrize("name", ["weight", "smooth_weight", "sigma_spatial", "sigma_color"])
def test_a_parameter_is_not_copied_in_place_of_being_trained(name):
    parameter = torch.nn.Parameter(torch.tensor(2.0))
    with pytest.raises(TypeError, match=f"{name} is a Parameter, which would never be trained"):
        torchops.DenseCRF(2, **{name: parameter})
    with pytest.raises(TypeError, match="sigma_color is a Parameter"):
        torchops.BilateralFilter(1.0, parameter, learnable=True)
    assert getattr(torchops.DenseCRF(2, **{name: parameter.detach()}), name).item() == 2


class LargestResult(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


def test_a_matrix_weight_takes_no_more_memory_than_a_matrix(device):
    classes = 100
    crf = torchops.DenseCRF(classes, iterations=1, weight=torch.eye(classes)).to(device)
    logits = torch.randn(1, classes, 4, 4, device=device)
    with LargestResult() as largest:
        crf(logits, logits[:, :3].abs().byte()).sum().backward()
    assert largest.elements == classes**2


def test_the_compatibility_mixes_a_matrix_weight_in_full_precision(device):
    weight, mixing = torch.randn(2, 4, 4)
    crf = torchops.DenseCRF(4, iterations=2, weight=weight, smooth_weight=0, method="lattice").to(
        device
    )
    crf.compatibility.detach().copy_(mixing)
    logits, image = torch.randn(1, 4, 30, device=device), torch.zeros(1, 1, 30, device=device)
    kernel = lattice_matrix(image_positions(image, 67, 3))
    expected = matrix_mean_field(logits, [(kernel, mixing @ weight)], 2).float()
    with torch.autocast(device, torch.bfloat16):
        assert_close(crf(logits, image.byte()), expected, rtol=1e-4, atol=1e-4)


LOGITS, IMAGE = torch.zeros(1, 2, 4), torch.zeros(1, 1, 4).byte()


@pytest.mark.parametrize("true", [True, np.True_])
@pytest.mark.parametrize(
    "call",
    [
        lambda true: torchops.dense_crf(LOGITS, IMAGE, iterations=true),
        lambda true: torchops.dense_crf(LOGITS, IMAGE, weight=true),
        lambda true: torchops.dense_crf(LOGITS, IMAGE, weight=[2.0, true]),
        lambda true: torchops.dense_crf(LOGITS, IMAGE, weight=np.full((2, 2), true)),
        lambda true: torchops.dense_crf(LOGITS, IMAGE, smooth_weight=torch.tensor(bool(true))),
        lambda true: torchops.dense_crf(LOGITS, IMAGE, sigma_color=true),
        lambda true: torchops.dense_crf(LOGITS, IMAGE, spacing=[true]),
        lambda true: torchops.DenseCRF(2, weight=true),
        lambda true: torchops.mean_field(LOGITS, [(LOGITS, true)]),
        lambda true: torchops.dense_crf_loss(LOGITS, IMAGE, scale_factor=true),
        lambda true: torchops.DenseCRFLoss(scale_factor=true),
        lambda true: torchops.logits_from_labels(IMAGE[0], 2, confidence=true),
        lambda true: torchops.logits_from_labels(IMAGE[0], 2, ignore_index=true),
    ],
)
def test_a_bool_is_no_number(call, true):
    with pytest.raises(TypeError, match=r"got (torch\.)?bool"):
        call(true)


@pytest.mark.parametrize(
    ("smooth_sigma", "spacing"), [(1e-12, None), (1.0, 1e12), (1e-50, 1e-50), (1e50, 1e50)]
)
def test_numbers_that_put_the_smoothness_term_out_of_range(device, smooth_sigma, spacing):
    logits, image = torch.zeros(1, 2, 4, 4, device=device), torch.zeros(1, 1, 4, 4, device=device)
    with pytest.raises(ValueError, match=r"index \* spacing / smooth_sigma must be finite"):
        torchops.dense_crf(logits, image, sigma_color=1, smooth_sigma=smooth_sigma, spacing=spacing)
