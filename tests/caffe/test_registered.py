"""Layers that users register."""

import pickle
import sys

import pytest
import torch
from torch import nn

from tests.caffe import wire
from tests.caffe.golden import conv, inputs, layer
from torchops.caffe import CaffeError, CaffeNet, CaffeOp, _registry, register_layer


@pytest.fixture(autouse=True)
def empty_registry(monkeypatch):
    monkeypatch.setattr(_registry, "_FACTORIES", {})


class Positives(nn.Module):
    """Its top's shape depends on values, so it cannot run on the meta device."""

    def forward(self, x):
        return x[x >= 0], x.sum()


class Source(nn.Module):
    def forward(self):
        return torch.full((1, 2), 5.0)


def register_dense():
    register_layer("Dense")(lambda spec, shapes: nn.Linear(shapes[0][1], spec["dense_param"]["n"]))


def test_a_factory_gets_plain_values_and_the_shapes():
    calls = []
    register_layer("Mine")(lambda *arguments: calls.append(arguments) or nn.Identity())
    fields = 'my_param { n: 2 x: 0.5 on: true mode: FAST s: "7" v: [1, 2] inner { a: 1 } }'
    CaffeNet(inputs(x=(1, 2)) + layer("Mine", "x", "y", fields))
    mine = {"n": 2, "x": 0.5, "on": True, "mode": "FAST", "s": "7", "v": [1, 2], "inner": {"a": 1}}
    spec = {"name": "y", "type": "Mine", "bottom": ["x"], "top": ["y"], "my_param": mine}
    assert calls == [(spec, [(1, 2)])]


def test_a_module_takes_its_blobs_from_the_file_and_pickles_without_its_factory(tmp_path):
    register_dense()
    blobs = [wire.blob(torch.tensor([[2.0, 3.0]])), wire.blob(torch.ones(1))]
    (tmp_path / "w").write_bytes(wire.stored_layer("y", blobs))
    fields = "dense_param { n: 1 } param {} param { lr_mult: 0 }"
    saved = pickle.dumps(
        CaffeNet(inputs(x=(1, 2)) + layer("Dense", "x", "y", fields), tmp_path / "w")
    )
    _registry._FACTORIES.clear()
    net = pickle.loads(saved)
    assert net(torch.ones(4, 2))["y"].tolist() == [[6]] * 4
    assert [blob.requires_grad for blob in net.params["y"]] == [True, False]


def test_shapes_and_state_before_it_is_built():
    register_dense()
    text, x = 'type: "Dense" dense_param { n: 3 }', torch.randn(2, 4)
    assert CaffeOp(text).infer_shapes((2, 10**11)) == ([(3, 10**11), (3,)], [(2, 3)])
    built, unbuilt = CaffeOp(text).build(x.shape), CaffeOp(text)
    unbuilt.load_state_dict(built.state_dict())
    assert list(unbuilt.state_dict()) == ["module.weight", "module.bias"]
    assert torch.equal(unbuilt(x), built(x))


def test_a_module_that_reads_values():
    register_layer("Positives")(lambda spec, shapes: Positives())
    net = CaffeNet(
        inputs(x=(3,)) + layer("Positives", "x", "kept sum") + layer("TanH", "kept", "y")
    )
    assert net(torch.tensor([0.0, -1, 0]))["y"].tolist() == [0, 0]
    with pytest.raises(CaffeError, match=r"has 1 top\(s\), but its module returned 2"):
        CaffeOp('type: "Positives"')(torch.ones(1))


def test_a_factory_replaces_a_built_in_type_and_must_give_a_module():
    register_layer("ReLU")(lambda spec, shapes: nn.ReLU6())
    assert CaffeOp("type: RELU relu6: true")(torch.tensor([9.0])) == 6
    register_layer("ReLU")(lambda spec, shapes: torch.relu)
    with pytest.raises(TypeError, match="must return a Module"):
        CaffeOp('type: "ReLU"').build((1,))
    with pytest.raises(TypeError, match="type_name must be a string"):
        register_layer(Source)


@pytest.mark.parametrize("name", ["Python", "Source", "planted.Source"])
def test_a_python_layer_is_never_imported_but_can_be_registered(name, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("class Source: pass")
    monkeypatch.syspath_prepend(tmp_path)
    text = layer("Python", "", "x", 'python_param { module: "planted" layer: "Source" }')
    text += layer("AbsVal", "x", "y")
    with pytest.raises(CaffeError, match=r"Python planted\.Source.*register_layer"):
        CaffeNet(text)
    register_layer(name)(lambda spec, shapes: Source())
    assert CaffeNet(text)()["y"].tolist() == [[5, 5]]
    assert CaffeNet(text, input_shapes={"x": (1,)})(-torch.ones(1))["y"] == 1
    assert "planted" not in sys.modules


def test_a_lazy_module_learns_its_sizes_from_the_bottoms():
    register_layer("Lazy")(lambda *_: nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d()))
    assert CaffeOp('type: "Lazy"').infer_shapes((2, 10**11)).blobs[0] == (3, 10**11)
    net = CaffeNet(inputs(x=(1, 4)) + layer("Lazy", "x", "y"), phase="train")
    assert net.params["y"][0].shape == (3, 4)
    norm = net.layers["y"].module[1]
    assert norm.training
    assert norm.num_batches_tracked == 0


def test_a_registered_layer_does_not_hide_an_ambiguous_crop():
    register_layer("Mish")(lambda *_: nn.Mish())
    text = inputs(x=(1, 1, 4, 4)) + layer("Convolution", "x", "a", conv(1, 1, "pad: 2"))
    with pytest.raises(CaffeError, match=r"at \[2, 2\].*crop="):
        CaffeNet(text + layer("Mish", "a", "b") + layer("Crop", "b x", "y"))
