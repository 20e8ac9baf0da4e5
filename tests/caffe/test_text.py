"""Text as people save it, and what is said of text that is wrong."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.caffe.golden import conv, dense, inputs, layer
from torchops.caffe import CaffeError, CaffeNet, CaffeOp, _text, load
from torchops.caffe._fields import as_mapping

TEXT = """name: "é" # a comment
input: "data"
input_shape { dim: 1 dim: 2 }
layer {
  name: "a"
  type: "Power"
  bottom: "data"
  top: "out"
  power_param { scale: 2 shift: -0.5 }
}
"""
SAVED = {
    "bom": TEXT.encode("utf-8-sig"),
    "latin-1 comment": TEXT.replace("comment", "remarqué").encode("latin-1"),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "tabs": TEXT.replace(" ", "\t").encode(),
    "no-break spaces": TEXT.replace("  ", "\xa0").encode(),
    "single quotes": TEXT.replace('"', "'").encode(),
    "touching comments": TEXT.replace("\n", '#} "\n').encode(),
    "colons and angles": TEXT.replace(" {", ": <").replace("}", ">").encode(),
    "separators": TEXT.replace('"\n', '";\n').replace(" shift", ", shift").encode(),
    "lists": TEXT.replace("dim: 1 dim: 2", "dim: [1, 2]")
    .replace('top: "out"', 'top: ["out"]')
    .encode(),
    "split strings": TEXT.replace('"out"', "'o' \"\\165\\x74\"").encode(),
    "V1": TEXT.replace("layer", "layers").replace('"Power"', "POWER").encode(),
    "V1 by number": TEXT.replace("layer", "layers").replace('"Power"', "26").encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_each_form_reads_the_same(form, tmp_path):
    (tmp_path / "net").write_bytes(SAVED[form])
    net = load(tmp_path / "net")
    assert net.input_shapes == {"data": (1, 2)}
    assert net(torch.ones(1, 2))["out"].tolist() == [[1.5, 1.5]]


@pytest.mark.parametrize(
    ("word", "value"),
    [
        (".5", 0.5),
        ("5.", 5),
        ("5e-1", 0.5),
        ("1.5E+1f", 15),
        ("2F", 2),
        ("- 3", -3),
        ("-inf", -math.inf),
        ("Infinity", math.inf),
        ("1e39", math.inf),
    ],
)
def test_spellings_of_a_number(word, value):
    assert CaffeOp(f'type: "Power" power_param {{ shift: {word} }}')(torch.zeros(1)).item() == value


@pytest.mark.parametrize("word", ["10", "0xA", "012"])
def test_spellings_of_an_integer(word):
    assert CaffeOp(f'type: "Tile" tile_param {{ tiles: {word} }}').infer_shapes((1, 1)).tops == [
        (1, 10)
    ]


@pytest.mark.parametrize("word", ["true", "True", "t", "1", "false", "False", "f", "0"])
def test_spellings_of_a_boolean(word):
    op = CaffeOp(f'type: "Scale" scale_param {{ bias_term: {word} }}')
    assert len(op.infer_shapes((1, 1)).blobs) == 1 + (word[0] in "tT1")


def test_an_enum_by_its_number():
    op = CaffeOp('type: "Reduction" reduction_param { operation: 3 }')
    assert op(torch.tensor([3.0, 4.0])) == 25


def test_placeholders():
    text = inputs(x=(1, 2)) + layer("InnerProduct", "x", "fc_${EXP}", dense("${N}")) + "# ${UNUSED}"
    assert CaffeNet(text, variables={"N": 7, "EXP": 'a"b'}).blob_shapes['fc_a"b'] == (1, 7)
    assert CaffeNet(text, variables={"N": "7"}).output_names == ["fc_${EXP}"]
    with pytest.raises(CaffeError, match=r"line 2.*no value for \$\{N\}; pass it in variables"):
        CaffeNet(text)


@pytest.mark.parametrize("spelling", ["$N_1", "$N_1$", "1$N_1", "$N_1${E}"])
def test_flownets_placeholders(spelling):
    text = inputs(x=(1, 2)) + layer("InnerProduct", "x", "$N_2", dense(spelling))
    net = CaffeNet(text, variables={"N": 9, "N_1": 7, "E": ""})
    assert net.blob_shapes["$N_2"] == (1, 17 if spelling[0] == "1" else 7)
    with pytest.raises(CaffeError, match=r"line 2.*no value for \$N_1.*pass it in variables"):
        CaffeNet(text, variables={"N": 9})


X = inputs(x=(1, 2, 4, 4))
FAULTS = {
    "": "has no layers",
    'net: "a.prototxt" base_lr: 0.1': "describes a solver",
    "\0\1": "binary data",
    X + 'layer {\n name: "a"': "line 2, column 1: the text ends before layer is closed",
    X + "}": "line 2, column 1: expected a field's name, got '}'",
    X + 'name: "a\n"': "line 2, column 7: the string is not closed",
    X + 'name: "C:\\data"': "unknown escape",
    X + 'name "a"': "expected ':' or '{' after name",
    X + "name: a": "name must be a string in quotes",
    X + "input_dim: [1 2]": "expected ',' or ']'",
    X + "name = 3": "line 2, column 6: unexpected character '='",
    X + "input_dims: 3": "line 2, column 1: unknown field 'input_dims'.*'input_dim'",
    X + "a {" * 33: "nest deeper than the limit of 32",
    X + 'layer { name: "a" }': "layer 'a' has no type",
    X + 'layers { layer { type: "conv" } }': "V0 format",
    'input: "x" input_dim: 1': "4 input_dim each",
    'input: "x"': r"no shape for \['x'\]; pass input_shapes",
    X + layer("Relu", "x", "a"): "line 2.*unknown layer type: Relu.*did you mean 'ReLU'",
    X + layer("ReLU", "x", "a", 'botom: "x"'): "line 2, column 53: unknown field 'botom'.*'bottom'",
    X + layer("ReLU", "x", "a", "lrn_param { size: 3 }"): "unknown field 'size' in lrn_param",
    X + layer("ReLU", "x", "a", "relu_param: 3"): "relu_param must be a block",
    X + layer("Convolution", "x", "a", conv(2.5, 1)): "num_output must be an integer, got '2.5'",
    X + layer("Convolution", "x", "a", conv(2, 0)): "kernel_size must be at least 1",
    X + layer("Convolution", "x", "a", conv(2, 1, "num_output: 3")): "num_output is given twice",
    X + layer("Convolution", "x", "a", conv(2, 5)): "layer 'a'.*too small for kernel",
    X + layer("Convolution", "x", "a", conv(3, 1, "group: 2")): "group 2 must divide",
    X + layer("Convolution", "x", "a", conv(2, 1, "kernel_h: 1")): "but not both",
    X + layer("Convolution", "x", "a", conv(2, [1, 1, 1])): "3 kernel values for the 2 spatial",
    X
    + layer("Convolution", "x", "a", conv(2, 1).replace("msra", "he")): "unknown filler type 'he'",
    X + layer("Pooling", "x", "a", "pooling_param { pool: MIN }"): "MAX or AVE or STOCHASTIC",
    X + layer("Pooling", "x", "a"): "needs kernel_size",
    X + layer("Softmax", "x", "a", "softmax_param { axis: 4 }"): "axis 4 is out of range",
    X + layer("Eltwise", "x", "a"): r"takes at least 2 bottom\(s\), got 1",
    X + layer("ReLU", "x", ""): r"takes 1 top\(s\), got 0",
    X + layer("ReLU", "x", "a", "include {} exclude {}"): "both include and exclude",
    X + layer("ReLU", "x", "a", "loss_weight: [1, 2]"): "2 loss_weight for 1 top",
    X + layer("ReLU", "x", "a", "propagate_down: [1, 0]"): "2 propagate_down for 1 bottom",
    X + layer("ReLU", "y", "a"): "line 2: ReLU layer 'a': its bottom 'y' is missing",
    X
    + layer("ReLU", "b", "a")
    + layer("ReLU", "a", "b"): "line 2.*line 3, so the layers form a cycle",
    X + layer("ReLU", "b", "a") + layer("ReLU", "x", "b"): "out of order",
    X + layer("ReLU", "a", "a"): "would be a cycle",
    X
    + layer("ReLU", "x", "a", "include { phase: TRAIN }")
    + layer("ReLU", "a", "b"): "left out in phase TEST",
    X + layer("ReLU", "x", "a") * 2: "line 3.*already a top of ReLU layer 'a', line 2",
    inputs(x=(1 << 20, 1 << 20)): "input 'x'.*over the limit",
    inputs(x=[1] * 33): "33 axes, over the limit",
    X + layer("InnerProduct", "x", "a", dense(1 << 30)): "blob 0 has shape.*over the limit",
    X
    + "".join(
        layer("InnerProduct", "x", n, dense(1 << 24)) for n in "ab"
    ): "'b'.*brings the weights",
    X + layer("Tile", "x", "a", "tile_param { tiles: 2000000000 }"): "its top 'a'.*over the limit",
}


@pytest.mark.parametrize(("text", "cause"), FAULTS.items(), ids=FAULTS.values())
def test_a_fault_is_named_with_its_file(text, cause, tmp_path):
    (tmp_path / "bad.prototxt").write_text(text)
    with pytest.raises(CaffeError, match=f"bad.prototxt.*{cause}"):
        load(tmp_path / "bad.prototxt")


def test_the_limit_on_a_files_size(tmp_path):
    (tmp_path / "big").write_bytes(b" " * (16 << 20) + TEXT.encode())
    with pytest.raises(CaffeError, match="limited to 16 MiB"):
        load(tmp_path / "big")


NAMES = st.sampled_from(["a", "top", "b_2", "Dim"])
LEAVES = st.integers(-(2**40), 2**40) | st.floats(-1e30, 1e30) | st.booleans() | st.text()
TREES = st.recursive(
    st.dictionaries(NAMES, LEAVES),
    lambda trees: st.dictionaries(
        NAMES, LEAVES | trees | st.lists(LEAVES | trees, min_size=2, max_size=3)
    ),
    max_leaves=5,
)
BLANKS = [" ", "\t", "\r\n", " # } 'x\n"]


def spelled(value, random):
    if isinstance(value, str):
        quote = random.choice("'\"")
        plain = (chr(b) if chr(b).isalpha() and b < 128 else f"\\{b:03o}" for b in value.encode())
        return quote + "".join(plain) + quote
    if not isinstance(value, dict):
        return repr(value)
    opener, closer = random.choice(["{}", "<>"])
    return opener + fields(value, random) + closer


def fields(tree, random):
    words = []
    for name, value in tree.items():
        items = [spelled(item, random) for item in (value if isinstance(value, list) else [value])]
        for item in random.choice([items, [f"[{','.join(items)}]"]]):
            colon = random.choice([":", ""]) if item[0] in "{<" else ":"
            words += [name, colon, item, random.choice(["", ",", ";"])]
    return "".join(word + random.choice(BLANKS) for word in words)


@given(TREES, st.randoms())
def test_any_tree_reads_back_however_it_is_spelled(tree, random):
    message = _text.parse(fields(tree, random), "file")
    assert as_mapping(message) == tree
    assert as_mapping(_text.parse(_text.unparse(message), "file")) == tree


SPLINTERS = st.sampled_from([*"{}<>[]:,;#'\"\\\n-09e", "${A}", "layer", "top"]) | st.text(
    max_size=2
)


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(0, len(TEXT)), st.integers(0, 6), SPLINTERS), max_size=3))
def test_damaged_text_loads_or_raises_a_caffe_error(edits):
    text = TEXT
    for start, length, replacement in edits:
        text = text[:start] + replacement + text[start + length :]
    try:
        outcome = CaffeNet(text)
    except CaffeError as error:
        outcome = str(error)
    assert outcome.blob_shapes if isinstance(outcome, CaffeNet) else outcome.startswith("<text>")
