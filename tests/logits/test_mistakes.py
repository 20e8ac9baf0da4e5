import math
from functools import partial

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import torchops
from tests.logits import oracle
from torchops.compat import mxnet

INPUT, LABELS = torch.randn(4, 3), torch.tensor([0, 1, 2, 0])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"input": INPUT.numpy()}, TypeError, "input must be a torch.Tensor, got ndarray"),
        ({"input": INPUT.long()}, TypeError, "input must have dtype float32"),
        ({"input": INPUT.to_sparse()}, TypeError, "input must be a dense tensor"),
        ({"input": INPUT[0, 0]}, ValueError, r"input must have shape .* got \(\)"),
        ({"input": INPUT[:, :0]}, ValueError, r"C > 0, got \(4, 0\)"),
        ({"target": [0, 1, 2, 0]}, TypeError, "target must be a torch.Tensor, got list"),
        ({"target": LABELS.bool()}, TypeError, "target must have dtype int64"),
        ({"target": LABELS[:3]}, ValueError, r"indices of shape \(4,\).* shape \(3,\)"),
        ({"target": LABELS[:, None]}, ValueError, r"of shape \(4, 1\)"),
        ({"target": LABELS.float()}, ValueError, r"got torch.float32 of shape \(4,\)"),
        ({"target": INPUT.long()}, ValueError, r"float probabilities of shape \(4, 3\)"),
        ({"target": LABELS.to("meta")}, ValueError, "target must be on input's device"),
        ({"target": INPUT, "ignore_index": 1}, ValueError, "needs class indices"),
        ({"weight": [1.0, 1.0, 1.0]}, TypeError, "weight must be a torch.Tensor"),
        ({"weight": torch.ones(4)}, ValueError, r"weight must have shape \(3,\).* got \(4,\)"),
        ({"weight": torch.ones(3, device="meta")}, ValueError, "weight must be on input's"),
        ({"ignore_index": None}, TypeError, "ignore_index must be an integer"),
        ({"ignore_index": 2**63}, ValueError, "ignore_index must fit in int64"),
        ({"reduction": "average"}, ValueError, "reduction must be 'none' or 'mean' or 'sum'"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing must be from 0 to 1, got 1.5"),
        ({"label_smoothing": math.nan}, ValueError, "label_smoothing must be from 0 to 1"),
        ({"z_loss": -1}, ValueError, "z_loss must be finite, from 0 to 1e30, got -1"),
        ({"z_loss": 1e39}, ValueError, "z_loss must be finite, from 0 to 1e30"),
        ({"logit_scale": -1e39}, ValueError, "logit_scale must be finite, from -1e30 to 1e30"),
        ({"logit_scale": math.nan}, ValueError, "logit_scale must be finite"),
        ({"softcap": 0}, ValueError, "softcap must be None or positive"),
        ({"softcap": math.inf}, ValueError, "softcap must be None or positive"),
        ({"logit_scale": math.inf}, ValueError, "logit_scale must be finite"),
        ({"logit_scale": torch.ones(())}, TypeError, "logit_scale must be a number, got Tensor"),
        ({"inplace_backward": "yes"}, TypeError, "inplace_backward must be True or False"),
    ],
)
def test_cross_entropy_names_the_mistake(change, error, message):
    with pytest.raises(error, match=message):
        torchops.cross_entropy(**({"input": INPUT, "target": LABELS} | change))


@pytest.mark.parametrize("value", [True, False, np.True_])
@pytest.mark.parametrize(
    "option", ["ignore_index", "label_smoothing", "z_loss", "softcap", "logit_scale"]
)
def test_a_bool_is_no_number(option, value):
    for call in (
        partial(torchops.cross_entropy, INPUT, LABELS),
        partial(torchops.linear_cross_entropy, INPUT, torch.eye(3), LABELS),
        torchops.CrossEntropyLoss,
        partial(torchops.LinearCrossEntropyLoss, 3, 3),
    ):
        with pytest.raises(TypeError, match=f"{option} must be an? .*, got bool"):
            call(**{option: value})


def test_a_bool_is_no_scale_for_mxnets_criterion():
    with pytest.raises(TypeError, match="grad_scale must be a number, got bool"):
        mxnet.TorchCriterion(torch.nn.MSELoss(), (), True)


@pytest.mark.parametrize("option", ["logit_scale", "z_loss"])
def test_the_largest_factor_still_gives_the_loss(option):
    expected = oracle.cross_entropy(INPUT.double(), LABELS, **{option: 1e30})
    assert_close(torchops.cross_entropy(INPUT, LABELS, **{option: 1e30}), expected.float())


def test_the_module_checks_its_options_when_it_is_made():
    with pytest.raises(ValueError, match="softcap"):
        torchops.CrossEntropyLoss(softcap=-1)


def test_the_function_checks_its_arguments():
    with pytest.raises(ValueError, match="target must be"):
        torchops.SoftmaxCrossEntropyFunction.apply(INPUT, LABELS[:2])


def test_numpy_numbers_are_numbers():
    options = {"ignore_index": np.int64(1), "label_smoothing": np.float32(0.25)}
    expected = torch.nn.functional.cross_entropy(
        INPUT, LABELS, ignore_index=1, label_smoothing=0.25
    )
    assert_close(torchops.cross_entropy(INPUT, LABELS, **options), expected)


@pytest.mark.parametrize(
    "arguments",
    [
        (INPUT, LABELS[:2], None),
        (INPUT, LABELS, torch.ones(2)),
        (INPUT, LABELS, torch.ones(3).half()),
    ],
)
def test_an_exported_program_given_wrong_tensors_reads_no_wrong_memory(arguments):
    with pytest.raises(ValueError, match=r"shapes|dtype"):
        torch.ops.torchops.cross_entropy(*arguments, -100, 1, 0.0, 0.0, 0.0, 1.0, False)
