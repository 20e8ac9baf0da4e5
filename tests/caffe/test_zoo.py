"""Published models, which may not be copied into the repository."""

import json
import re

import pytest
import torch

from tests.caffe.golden import Golden, assert_close
from tests.external_data import external_folder
from torchops import caffe

VARIABLES = {"NUM_LABELS": 21, "EXP": "voc12"}
IMAGENET = {"data": (2, 3, 227, 227)}
SEGMENTED = {"data": (1, 3, 65, 65), "label": (1, 1, 65, 65)}
TRAINING_NETS = {
    "alexnet_train_val": IMAGENET,
    "googlenet_train_val": {"data": (1, 3, 224, 224)},
    "cifar10_bn_train_test": {"data": (2, 3, 32, 32)},
    "lenet_train_test": {"data": (2, 1, 28, 28)},
    "mnist_autoencoder_train": {"data": (2, 1, 28, 28)},
    "siamese_train_test": {"pair_data": (2, 2, 28, 28)},
    "crfasrnn_traintest": {"data": (1, 3, 20, 20), "label": (1, 1, 20, 20)},
}
NEEDED = {
    ("fcn32s_train", "train"): ["voc_layers.SBDDSegDataLayer"],
    ("deeplab_largefov_train", "train"): ["SEG_ACCURACY"],
    ("deeplab_largefov_test", "test"): ["MAT_WRITE"],
    ("deeplab_v1_test", "test"): ["PADDING", "MAT_WRITE"],
}


@pytest.fixture
def zoo():
    return external_folder("caffe/zoo")


def load_on_meta(path, **options):
    with torch.device("meta"):
        return caffe.load(path, **options)


@pytest.mark.slow
def test_the_deploy_nets_have_caffes_shapes(zoo):
    recorded = json.loads((zoo / "shapes.json").read_text())
    assert len(recorded) == 20
    for name, shapes in recorded.items():
        net = load_on_meta(zoo / name, crop="derived" if name == "hed.prototxt" else None)
        assert {key: list(shape) for key, shape in net.input_shapes.items()} == shapes["inputs"]
        assert net.output_names == sorted(shapes["outputs"])
        params = {key: [list(blob.shape) for blob in blobs] for key, blobs in net.params.items()}
        assert params == shapes["params"]
        blobs = {key: shape for key, shape in shapes["blobs"].items() if "_split_" not in key}
        assert {key: list(shape) for key, shape in net.blob_shapes.items()} == blobs
        if name != "crfasrnn.prototxt":  # a lattice needs values
            data = {
                key: torch.empty(shape, device="meta") for key, shape in shapes["inputs"].items()
            }
            assert {key: list(top.shape) for key, top in net.run(data, blobs).items()} == blobs


@pytest.mark.parametrize("name", ["lenet_mnist", "mtcnn_det1", "mtcnn_det2"])
def test_a_trained_model_gives_caffes_outputs(zoo, name):
    case = Golden(zoo / f"{name}.golden.npz")
    outputs = caffe.load(zoo / f"{name}.prototxt", zoo / f"{name}.caffemodel")(
        **case.named("input")
    )
    assert outputs.keys() == case.named("output").keys()
    for key, expected in case.named("output").items():
        assert_close(outputs[key], expected)


@pytest.mark.slow
@pytest.mark.parametrize("phase", ["train", "test"])
@pytest.mark.parametrize("name", TRAINING_NETS)
def test_a_training_net_runs(zoo, name, phase):
    net = caffe.load(zoo / f"{name}.prototxt", phase=phase, input_shapes=TRAINING_NETS[name])
    outputs = net(*(torch.rand(shape) for shape in net.input_shapes.values()))
    assert all(top.isfinite().all() for top in outputs.values())
    if phase == "train":
        net.total_loss(outputs).backward()
        assert all(blob.grad is not None for blob in net.parameters() if blob.requires_grad)


@pytest.mark.parametrize(("name", "phase"), NEEDED)
def test_one_error_names_every_layer_to_register(zoo, name, phase):
    with pytest.raises(caffe.CaffeError, match="register_layer") as raised:
        caffe.load(zoo / f"{name}.prototxt", phase=phase, variables=VARIABLES)
    assert re.findall(r"(\S+) \(layer", str(raised.value)) == NEEDED[name, phase]


def test_deeplab_runs_once_its_layer_is_registered(zoo, monkeypatch):
    class Agreement(torch.nn.Module):
        def forward(self, scores, label):
            return (scores.argmax(1, keepdim=True) == label).float().mean()

    monkeypatch.setattr("torchops.caffe._registry._FACTORIES", {})
    caffe.register_layer("SegAccuracy")(lambda spec, shapes: Agreement())
    path = zoo / "deeplab_largefov_train.prototxt"
    net = caffe.load(path, phase="train", variables=VARIABLES, input_shapes=SEGMENTED)
    label = torch.full(SEGMENTED["label"], 255, dtype=torch.uint8)
    label[..., :30] = 4
    outputs = net(torch.zeros(SEGMENTED["data"]), label)
    assert outputs["loss"].item() == pytest.approx(torch.tensor(21.0).log().item())


@pytest.mark.parametrize(
    ("name", "crop", "offsets"),
    [("crfasrnn", None, [5, 9, 31]), ("hed", "derived", [34, 35, 36, 38, 42])],
)
def test_derived_crops_are_the_forks(zoo, name, crop, offsets):
    net = load_on_meta(zoo / f"{name}.prototxt", crop=crop)
    found = re.findall(
        r"offset: (\d+) offset: \1", " ".join(op.prototxt for op in net.layers.values())
    )
    assert list(map(int, found)) == offsets
