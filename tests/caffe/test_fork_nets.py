"""Published nets that use forks' layers, which may not be copied into the repository."""

import re

import pytest
import torch

from tests.caffe.golden import assert_close
from tests.caffe.opencv import opencv_outputs
from tests.external_data import external_folder
from torchops import caffe

pytestmark = pytest.mark.slow

# The image's size, small where the net allows, and the shapes of its outputs.
WHOLE = {
    "bayes_segnet": ((24, 32), {"prob": (1, 11, 24, 32)}),
    "c3d": ((16, 112, 112), {"prob": (1, 101)}),
    "center_train": ((112, 96), {"center_loss": (), "softmax_loss": ()}),
    "crnn": ((32, 128), {"probs": (13, 1, 11)}),
    "frcnn_test": ((96, 128), {"bbox_pred": (-1, 84), "cls_prob": (-1, 21)}),
    "icnet_bn": ((1025, 2049), {"conv6_interp": (1, 19, 1025, 2049)}),
    "jsegnet": ((64, 128), {"argMaxOut": (1, 1, 64, 128)}),
    "rfcn": ((96, 128), {"bbox_pred": (-1, 8, 1, 1), "cls_prob": (-1, 21, 1, 1)}),
    "segnet": ((360, 480), {"argmax": (1, 1, 360, 480)}),
    "senet50": ((224, 224), {"prob": (1, 1000)}),
    "shufflenet1": ((224, 224), {"fc1000": (1, 1000, 1, 1)}),
    "ssdlite": ((96, 96), {"detection_out": (1, 1, -1, 7)}),
    "waifu_upresnet": ((40, 40), {"/conv_post": (1, 3, 28, 28)}),
}
CUT = {
    "darknet19": {"conv23_indoor": (1, 125, 2, 2)},
    "yolov3_tiny": {"layer17-yolo": (1, 255, 2, 2), "layer23-conv": (1, 255, 4, 4)},
    "mssd_train": {"mbox_loc": (1, 384), "mbox_conf": (1, 2016), "mbox_priorbox": (1, 2, 384)},
    "colorization": {"class8_ab": (1, 2, 16, 16)},
}


@pytest.fixture
def forks():
    return external_folder("caffe/forks")


def prepared(path, size, **options):
    """The net, with weights that keep its blobs near 1, and its inputs."""
    name = {"waifu_upresnet": "input", "colorization": "data_l"}.get(path.stem, "data")
    shape = (1, 1 if name == "data_l" else 3, *size)
    net = caffe.load(path, input_shapes={name: shape}, **options).requires_grad_(False)
    for blob in net.state_dict().values():
        if blob.squeeze().dim() > 1:
            blob.uniform_(-1, 1).mul_((3 / blob[0].numel()) ** 0.5)
        else:
            blob.uniform_(0.5, 1).mul_(0.2 + 0.8 * torch.rand(()).round())
    others = {"label": torch.ones(1), "im_info": torch.tensor([[*size[-2:], 0.01]])}
    return net, {key: others.get(key, torch.randn(shape)) for key in net.input_shapes}


def assert_runs(net, given, shapes):
    with torch.no_grad():
        outputs = net.run(given)
    assert list(outputs) == list(shapes)
    for name, top in outputs.items():
        assert top.isfinite().all()
        assert top.numel() > 0
        assert top.shape == top.view(shapes[name]).shape


@pytest.mark.parametrize("name", WHOLE)
def test_a_net_runs_whole(forks, name):
    assert_runs(*prepared(forks / f"{name}.prototxt", WHOLE[name][0]), WHOLE[name][1])


@pytest.mark.parametrize("name", CUT)
def test_a_net_runs_up_to_the_blobs_that_its_error_names(forks, name):
    path, phase = forks / f"{name}.prototxt", "train" if name == "mssd_train" else "test"
    with pytest.raises(ValueError, match=re.escape(str(list(CUT[name])))):
        caffe.load(path, phase=phase)(torch.zeros(1))
    assert_runs(*prepared(path, (64, 64), phase=phase, outputs=list(CUT[name])), CUT[name])


@pytest.mark.parametrize(
    ("name", "size", "blobs"),
    [
        ("shufflenet1", (224, 224), ["fc1000"]),
        ("senet50", (224, 224), ["classifier"]),
        ("ssdlite", (336, 336), ["mbox_loc", "mbox_conf"]),
        ("darknet19", (64, 64), ["conv23_indoor"]),
        ("jsegnet", (64, 128), ["out_deconv_final_up8"]),
        ("frcnn_test", (96, 128), ["bbox_pred", "cls_score"]),
        ("rfcn", (96, 128), ["bbox_pred", "cls_score"]),
    ],
)
def test_opencv_agrees_on_a_whole_net(forks, name, size, blobs, tmp_path):
    path = forks / f"{name}.prototxt"
    net, given = prepared(path, size, outputs=blobs)
    # OpenCV gets our layers' text, in which it knows two types by other names.
    text = "".join(f'input: "{key}"\n' for key in given)
    text += "\n".join(op.prototxt for op in net.layers.values())
    text = text.replace('"DepthwiseConvolution"', '"Convolution"').replace('"Python"', '"Proposal"')
    # Its Axpy scales the third bottom, where SENet's scales the second.
    text = re.sub(r'(type: "Axpy" bottom: \S+) (bottom: \S+) (bottom: \S+)', r"\1 \3 \2", text)
    if name == "jsegnet":  # It has no Bias.
        text = text.replace('"Bias"', '"Identity"')
        net.params["data/bias"][0].zero_()
    anchors = "proposal_param { ratio: [0.5, 1, 2] scale: [8, 16, 32] }"
    text = re.sub(r"python_param \{.*?\}", anchors, text)
    makers = {
        top: key
        for key, op in net.layers.items()
        for top in re.findall(r'top: "(.*?)"', op.prototxt)
    }
    names = [re.search(r'name: "(.*?)"', net.layers[makers[blob]].prototxt)[1] for blob in blobs]
    expected = opencv_outputs(text, net, given, tmp_path, names)
    for top, layer in zip(net.run(given).values(), names, strict=True):
        assert top.std() > 1e-3 * top.abs().max()
        # OpenCV pads its proposals to 300.
        assert_close(top, expected[layer][: len(top)].view(top.shape), 1e-4)


@pytest.mark.parametrize(
    ("name", "variables", "cause"),
    [
        ("textboxes", "", "twice its 64510 priors.*TextBoxes"),
        ("flownet", "", r"no value for \$ADAPTED_WIDTH.*pass it in variables"),
        ("flownet", "ADAPTED TARGET SCALE", "unknown layer types: Mean.*Resample.*Correlation"),
    ],
)
def test_a_net_is_refused_with_its_cause(forks, name, variables, cause):
    values = {f"{stem}_{axis}": 64 for stem in variables.split() for axis in ("WIDTH", "HEIGHT")}
    with pytest.raises(caffe.CaffeError, match=cause):
        caffe.load(forks / f"{name}.prototxt", variables=values)
