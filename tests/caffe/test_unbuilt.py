"""A layer before its first call: optimizers, copies and assigned blobs."""

import copy
import pickle

import pytest
import torch
from torch import nn

from tests.caffe.golden import assert_close, dense, inputs, layer
from torchops.caffe import CaffeError, CaffeNet, CaffeOp, _registry, register_layer

SCALE = 'type: "Scale" scale_param { bias_term: true }'
X = torch.tensor([[2.0, 3.0]])
COPIES = [lambda it: it, copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))]


def step(module, optimizer):
    optimizer.zero_grad()
    module(X).sum().backward()
    optimizer.step()


@pytest.mark.parametrize("copied", COPIES)
@pytest.mark.parametrize(
    "prepare",
    [
        lambda op: None,
        lambda op: op.build(X.shape),
        lambda op: op.load_state_dict({"weight": torch.ones(2), "bias": torch.zeros(2)}),
        lambda op: op.to("meta").to_empty(device="cpu").share_memory(),
        lambda op: torch.inference_mode()(op)(X),
    ],
    ids=["call", "build", "load", "move", "inference"],
)
def test_an_optimizer_may_be_made_first(prepare, copied):
    op = CaffeOp(SCALE)
    op, optimizer = copied((op, torch.optim.SGD(op.parameters(), lr=1)))
    prepare(op)
    step(op, optimizer)
    assert [blob.tolist() for blob in op.blobs] == [[-1, -2], [-1, -1]]
    assert {type(blob) for blob in op.blobs} == {nn.Parameter}


@pytest.mark.parametrize(("place", "dtype"), [("meta", torch.float32), (None, torch.float64)])
def test_blobs_follow_the_first_bottom_and_stay_the_same_objects(place, dtype, device):
    with torch.device("meta"):
        op = CaffeOp(SCALE)
    early, x = list(op.parameters()), X.to(place or device, dtype)
    op(x)
    for parameter, blob in zip(early, op.blobs, strict=True):
        assert parameter is blob
        assert (blob.device, blob.dtype, blob.shape) == (x.device, dtype, (2,))


def test_what_is_frozen_or_assigned_before_the_first_call_stays_so():
    op = CaffeOp(SCALE + " param { lr_mult: 0 }")
    op.bias = nn.Parameter(torch.tensor([10.0, 20.0]), requires_grad=False)
    assert op(X).tolist() == [[12, 23]]
    assert not op(X).requires_grad
    op = CaffeOp(SCALE)
    op.bias = nn.Parameter(torch.ones(1))
    with pytest.raises(CaffeError, match="need blobs"):
        op(X)


def test_an_unbuilt_layer_in_a_net_has_its_multipliers_and_cannot_be_saved(tmp_path):
    net = CaffeNet(inputs(x=(1, 2)) + layer("InnerProduct", "x", "y", dense(2)))
    net.layers["y"] = op = CaffeOp(SCALE + " param { lr_mult: 3 }")
    optimizer = torch.optim.SGD(net.param_groups(lr=1))
    with pytest.raises(ValueError, match="must be built before it is saved"):
        net.save_caffemodel(tmp_path / "weights")
    step(lambda x: net(x)["y"], optimizer)
    assert_close(op.weight.detach(), 1 - 3 * X[0])


@pytest.mark.parametrize("copied", COPIES)
def test_an_optimizer_that_missed_a_registered_layers_parameters_raises(copied, monkeypatch):
    monkeypatch.setattr(_registry, "_FACTORIES", {})
    register_layer("Dense")(lambda spec, shapes: nn.Linear(shapes[0][1], 2))
    register_layer("Mish")(lambda spec, shapes: nn.Mish())

    def model_and_optimizer(kind):
        model = copied(nn.Sequential(CaffeOp(f'type: "{kind}"'), nn.Linear(2, 2)).float())
        assert list(model.state_dict()) == ["1.weight", "1.bias"]
        return model, torch.optim.Adam(model.parameters())

    step(*model_and_optimizer("Mish"))
    model, optimizer = model_and_optimizer("Dense")
    with pytest.raises(RuntimeError, match=r"Dense layer.*before making the optimizer"):
        step(model, optimizer)
    step(model, torch.optim.Adam(model.parameters()))
    assert len(list(model.parameters())) == 4
