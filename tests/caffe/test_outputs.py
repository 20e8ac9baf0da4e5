"""`outputs`: building only a part of a net, and what an unknown layer's error offers."""

import pickle

import pytest
import torch

from tests.caffe.golden import conv, dense, inputs, layer
from tests.caffe.test_detection import SSD
from tests.caffe.test_net import TRAINER, UPSAMPLER
from torchops.caffe import CaffeError, CaffeNet, load

TRUNK = (
    inputs(x=(1, 2))
    + layer("InnerProduct", "x", "a", dense(3))
    + layer("ReLU", "a", "a", name="relu")
    + layer("InnerProduct", "a", "left", dense(2))
    + layer("InnerProduct", "a", "right", dense(2))
)
HEAD = layer("Yolo", "left right", "boxes", "yolo_param { any: THING }")


def test_a_net_runs_up_to_an_unknown_head(tmp_path):
    whole, x = CaffeNet(TRUNK), torch.randn(5, 2)
    whole.save_caffemodel(tmp_path / "weights")
    (tmp_path / "net").write_text(TRUNK + HEAD + layer("Softmax", "boxes", "prob"))
    net = load(tmp_path / "net", tmp_path / "weights", outputs=["right", "a"])
    net = pickle.loads(pickle.dumps(net))
    assert list(net.layers) == ["a", "relu", "right"]
    assert list(net(x)) == net.output_names == ["right", "a"]
    torch.testing.assert_close(net(x), whole.run({"x": x}, ["right", "a"]), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("rest", "last"),
    [
        (HEAD, ["left", "right"]),
        (HEAD + layer("Eltwise", "boxes a", "sum"), ["left", "right"]),
        (layer("Mish", "left", "left", name="mish"), ["right"]),
        (layer("Mish", "left", "left") + layer("Mish", "right", "right"), ["a"]),
    ],
)
def test_the_error_names_the_last_blobs_that_can_be_had(rest, last):
    with pytest.raises(CaffeError, match="unknown layer type") as raised:
        CaffeNet(TRUNK + rest)
    assert str(raised.value).endswith(f"outputs={last}")
    assert CaffeNet(TRUNK + rest, outputs=last).output_names == last


def test_a_blob_that_an_unknown_layer_changes_in_place_cannot_be_had():
    with pytest.raises(CaffeError, match=r"Mish.*outputs=\['a'\]"):
        CaffeNet(TRUNK + layer("Mish", "left", "left", name="mish"), outputs=["left"])


def test_a_training_file_gives_its_features_without_labels():
    net = CaffeNet(TRAINER, input_shapes={"data": (8, 4)}, outputs="fc")
    assert (net.input_shapes, net.loss_weights) == ({"data": (8, 4)}, {})
    assert net(torch.ones(2, 4))["fc"].shape == (2, 3)
    net = CaffeNet(TRAINER, input_shapes={"data": (8, 4)}, outputs=["loss"])
    outputs = net(torch.ones(2, 4), torch.ones(2))
    assert net.total_loss(outputs) == outputs["loss"] > 0


def test_an_unknown_source_gives_way_to_inputs():
    text = layer("Python", "", "x label", 'python_param { module: "m" layer: "Feed" }')
    text += layer("AbsVal", "x", "y") + layer("EuclideanLoss", "y label", "loss")
    with pytest.raises(CaffeError, match=r"inputs of \['x', 'label'\] with input_shapes"):
        CaffeNet(text, outputs=["y"])
    assert CaffeNet(text, outputs=["y"], input_shapes={"x": (1,)})(-torch.ones(1)) == {"y": 1}


def test_layers_of_one_name_keep_their_keys_and_never_take_each_others_weights(tmp_path):
    text = TRUNK.replace('name: "left"', 'name: "fc"').replace('name: "right"', 'name: "fc"')
    assert list(CaffeNet(text, outputs=["right"]).layers) == ["a", "relu", "fc_2"]
    CaffeNet(text).save_caffemodel(tmp_path / "weights")
    with pytest.raises(CaffeError, match="leaves out a layer of its name"):
        CaffeNet(text, tmp_path / "weights", outputs=["right"])


def test_a_part_crops_as_the_whole_does():
    text = UPSAMPLER + layer("MultiStageMeanfield", "cut cut x", "crf")
    assert "offset: 5" in CaffeNet(text, outputs=["cut"]).layers["cut"].prototxt
    assert CaffeNet(UPSAMPLER, outputs=["up"]).output_names == ["up"]


@pytest.mark.parametrize(
    ("outputs", "error", "cause"),
    [
        (["rigth"], ValueError, "outputs names 'rigth'.*did you mean 'right'"),
        (["relu"], ValueError, "outputs names 'relu', which is not a blob"),
        ([], ValueError, "outputs must name a blob"),
        ([1], TypeError, "outputs must be a sequence of strings"),
    ],
)
def test_mistakes(outputs, error, cause):
    with pytest.raises(error, match=cause):
        CaffeNet(TRUNK, outputs=outputs)


def test_twice_the_priors_is_named_as_textboxes_fork():
    with pytest.raises(CaffeError, match=r"twice its 64 priors\. TextBoxes' fork"):
        CaffeNet(SSD.replace(conv(16, 1), conv(32, 1)))


@pytest.mark.parametrize("frozen", ["left", "right"])
def test_a_shared_param_keeps_its_filler_and_multipliers(frozen):
    def branch(name, filler=""):
        param = f'param {{ name: "w" {"lr_mult: 0" if name == frozen else ""} }}'
        product = f"inner_product_param {{ num_output: 2 bias_term: false {filler} }}"
        wiring = f'name: "{name}" bottom: "{name}_in" top: "{name}"'
        declared = f'input: "{name}_in" input_shape {{ dim: [1, 3] }}'
        return f'{declared} layer {{ type: "InnerProduct" {wiring} {param} {product} }}'

    text = branch("left", "weight_filler { value: 2 }") + branch("right")
    for name in ("left", "right"):
        net = CaffeNet(text, outputs=[name])
        assert net(**{f"{name}_in": torch.ones(1, 3)})[name].tolist() == [[6, 6]]
        assert [parameter.requires_grad for parameter in net.parameters()] == [False]
