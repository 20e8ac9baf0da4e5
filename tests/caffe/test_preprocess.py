"""`preprocess`: a data layer's transform_param."""

import itertools
import pickle

import pytest
import torch

from tests.caffe import wire
from tests.caffe.golden import assert_close, inputs, layer
from tests.stored.test_stored import RELEASES, unpickled
from torchops.caffe import CaffeError, CaffeNet, load

IMAGES = torch.arange(2 * 3 * 5 * 6).view(2, 3, 5, 6).byte()
SHAPES = {"x": (2, 3, 2, 2)}


def text_with(fields, top="x"):
    return layer("Data", "", f"{top} {top}_label", f"transform_param {{ {fields} }}")


def net_with(fields, **options):
    return CaffeNet(text_with(fields) + layer("Bias", "x", "y"), input_shapes=SHAPES, **options)


@pytest.mark.parametrize("means", [[100], [1, 200, 3]])
def test_the_mean_is_subtracted_before_the_scale_and_the_crop_is_central(means, device):
    net = net_with(f"mean_value: {means} scale: 0.5 crop_size: 2 mirror: true")
    expected = (IMAGES[:, :, 1:3, 2:4] - torch.tensor(means)[:, None, None]) / 2
    assert torch.equal(net.preprocess(IMAGES.to(device)).cpu(), expected)
    assert net.double().preprocess(IMAGES).dtype == torch.float64
    assert net.preprocess(IMAGES.half()).dtype == torch.float16


def test_in_training_each_image_has_its_own_crop_and_mirror_of_the_mean_file(tmp_path, monkeypatch):
    mean = torch.rand(1, 3, 5, 6)
    (tmp_path / "mean").write_bytes(wire.blob(mean))
    (tmp_path / "net").write_text(text_with('mean_file: "mean" crop_size: 4 mirror: true'))
    monkeypatch.chdir(tmp_path.parent)
    net = load(f"{tmp_path.name}/net", input_shapes=SHAPES, phase="train")
    monkeypatch.undo()
    tops = pickle.loads(pickle.dumps(net)).preprocess(IMAGES[:1].expand(600, -1, -1, -1))
    crops = [
        (IMAGES - mean)[0, :, y : y + 4, x : x + 4] for y, x in itertools.product((0, 1), (0, 1, 2))
    ]
    counts = [(tops == crop).flatten(1).all(1).sum() for c in crops for crop in (c, c.flip(2))]
    assert sum(counts) == 600
    assert min(counts) > 25


def test_it_changes_no_input_and_the_net_does_not_apply_it():
    net, x = net_with("scale: 2"), IMAGES.float().requires_grad_()
    net.preprocess(x).sum().backward()
    assert torch.equal(x.grad, torch.full_like(x, 2))
    assert torch.equal(net(x)["y"], IMAGES.float())


def test_v1_has_the_fields_in_the_layers_own_block():
    fields = 'top: "x" data_param { source: "db" scale: 0.5 crop_size: 5 }'
    net = CaffeNet(f"layers {{ type: DATA {fields} }}", input_shapes=SHAPES)
    assert_close(net.preprocess(IMAGES), IMAGES[..., :5] / 2)
    net = CaffeNet(f'layer {{ type: "Data" {fields} }}', input_shapes=SHAPES)
    assert_close(net.preprocess(IMAGES), IMAGES.float())


def test_the_name_chooses_among_data_layers():
    text = text_with("scale: 2") + text_with("scale: 3", "other")
    net = CaffeNet(text, input_shapes=SHAPES | {"other": SHAPES["x"]})
    assert torch.equal(net.preprocess(IMAGES, "other"), IMAGES * 3.0)
    for name in (None, "x_label"):
        with pytest.raises(ValueError, match=r"name must be.*'x'.*'other'"):
            net.preprocess(IMAGES, name)
    with pytest.raises(ValueError, match="no data layer"):
        CaffeNet(inputs(**SHAPES)).preprocess(IMAGES)


def test_a_pickle_without_its_data_layers_says_so():
    net = unpickled(RELEASES["0.2.0"]["modules"]["torchops.caffe.CaffeNet"]["pickle"])
    for old in (net, pickle.loads(pickle.dumps(net))):
        with pytest.raises(ValueError, match=r"0\.2\.0 pickled this net without"):
            old.preprocess(IMAGES)


def test_ssds_images_must_come_resized():
    net = net_with("scale: 2 resize_param { height: 5 width: 6 } distort_param { hue_prob: 1 }")
    assert torch.equal(net.preprocess(IMAGES), IMAGES * 2.0)
    with pytest.raises(CaffeError, match=r"resized to \[5, 6\]"):
        net.preprocess(IMAGES[..., :5])


@pytest.mark.parametrize(
    ("fields", "images", "error", "cause"),
    [
        ("mean_value: [1, 2]", IMAGES, CaffeError, "line 1: Data layer 'x'.*of 2 channels"),
        ("crop_size: 6", IMAGES, CaffeError, "no smaller than crop_size, 6"),
        ('mean_file: "absent"', IMAGES, CaffeError, "mean_file, 'absent', is not a file"),
        ('mean_file: "mean"', IMAGES[..., :1], CaffeError, r"like its mean_file, \(1, 3, 5, 6\)"),
        ('mean_file: "mean" mean_value: 1', IMAGES, CaffeError, "both mean_file and mean_value"),
        ("scale_factors: 2", IMAGES, CaffeError, "unknown field 'scale_factors'"),
        ("", IMAGES[0], ValueError, r"images must have shape \(N, C, H, W\)"),
        ("", IMAGES.numpy(), TypeError, "images must be a torch.Tensor"),
    ],
)
def test_mistakes(fields, images, error, cause, tmp_path, monkeypatch):
    (tmp_path / "mean").write_bytes(wire.blob(IMAGES[:1]))
    monkeypatch.chdir(tmp_path)
    net = net_with(fields)
    with pytest.raises(error, match=cause):
        net.preprocess(images)
