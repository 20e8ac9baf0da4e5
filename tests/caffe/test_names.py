"""Names are bytes to Caffe, and keys to torch."""

import keyword
import pickle
import re

import pytest
import torch

from tests.caffe import wire
from tests.caffe.golden import inputs, layer
from torchops.caffe import CaffeError, CaffeNet, load

ONE = torch.ones(1, 1)
NAMES = pytest.mark.parametrize(
    ("encoding", "first", "second"),
    [
        ("utf-8", "вес", "шаг"),
        ("cp1251", "вес", "шаг"),
        ("latin-1", "wä", "wö"),
        ("gbk", "卷积", "池化"),
    ],
)


@pytest.fixture
def loaded(tmp_path):
    def run(text, stored=None):
        (tmp_path / "net").write_bytes(text)
        if stored is None:
            return load(tmp_path / "net")
        layers = [wire.stored_layer(name, [wire.blob(ONE[0] * value)]) for name, value in stored]
        (tmp_path / "weights").write_bytes(b"".join(layers))
        return load(tmp_path / "net", tmp_path / "weights")

    return run


def two_branches(first, second):
    """Its top is 2 x + 10 x."""
    return (
        inputs(x=(1, 1))
        + layer("Power", "x", first, "power_param { scale: 2 }")
        + layer("Power", first, second, "power_param { scale: 5 }")
        + layer("Eltwise", f"{first} {second}", "y")
    )


def biases(*names):
    chain = [layer("Bias", "x", "x", f'param {{ name: "{name}" }}', name) for name in names]
    return inputs(x=(1, 1)) + "".join(chain)


@NAMES
def test_blobs_stay_apart_in_any_encoding(loaded, encoding, first, second):
    net = loaded(two_branches(first, second).encode(encoding))
    assert net(ONE)["y"] == pickle.loads(pickle.dumps(net))(ONE)["y"] == 12
    name = second.encode(encoding).decode(errors="surrogateescape")
    assert net.run({"x": ONE}, [name])[name] == 10
    assert "Power" in repr(net).encode().decode()


@NAMES
def test_weights_stay_apart_in_any_encoding(loaded, encoding, first, second, tmp_path):
    stored = [(second.encode(encoding), 5), (first.encode(encoding), 2)]
    net = loaded(biases(first, second).encode(encoding), stored)
    assert [blob.item() for blob in net.parameters()] == [2, 5]
    pickle.loads(pickle.dumps(net)).save_caffemodel(tmp_path / "saved")
    assert all(wire.field(1, name) in (tmp_path / "saved").read_bytes() for name, _ in stored)


@pytest.mark.parametrize(("first", "second"), [(r"\344", r"\366"), (r"\ud800", r"\ud801")])
def test_escapes_stay_apart(first, second):
    assert CaffeNet(two_branches(first, second))(ONE)["y"] == 12


@pytest.mark.parametrize(
    ("spelling", "name"),
    [(r'\303" "\251', "é"), (r"\ud83d\ude00", "\U0001f600"), (r"\u00e9\xc3\xa9", "éé")],
)
def test_a_character_in_pieces(spelling, name):
    assert CaffeNet(f'name: "{spelling}"' + inputs(x=(1,))).name == name


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        *[
            (biases("a").encode(wide), "UTF-16, UTF-32")
            for wide in ("utf-16", "utf-16-be", "utf-32")
        ],
        (biases("a").replace(" ", "\xa0").encode("latin-1"), "line 1.*not UTF-8"),
        ('name: "表"'.encode("shift-jis"), "not closed.*not UTF-8"),
        ('name: "表示"'.encode("shift-jis"), "unknown escape.*not UTF-8"),
    ],
    ids=["utf-16", "utf-16-be", "utf-32", "latin-1", "shift-jis quote", "shift-jis escape"],
)
def test_an_encoding_that_cannot_be_read_is_named(loaded, content, cause):
    with pytest.raises(CaffeError, match=cause):
        loaded(content)


def test_a_string_that_is_no_bytes():
    with pytest.raises(CaffeError, match="lone surrogate"):
        CaffeNet('name: "\ud800"')


@pytest.mark.parametrize(("in_text", "in_file"), [("utf-8", "latin-1"), ("latin-1", "utf-8")])
def test_files_in_two_encodings_are_refused(loaded, in_text, in_file):
    with pytest.raises(CaffeError, match="only one of the two is UTF-8"):
        loaded(biases("a", "wä").encode(in_text), [("a", 1), ("wä".encode(in_file), 2)])


def test_weights_that_were_stored_under_lossy_names_still_load(loaded):
    net = loaded(biases("é°", "öö").encode("latin-1"), [("\ufffd", 2), ("\ufffd\ufffd", 5)])
    assert net.state_dict() == {"layers._.bias": 2, "layers.__.bias": 5}


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_lines_are_counted_whatever_ends_them(ending):
    with pytest.raises(CaffeError, match=re.escape("line 3, column 2: unexpected character '='")):
        CaffeNet(ending.join(["\ufeff# a", "name: 'a' # b", " ="]))


@pytest.mark.compiles
def test_layers_of_any_name_export():
    micro, mu, ligature = "\u00b5", "\u03bc", "\ufb01"
    names = [*keyword.kwlist, "in_2", micro, mu, ligature, "training", "2nd", "a.b", "\udce4"]
    net = CaffeNet(biases(*names))
    for number, name in enumerate(names):
        net.params[name][0].detach().fill_(number)
    exported = torch.export.export(net, (ONE,)).module()
    assert exported(ONE)["x"] == 1 + sum(range(len(names)))


def test_a_state_may_have_a_keyword_as_a_key():
    model = torch.nn.Sequential(CaffeNet(biases("in", "in_2")))
    model.load_state_dict({"0.layers.in.bias": 2 * ONE[0], "0.layers.in_2.bias": 5 * ONE[0]})
    model.load_state_dict(model.state_dict())
    assert model[0].params == {"in": [2], "in_2": [5]}


@pytest.mark.compiles
def test_a_pickle_may_have_a_keyword_as_a_key():
    net = CaffeNet(biases("zzzzzz", "zzzzzz"))
    net.params["zzzzzz"][0].detach().fill_(2)
    net = pickle.loads(pickle.dumps(net).replace(b"zzzzzz", b"lambda"))
    assert list(net.params) == ["lambda"]
    assert torch.export.export(net.float(), (ONE,)).module()(ONE)["x"] == 5
