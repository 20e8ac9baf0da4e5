"""Cost follows the job, and past a limit the refusal is short."""

import itertools
import tracemalloc

import pytest
import torch
from torch.nn import functional as F

from tests.caffe import wire
from tests.caffe.golden import as_tuple, assert_close, conv, inputs, layer
from torchops.caffe import CaffeError, CaffeNet, CaffeOp, _names

FAR = 2_000_000


def largest_allocation(call):
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        result = call()
    return result, max(event.cpu_memory_usage for event in profile.events())


def pooled_by_loops(plane, method, kernel, stride, pad, shape):
    """The top and MAX's mask, a window at a time."""
    height, width = plane.shape
    pixels = torch.arange(height * width).view(height, width)
    top, mask = torch.zeros(shape), torch.full(shape, -1.0)
    for place in itertools.product(*map(range, shape)):
        starts = [n * step - margin for n, step, margin in zip(place, stride, pad, strict=True)]
        ends = [min(starts[i] + kernel[i], plane.shape[i] + pad[i]) for i in range(2)]
        part = tuple(slice(max(a, 0), max(b, 0)) for a, b in zip(starts, ends, strict=True))
        window = plane[part].flatten()
        if not len(window):
            top[place] = torch.finfo().min if method == "MAX" else 0
        elif method == "MAX":
            top[place], mask[place] = (
                window[window.argmax()],
                pixels[part].flatten()[window.argmax()],
            )
        elif method == "AVE":
            top[place] = window.sum() / ((ends[0] - starts[0]) * (ends[1] - starts[1]))
        else:
            top[place] = window.square().sum() / window.sum()
    return top, mask


@pytest.mark.parametrize(
    ("method", "tops", "kernel", "stride", "pad", "shape"),
    [
        (method, tops, *window)
        for method, tops in [("MAX", 1), ("MAX", 2), ("AVE", 1), ("STOCHASTIC", 1)]
        for window in [
            ((2, 2), (6000, 6000), (0, 0), (2, 2)),
            ((FAR, 3), (FAR, 2), (0, 0), (1, 3)),
            ((3, 6000), (2, 3000), (2, 5998), (5, 3)),
            ((40, 40), (20, 1), (39, 39), (3, 46)),
        ]
        if method != "STOCHASTIC" or not any(window[2])
    ],
)
def test_pooling_far_beyond_the_image(method, tops, kernel, stride, pad, shape, device):
    pairs = {"kernel": kernel, "stride": stride, "pad": pad}
    fields = " ".join(f"{name}_h: {h} {name}_w: {w}" for name, (h, w) in pairs.items())
    op = CaffeOp(f'type: "Pooling" pooling_param {{ pool: {method} {fields} }}', 1, 0, tops).eval()
    x = torch.randint(1, 9, (1, 1, 8, 7)).float().requires_grad_()  # with ties
    actual, peak = largest_allocation(lambda: as_tuple(op(x.to(device))))
    assert peak < 1 << 16
    expected = pooled_by_loops(x[0, 0], method, kernel, stride, pad, shape)
    for top, wanted in zip(actual, expected, strict=False):
        torch.testing.assert_close(top[0, 0].cpu(), wanted)
    assert_close(*(torch.autograd.grad(top.sum(), x)[0] for top in (actual[0], expected[0])))


def test_im2col_far_beyond_the_image():
    text = layer("Im2col", "x", "y", conv(1, 2, f"pad: {FAR} stride: {FAR}"))
    x, expected = torch.randn(1, 2, 8, 8), torch.zeros(1, 8, 3, 3)
    expected[0, :, 1, 1] = x[0, :, :2, :2].flatten()
    assert torch.equal(CaffeNet(inputs(x=x.shape) + text)(x)["y"], expected)


@pytest.mark.parametrize(
    ("kind", "stride", "pad", "dilation"),
    [
        ("Convolution", [200, 1], [200, 150], [1, 150]),
        ("Convolution", [150, 150], [300, 150], [151, 2]),
        ("Deconvolution", [200, 1], [600, 150], [2, 150]),
        ("Deconvolution", [150, 150], [597, 448], [149, 1]),
    ],
)
def test_far_reaching_convolutions_are_torchs(kind, stride, pad, dilation, device):
    fields = f"stride: {stride} pad: {pad} dilation: {dilation} group: 2"
    op = CaffeOp(f'type: "{kind}" {conv(6, 3, fields)}')
    x = torch.randn(2, 4, 7, 7, dtype=torch.float64, device=device, requires_grad=True)
    top = op(x)
    oracle = F.conv2d if kind == "Convolution" else F.conv_transpose2d
    expected = oracle(x, *op.blobs, stride, pad, dilation=dilation, groups=2)
    assert_close(top, expected)
    gradients = [torch.autograd.grad(y.square().sum(), [x, *op.blobs]) for y in (top, expected)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    ("kind", "axes", "fields"),
    [
        ("Convolution", 2, f"stride: {FAR + 1} dilation: {FAR}"),
        ("Convolution", 12, "stride: 31 dilation: 30"),
        ("Deconvolution", 4, f"stride: {FAR} dilation: {2 * FAR} pad: {2 * FAR}"),
    ],
)
def test_a_convolution_with_one_tap_in_the_image(kind, axes, fields):
    sizes, pixel = ([3], [2]) if kind == "Deconvolution" else ([1], [0])
    x = torch.randn(1, 1, *sizes * axes)
    op = CaffeOp(f'type: "{kind}" {conv(1, 2, fields)}').build(x.shape)
    with torch.no_grad():
        op.weight.zero_().view(-1)[0] = 3
    top, peak = largest_allocation(lambda: op(x))
    assert peak < 1 << 20
    assert_close(top.view(1), 3 * x[(0, 0, *pixel * axes)] + op.bias)


def test_a_call_refuses_a_top_that_the_text_makes_enormous():
    op = CaffeOp(f'type: "Im2col" {conv(1, 1, f"pad: {FAR}")}')
    with pytest.raises(CaffeError, match=r"Im2col.*a top has shape.*over the limit"):
        op(torch.ones(1, 1, 8, 8))
    huge = torch.empty(1 << 20, 1 << 20, device="meta")
    assert CaffeOp('type: "Split"')(huge).shape == huge.shape


X = inputs(x=(1, 1))
LONG = {
    "escapes": (lambda: 'name: "' + r"\n" * (1 << 20) + '"', "limit of 64 KiB"),
    "pieces": (lambda: "name: " + f'"{"a" * 1000}" ' * 100, "limit of 64 KiB"),
    "placeholders": (lambda: "name: " + "${A}" * (1 << 19), "limit of 64 KiB"),
    "word": (lambda: "a" * (2 << 20) + ": 1", "limit of 64 KiB"),
    "field": (lambda: "a" * 60_000 + ": 1", "unknown field.*in the net"),
    "type": (lambda: X + layer("a" * 60_000, "x", "y"), "unknown layer type.*register_layer"),
    "names": (lambda: X + layer("ReLU", "b" * 60_000, "y", name="a " * 30_000), "is missing"),
    "inputs": (lambda: "".join(f'input: "{n}"' for n in range(2000)), "no shape.*input_shapes"),
    "axes": (
        lambda: (
            X + layer("Reshape", "x", "y", f"reshape_param {{ shape {{ dim: {[9] * 5000} }} }}")
        ),
        "5000 axes, over the limit",
    ),
}


@pytest.mark.parametrize("name", LONG)
def test_a_long_text_is_refused_briefly_and_in_little_memory(name):
    text, cause = LONG[name][0](), LONG[name][1]
    tracemalloc.start()
    try:
        with pytest.raises(CaffeError, match=cause) as raised:
            CaffeNet(text)
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()
    assert len(str(raised.value)) <= 1500


def test_a_stored_name_over_the_limit(tmp_path):
    (tmp_path / "weights").write_bytes(wire.stored_layer("a" * 65537, []))
    with pytest.raises(CaffeError, match=r"name at byte .* limit of 64 KiB"):
        CaffeNet(X, tmp_path / "weights")


def test_names_are_compared_a_few_times_each(monkeypatch):
    comparisons = itertools.count()

    class Counted(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            next(comparisons)
            return str.__eq__(self, other)

    monkeypatch.setattr(_names, "decode", lambda content: Counted(content.decode()))
    first, second = (" ".join(f"{stem}{n}" for n in range(1000)) for stem in "ab")
    text = X + layer("Split", "x", first) + layer("Im2col", "x", "y", conv(1, 1))
    text += layer("Convolution", first, second, conv(1, 1))
    assert len(CaffeNet(text)(torch.ones(1, 1))) == 1001
    assert 1000 < next(comparisons) < 100_000
