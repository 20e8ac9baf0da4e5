"""Reading and writing caffemodels."""

import contextlib
import io
import struct

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from tests.caffe import wire
from tests.caffe.golden import assert_close, dense, inputs, layer, net_files
from torchops.caffe import CaffeError, CaffeNet, _binary, load, load_blob

TEXT = inputs(data=(1, 3)) + layer("InnerProduct", "data", "fc", dense(2))
WEIGHT, BIAS = torch.arange(6.0).view(2, 3), torch.tensor([7.0, 8.0])
FC = wire.stored_layer("fc", [wire.blob(WEIGHT), wire.blob(BIAS)])


@pytest.fixture
def loaded(tmp_path):
    def run(content, text=TEXT):
        (tmp_path / "w.caffemodel").write_bytes(content)
        return CaffeNet(text, tmp_path / "w.caffemodel")

    return run


def read_all(content):
    reader = _binary.Reader(io.BytesIO(content), "file")
    layers = []
    for name, blobs in reader.layers():
        layers.append((name, [torch.empty(blob.shape) for blob in blobs]))
        for blob, tensor in zip(blobs, layers[-1][1], strict=True):
            reader.read_into(blob, tensor)
    return layers


@st.composite
def encoded_blobs(draw):
    shape = draw(st.lists(st.integers(0, 4), max_size=4))
    tensor = torch.randn(shape)
    numbers, double = tensor.flatten().tolist(), draw(st.booleans())
    cut = draw(st.integers(0, len(numbers)))
    pieces = [
        wire.values(part, draw(st.booleans()), double) for part in (numbers[:cut], numbers[cut:])
    ]
    style = draw(st.sampled_from(["packed", "unpacked", "legacy"]))
    for other in (wire.dims(shape, style), wire.field(6, bytes(8)), wire.field(999, 5)):
        pieces.insert(draw(st.integers(0, len(pieces))), other)
    expected = tensor.view([1] * (4 - len(shape)) + shape) if style == "legacy" else tensor
    return b"".join(pieces), expected


@given(
    st.lists(
        st.tuples(st.text(), st.lists(encoded_blobs(), max_size=3), st.integers(0, 2)),
        min_size=1,
        max_size=3,
    )
)
def test_every_encoding_gives_the_values(layers):
    content = b"".join(
        wire.stored_layer(name, [b for b, _ in blobs], v) for name, blobs, v in layers
    )
    for (name, tensors), (wanted, blobs, _) in zip(read_all(content), layers, strict=True):
        assert name == wanted
        assert all(
            torch.equal(t, expected) for t, (_, expected) in zip(tensors, blobs, strict=True)
        )


@settings(max_examples=300)
@given(
    st.lists(
        st.tuples(st.integers(0, len(FC)), st.integers(0, 2), st.binary(max_size=3)), max_size=3
    )
)
def test_damage_raises_nothing_but_caffe_errors(edits):
    content = FC
    for start, length, replacement in edits:
        content = content[:start] + replacement + content[start + length :]
    with contextlib.suppress(CaffeError):
        values = sum(tensor.numel() for _, tensors in read_all(content) for tensor in tensors)
        assert 4 * values <= len(content)


@pytest.mark.parametrize("packed", [True, False])
def test_a_blob_of_several_chunks(packed):
    tensor = torch.randn(300_001)
    content = wire.values(tensor.tolist(), packed) + wire.dims(tensor.shape)
    assert torch.equal(read_all(wire.stored_layer("a", [content]))[0][1][0], tensor)


def test_a_file_cut_anywhere_is_refused(loaded):
    for length in range(len(FC)):
        with pytest.raises(CaffeError, match=r"w.caffemodel.*(truncated|no layers)"):
            loaded(FC[:length])
    with pytest.raises(CaffeError, match=r"layer 'fc': truncated"):
        loaded(FC[:-9])


@pytest.mark.parametrize(
    ("blobs", "cause"),
    [
        ([wire.blob(WEIGHT.T), wire.blob(BIAS)], r"'fc' \(<text>, line 2\).*\(3, 2\).*\(2, 3\)"),
        ([wire.blob(WEIGHT)], r"1 blob\(s\), but the layer takes 2"),
        ([wire.dims((2, 3)) + wire.values([1.0])], r"shape \(2, 3\) holds 1 values"),
        ([wire.dims((1 << 20, 1 << 20))], "over the limit"),
        ([wire.dims((0, 1 << 63))], "over the limit"),
        ([wire.dims([1] * 33)], "limit of 32"),
        ([wire.field(5, bytes(5))], "not whole floats"),
        ([wire.field(10, 2) + wire.field(12, bytes(3))], "not whole floats"),
        ([wire.dims((2,)) + wire.field(10, 2) + wire.field(12, bytes(2))], "holds 1 values"),
        ([wire.field(10, 3) + wire.field(12, bytes(4))], "raw_data_type is 3"),
    ],
)
def test_a_wrong_blob_is_refused(loaded, blobs, cause):
    with pytest.raises(CaffeError, match=f"w.caffemodel.*{cause}"):
        loaded(wire.stored_layer("fc", blobs))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\x89HDF\r\n", "HDF5"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (TEXT.encode(), "corrupt"),
    ],
)
def test_another_kind_of_file_is_named(loaded, content, cause):
    with pytest.raises(CaffeError, match=cause):
        loaded(content)


def test_the_limits_on_a_file(loaded, tmp_path, monkeypatch):
    monkeypatch.setattr(_binary, "MAX_BINARY_FIELDS", 100)
    with pytest.raises(CaffeError, match="more fields than the limit"):
        loaded(FC + wire.field(9, 1) * 100)
    monkeypatch.setattr(_binary, "MAX_BINARY_BYTES", len(FC) - 1)
    with pytest.raises(CaffeError, match="larger than the limit"):
        loaded(FC)


def test_extra_layers_are_skipped_and_lacking_ones_are_named(loaded):
    extra = wire.stored_layer("gone", [wire.blob(BIAS)])
    with pytest.warns(UserWarning, match=r"no weights for \['new'\]") as caught:
        net = loaded(extra + FC, TEXT + layer("InnerProduct", "fc", "new", dense(4)))
    assert caught[0].filename == __file__
    assert torch.equal(net.params["fc"][0], WEIGHT)
    assert net.params["new"][0].abs().min() > 0


def test_another_nets_weights_are_refused(loaded):
    with pytest.raises(CaffeError, match=r"none of the net's layers, \['fc'\].*\['other'\]"):
        loaded(wire.stored_layer("other", [wire.blob(BIAS)]))


def test_layers_of_one_name_take_their_weights_in_order(loaded):
    text = (
        inputs(x=(1, 2))
        + layer("ReLU", "x", "x")
        + layer("Bias", "x", "x")
        + layer("Scale", "x", "x")
    )
    stored = [[], [wire.blob(BIAS)], [wire.blob(-BIAS)]]
    net = loaded(b"".join(wire.stored_layer("x", blobs) for blobs in stored), text)
    assert net(torch.ones(1, 2))["x"].tolist() == [[-56, -72]]
    assert list(net.state_dict()) == ["layers.x_2.bias", "layers.x_3.weight"]


@pytest.mark.filterwarnings("error")
def test_one_use_of_a_shared_blob_in_the_file_serves_all(loaded):
    shared = f'param {{ name: "w" }} param {{ name: "b" }} {dense(2)}'
    text = (
        inputs(x=(1, 3))
        + layer("InnerProduct", "x", "a", shared)
        + layer("InnerProduct", "x", "fc", shared)
    )
    assert torch.equal(loaded(FC, text).params["a"][0], WEIGHT)


def test_deeplabs_strict_dim_takes_any_shape_of_the_same_size(loaded):
    content = wire.stored_layer("fc", [wire.blob(WEIGHT.flatten()), wire.blob(BIAS)])
    net = loaded(
        content, TEXT.replace("inner_product_param", "strict_dim: false inner_product_param")
    )
    assert torch.equal(net.params["fc"][0], WEIGHT)


@pytest.mark.filterwarnings("error")
def test_nvcaffes_statistics_are_used_as_they_are(loaded, tmp_path):
    mean, variance, x = -BIAS, 2 * BIAS, torch.randn(5, 2)
    content = wire.stored_layer("bn", [wire.blob(t) for t in (mean, variance, torch.zeros(1))])
    net = loaded(content, inputs(x=(1, 2)) + layer("BatchNorm", "x", "bn"))
    assert_close(net(x)["bn"], F.batch_norm(x, mean, variance))
    assert_close(torch.vmap(net)(x[None])["bn"][0], F.batch_norm(x, mean, variance))

    net.save_caffemodel(tmp_path / "saved")
    assert read_all((tmp_path / "saved").read_bytes())[0][1][2] == 1

    net.train()(x)
    blended = [
        (0.999 * old + new) / 1.999 for old, new in [(mean, x.mean(0)), (variance, x.var(0))]
    ]
    assert_close(net.eval()(x)["bn"], F.batch_norm(x, *blended))


def test_a_saved_net_loads_again(tmp_path):
    case, prototxt, caffemodel = net_files("inplace_shared_train", tmp_path)
    net = load(prototxt, caffemodel, phase="train")
    net(**case.named("input"))
    net.double().save_caffemodel(caffemodel)
    torch.testing.assert_close(load(prototxt, caffemodel).double().state_dict(), net.state_dict())

    before = caffemodel.read_bytes()
    with pytest.raises(NotImplementedError, match="meta"):
        net.to("meta").save_caffemodel(caffemodel)
    assert caffemodel.read_bytes() == before
    assert len(list(tmp_path.iterdir())) == 2


def test_a_mean_image(tmp_path):
    (tmp_path / "mean").write_bytes(
        wire.dims((2, 3), "legacy") + wire.values(range(6), packed=False)
    )
    assert torch.equal(load_blob(tmp_path / "mean"), WEIGHT[None, None])


@pytest.mark.parametrize(("raw_type", "code"), [(0, "d"), (1, "f"), (2, "e")])
def test_nvcaffes_raw_values(raw_type, code):
    values = wire.field(12, struct.pack(f"<6{code}", *range(6)))
    content = wire.stored_layer("a", [values + wire.dims((2, 3)) + wire.field(10, raw_type)])
    assert torch.equal(read_all(content)[0][1][0], WEIGHT)


def test_a_model_that_opencv_has_shrunk_to_float16(tmp_path):
    cv2 = pytest.importorskip("cv2")
    if not hasattr(cv2.dnn, "shrinkCaffeModel"):
        pytest.skip("OpenCV 5 has dropped Caffe")
    net = CaffeNet(TEXT)
    net.save_caffemodel(tmp_path / "full")
    cv2.dnn.shrinkCaffeModel(str(tmp_path / "full"), str(tmp_path / "half"))
    shrunk = CaffeNet(TEXT, tmp_path / "half").state_dict()
    torch.testing.assert_close(shrunk, net.half().float().state_dict(), rtol=0, atol=0)
