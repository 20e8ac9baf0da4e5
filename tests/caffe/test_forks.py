"""The forks' layers, against their definitions and OpenCV, and as ordinary Modules."""

import copy
import pickle
import sys

import pytest
import torch
from torch.func import functional_call
from torch.nn import functional as F

from tests.caffe import fork_oracles as oracles
from tests.caffe import wire
from tests.caffe.golden import assert_close, conv, dense, inputs, layer
from tests.caffe.opencv import opencv_outputs
from tests.caffe.test_export import onnx_runner
from torchops.caffe import CaffeError, CaffeLoss, CaffeNet, CaffeOp

IMAGE, VOLUME = (2, 8, 4, 6), (2, 2, 5, 6, 7)
# Inside, on halves, over an edge, outside, inside out, and one pixel.
REGIONS = torch.tensor(
    [
        [0, 0, 0, 11, 7],
        [1, 1, 3, 9, 5],
        [1, 2.5, 0.5, 8.5, 6.5],
        [0, -5, -3, 30, 5],
        [1, 40, 40, 50, 50],
        [0, 9, 6, 2, 1],
        [1, 4, 4, 4, 4],
    ]
)
MASK = torch.tensor([[1.0, 4], [15, 13]]).expand(2, 3, 2, 2)
LABELS = torch.tensor([2, 0, 2, 2])


def shapes(**lists):
    return " ".join(f"{name}_shape {{ dim: {list(dims)} }}" for name, dims in lists.items())


def nd_pooling(method, shape, **lists):
    fields = f"pooling_param {{ pool: {method} {shapes(**lists)} }}"
    return "NdPooling", fields, [shape], lambda x: oracles.pooled(x, method, **lists)


# The type, its fields, its bottoms or their shapes, and its top from the bottoms and the blobs.
CASES = {
    "depthwise": (
        "ConvolutionDepthwise",
        conv(8, 3, "pad: 1 stride: 2"),
        [IMAGE],
        lambda x, w, b: F.conv2d(x, w, b, 2, 1, groups=8),
    ),
    "depthwise_with_group": (
        "DepthwiseConvolution",
        conv(8, 2, "dilation: 2 group: 8"),
        [IMAGE],
        lambda x, w, b: F.conv2d(x, w, b, dilation=2, groups=8),
    ),
    "shuffle": (
        "ShuffleChannel",
        "shuffle_channel_param { group: 2 }",
        [IMAGE],
        lambda x: oracles.shuffled(x, 2),
    ),
    "axpy": ("Axpy", "", [(2, 8, 1, 1), IMAGE, IMAGE], lambda a, x, y: a * x + y),
    "axpy_flat": ("Axpy", "", [(2, 8), IMAGE, IMAGE], lambda a, x, y: a[..., None, None] * x + y),
    "crop_center": (
        "CropCenter",
        "crop_center_param { crop_size: [0, 3, 1, 2] }",
        [IMAGE],
        lambda x: x[:, 3:5, 1:3, 2:4],
    ),
    "reorg": (
        "Reorg",
        "reorg_param { stride: 2 }",
        [IMAGE],
        lambda x: oracles.reorganized(x, 2, False),
    ),
    "reorg_reverse": (
        "Reorg",
        "reorg_param { stride: 2 reverse: true }",
        [IMAGE],
        lambda x: oracles.reorganized(x, 2, True),
    ),
    "nd_convolution": (
        "NdConvolution",
        f"""convolution_param {{ num_output: 3
            {shapes(kernel=(3, 2, 3), stride=(1, 2, 3), pad=(1, 0, 2))} }}""",
        [VOLUME],
        lambda x, w, b: F.conv3d(x, w, b, (1, 2, 3), (1, 0, 2)),
    ),
    "nd_max": nd_pooling("MAX", VOLUME, kernel=(2, 3, 2), stride=(2, 2, 2), pad=(0, 1, 0)),
    "nd_average": nd_pooling("AVE", VOLUME, kernel=(3, 2, 3), stride=(2, 2, 3), pad=(1, 0, 1)),
    "nd_line": nd_pooling("MAX", (2, 2, 7), kernel=(2,), stride=(2,), pad=(0,)),
    "nd_global": (
        "NdPooling",
        f"pooling_param {{ pool: AVE global_pooling: true {shapes(kernel=(1, 1, 1))} }}",
        [VOLUME],
        lambda x: x.mean((2, 3, 4), keepdim=True),
    ),
    "segnet_bn": (
        "BN",
        "bn_param { bn_mode: INFERENCE }",
        [IMAGE],
        lambda x, w, b: x * w + b,
    ),
    "segnet_bn_by_batch": (
        "BN",
        "bn_param { scale_filler { value: 1 } }",
        [IMAGE],
        lambda x, w, b: oracles.normalized(x, 1e-9, w, b),
    ),
    "pspnet_bn": (
        "BN",
        "bn_param { momentum: 0.95 eps: 0.1 }",
        [IMAGE],
        lambda x, *blobs: oracles.normalized(x, 0.1, *blobs),
    ),
    "nvcaffe_batch_norm": (
        "BatchNorm",
        "batch_norm_param { scale_bias: true eps: 0.1 }",
        [IMAGE],
        lambda x, mean, variance, _, w, b: oracles.normalized(x, 0.1, w, b, mean, variance),
    ),
    "nearest": (
        "Upsample",
        "upsample_param { scale: 3 }",
        [IMAGE],
        lambda x: F.interpolate(x, scale_factor=3),
    ),
    "unpool": (
        "Upsample",
        "upsample_param { scale: 2 }",
        [(2, 3, 2, 2), MASK],
        lambda x, mask: F.max_unpool2d(x, mask.long(), 2),
    ),
    "unpool_to_a_size": (
        "Upsample",
        "upsample_param { scale: 2 upsample_h: 4 upsample_w: 5 }",
        [(2, 3, 2, 2), MASK],
        lambda x, mask: F.max_unpool2d(x, mask.long(), 2, output_size=(4, 5)),
    ),
    "roi": (
        "ROIPooling",
        "roi_pooling_param { pooled_h: 2 pooled_w: 3 spatial_scale: 0.5 }",
        [IMAGE, REGIONS],
        lambda x, regions: oracles.roi_pooled(x, regions, (2, 3), 0.5),
    ),
    "psroi": (
        "PSROIPooling",
        "psroi_pooling_param { output_dim: 2 group_size: 2 spatial_scale: 0.5 }",
        [IMAGE, REGIONS],
        lambda x, regions: oracles.psroi_pooled(x, regions, 2, 2, 0.5),
    ),
    "smooth_l1": ("SmoothL1Loss", "", [IMAGE] * 2, oracles.smooth_l1),
    "smooth_l1_inside": ("SmoothL1Loss", "", [IMAGE] * 3, oracles.smooth_l1),
    "smooth_l1_both": (
        "SmoothL1Loss",
        "smooth_l1_loss_param { sigma: 3 }",
        [IMAGE] * 4,
        lambda *bottoms: oracles.smooth_l1(*bottoms, sigma=3),
    ),
    "center": (  # Its centres' gradient is no derivative, and has a test of its own.
        "CenterLoss",
        "center_loss_param { num_output: 3 } param { lr_mult: 0 }",
        [(4, 5), LABELS],
        lambda x, labels, centres: (x - centres[labels]).square().sum() / 8,
    ),
}
EVERY_CASE = pytest.mark.parametrize("name", CASES)


def case(name, dtype=torch.float32, device="cpu"):
    """The layer with random blobs, its bottoms, and its oracle."""
    kind, fields, given, oracle = CASES[name]
    bottoms = [
        torch.randn(b).to(device, dtype).requires_grad_() if isinstance(b, tuple) else b.to(device)
        for b in given
    ]
    op = CaffeOp(f'type: "{kind}" {fields}', len(bottoms)).to(device, dtype).eval()
    for blob in op.build(*(bottom.shape for bottom in bottoms)).blobs:
        blob.detach().uniform_(0.5, 1.5)
    return op, bottoms, oracle


@EVERY_CASE
def test_tops_and_gradients_follow_the_definition(name, device):
    op, bottoms, oracle = case(name, torch.float64, device)
    tops = op(*bottoms).cpu(), oracle(*[tensor.cpu() for tensor in (*bottoms, *op.blobs)])
    torch.testing.assert_close(*tops)
    assert op.infer_shapes(*(bottom.shape for bottom in bottoms)).tops == [tops[1].shape]
    free = [tensor for tensor in (*bottoms, *op.blobs) if tensor.requires_grad]
    weights = torch.randn_like(tops[1])
    torch.testing.assert_close(*(torch.autograd.grad(top, free, weights) for top in tops))


@EVERY_CASE
def test_gradcheck(name):
    op, bottoms, _ = case(name, torch.float64)
    blobs = dict(op.named_parameters())

    def top(*tensors):
        given = dict(zip(blobs, tensors[len(bottoms) :], strict=True))
        return functional_call(op, given, tensors[: len(bottoms)])

    assert torch.autograd.gradcheck(top, [*bottoms, *blobs.values()], fast_mode=True)


@EVERY_CASE
def test_other_types_layouts_and_copies(name):
    op, bottoms, _ = case(name)
    expected = op(*bottoms)
    turned = [b.transpose(0, -1).contiguous().transpose(0, -1) for b in bottoms]
    assert_close(pickle.loads(pickle.dumps(op))(*turned), expected)
    unbuilt = CaffeOp(op.prototxt, len(bottoms)).eval()
    unbuilt.load_state_dict(op.state_dict())
    assert torch.equal(unbuilt(*bottoms), expected)
    half = copy.deepcopy(op).half()(*[b.half() if b.requires_grad else b for b in bottoms])
    assert half.dtype == torch.float16
    assert_close(half.float(), expected, 4e-3)
    assert op.to("meta")(*[bottom.to("meta") for bottom in bottoms]).shape == expected.shape


@pytest.mark.slow
@pytest.mark.compiles
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@EVERY_CASE
def test_a_layer_compiles_exports_and_traces(name):
    op, bottoms, _ = case(name)
    torch.compiler.reset()
    for traced in (
        torch.export.export(op, tuple(bottoms)).module(),
        torch.compile(op, fullgraph=True, backend="aot_eager"),
        torch.jit.trace(op, tuple(bottoms)),
    ):
        others = [b.flip(0) for b in bottoms]
        assert_close(traced(*others), op(*others))


@pytest.mark.parametrize(
    "name", ["depthwise", "shuffle", "reorg", "nvcaffe_batch_norm", "roi", "psroi"]
)
def test_opencv_agrees(name, tmp_path):
    op, bottoms, _ = case(name)
    given = {f"x{index}": bottom.detach() for index, bottom in enumerate(bottoms)}
    text = inputs(**{key: x.shape for key, x in given.items()})
    text += layer(CASES[name][0], " ".join(given), "y", CASES[name][1])
    net = CaffeNet(text)
    net.layers["y"] = op
    assert_close(op(*bottoms), opencv_outputs(text, net, given, tmp_path)["y"])


@pytest.mark.slow
@pytest.mark.compiles
def test_a_net_of_them_exports_to_onnx(tmp_path):
    text = inputs(x=IMAGE)
    names = ["depthwise", "shuffle", "crop_center", "reorg", "nearest", "segnet_bn", "pspnet_bn"]
    for name in [*names, "nvcaffe_batch_norm"]:
        text += layer(CASES[name][0], "x", name, CASES[name][1])
    text += layer("Pooling", "x", "pooled mask", "pooling_param { kernel_size: 2 stride: 2 }")
    net, x = CaffeNet(text + layer("Upsample", "pooled mask", "unpooled")), torch.randn(IMAGE)
    for blob in net.state_dict().values():
        blob.uniform_(0.5, 1.5)
    run = onnx_runner(net, (x,), tmp_path / "net.onnx")
    for actual, expected in zip(run(-x), net(-x).values(), strict=True):
        assert_close(actual, expected)


def test_small_right_values():
    def flat(text, *bottoms, tops=1):
        return CaffeOp(text, len(bottoms), None, tops)(*bottoms)

    four, box = torch.arange(4.0), torch.tensor([[0, 0, 0, 3, 3]])
    shuffle = 'type: "ShuffleChannel" shuffle_channel_param { group: 2 }'
    assert flat(shuffle, four.view(1, 4, 1, 1)).flatten().tolist() == [0, 2, 1, 3]
    roi = 'type: "ROIPooling" roi_pooling_param { pooled_h: 2 pooled_w: 2 }'
    assert flat(roi, torch.arange(16.0).view(1, 1, 4, 4), box).flatten().tolist() == [5, 7, 13, 15]
    pool = 'type: "Pooling" pooling_param { kernel_size: 2 stride: 2 }'
    pooled = flat(pool, four.view(1, 1, 2, 2), tops=2)
    assert flat('type: "Upsample"', *pooled).flatten().tolist() == [0, 0, 0, 3]
    odd = flat(pool, torch.arange(6.0).view(1, 1, 3, 2), tops=2)
    unpool = 'type: "Upsample" upsample_param { pad_out_h: true }'
    assert flat(unpool, *odd).tolist() == [[[[0, 0], [0, 3], [0, 5]]]]
    indicator = "continuation_indicator_param { time_step: 3 batch_size: 2 }"
    cont = CaffeOp(f'type: "ContinuationIndicator" {indicator}').double()()
    assert (cont.tolist(), cont.dtype) == ([[0, 0], [1, 1], [1, 1]], torch.float64)


@pytest.mark.parametrize(
    ("kind", "fields", "bottoms", "cause"),
    [
        ("BN", "", [IMAGE], "SegNet's.*or PSPNet's"),
        ("BN", "bn_param { bn_mode: LEARN frozen: true }", [IMAGE], r"has \['bn_mode', 'frozen'\]"),
        ("BN", "bn_param { var_eps: 1 }", [IMAGE], "unknown field 'var_eps'"),
        ("BN", "bn_param { bn_mode: LEARN }", [(2, 0, 3, 3)], "no channels"),
        ("BN", "bn_param { frozen: true }", [(2, 0, 3, 3)], "no channels"),
        ("BatchNorm", "batch_norm_param { scale_bias: true }", [(2, 0, 3, 3)], "no channels"),
        ("CenterLoss", "center_loss_param { num_output: 3 axis: 2 }", [IMAGE, (2,)], "at most 1"),
        ("Interp", "interp_param { zoom_factor: 2 pad_end: 1 }", [IMAGE], "at most 0"),
        ("Upsample", "", [IMAGE], "without a mask.*takes scale"),
        ("Upsample", "upsample_param { scale: 2 upsample_h: 3 }", [IMAGE], "without a mask"),
        ("Upsample", "upsample_param { upsample_h: 3 }", [IMAGE] * 2, "needs both"),
        ("Upsample", "", [IMAGE, (2, 8, 4, 5)], "bottoms of one shape"),
        ("DepthwiseConvolution", conv(8, 1), [IMAGE], "needs group: 8"),
        ("ShuffleChannel", "shuffle_channel_param { group: 3 }", [IMAGE], "must divide the 8"),
        ("Axpy", "", [(2, 1), IMAGE, IMAGE], r"first bottom of shape \(2, 8\)"),
        ("Axpy", "", [(2, 8), IMAGE, (2, 8, 1, 1)], "bottoms of one shape"),
        ("CropCenter", "crop_center_param { crop_size: [0, 0, 2, 0] }", [IMAGE], "leaves nothing"),
        ("CropCenter", "crop_center_param { crop_size: 1 }", [IMAGE], "needs 1 axes"),
        ("Reorg", "reorg_param { stride: 2 }", [(1, 4, 3, 2)], "must divide"),
        ("Reorg", "reorg_param { stride: 2 }", [(1, 6, 2, 2)], "must divide"),
        ("Convolution", f"convolution_param {{ {shapes(kernel=[1])} }}", [IMAGE], "unknown field"),
        (*nd_pooling("AVE", VOLUME, kernel=[2] * 3, stride=[2] * 3)[:3], "overhangs"),
        (*nd_pooling("MAX", VOLUME, kernel=[2] * 3, stride=[2])[:3], "axes alike"),
        (*nd_pooling("MAX", VOLUME, kernel=[9999] * 3, pad=[9998] * 3)[:3], "too small"),
        (*CASES["roi"][:2], [IMAGE, (3, 4)], r"regions of shape \(R, 5\)"),
        (*CASES["psroi"][:2], [(1, 9, 4, 4), (3, 5)], "needs 8 channels, got 9"),
        ("Proposal", "", [(1, 24, 2, 2), (1, 48, 2, 2), (1, 3)], "its 9 anchors need"),
        ("Proposal", "", [(1, 18, 2, 2), (1, 36, 2, 2), (1, 2)], "third bottom"),
        ("SmoothL1Loss", "loss_param { normalize: true }", [IMAGE] * 2, "R-FCN's applies it"),
        ("SmoothL1Loss", "", [IMAGE, IMAGE, (2, 8)], "384 targets"),
    ],
)
def test_what_is_unclear_or_does_not_fit(kind, fields, bottoms, cause):
    with pytest.raises(CaffeError, match=cause):
        CaffeOp(f'type: "{kind}" {fields}', len(bottoms))(*map(torch.zeros, bottoms))


@pytest.mark.parametrize("name", ["unpool", "roi", "psroi", "center"])
@pytest.mark.parametrize("shift", [-1, 99])
def test_an_index_out_of_range(name, shift):
    op, (x, indices), _ = case(name)
    with pytest.raises(IndexError, match="is out of range"):
        op(x, indices - indices.min(0).values + shift)


def test_roi_pooling_rounds_its_bins_as_the_fork_does():
    """In float32, 7 * (height / 7) exceeds some heights, and the last bin gains a row."""
    x, fields = torch.arange(130.0).view(1, 1, -1, 1), "pooled_h: 7 pooled_w: 1"
    regions = torch.tensor([[0.0, 0, 0, 0, last] for last in range(128)])
    top = CaffeOp(f'type: "ROIPooling" roi_pooling_param {{ {fields} }}', 2)(x, regions)
    assert torch.equal(top, oracles.roi_pooled(x, regions, (7, 1), 1))
    assert (top[:, 0, -1, 0] > regions[:, 4]).any()


def test_a_tie_in_a_region_sends_its_gradient_to_the_first():
    x = torch.ones(1, 1, 2, 4, requires_grad=True)
    op = CaffeOp('type: "ROIPooling" roi_pooling_param { pooled_h: 1 pooled_w: 2 }', 2)
    op(x, torch.tensor([[0, 0, 0, 3, 1]])).sum().backward()
    assert x.grad.flatten().tolist() == [1, 0, 1, 0, 0, 0, 0, 0]


def stored(path, blobs):
    path.write_bytes(wire.stored_layer("y", [wire.blob(blob) for blob in blobs]))
    return path


@pytest.mark.parametrize("shape", [(1, 8, 1, 1), (8,)])
@pytest.mark.parametrize("count", [2, 4])
def test_a_bn_without_fields_is_told_by_its_stored_blobs(count, shape, tmp_path):
    blobs, x = list(torch.rand(count, *shape)), torch.randn(IMAGE)
    text, path = inputs(x=IMAGE) + layer("BN", "x", "y"), stored(tmp_path / "weights", blobs)
    net = pickle.loads(pickle.dumps(CaffeNet(text, path)))
    assert_close(net(x)["y"], oracles.normalized(x, 1e-9 if count == 2 else 1e-5, *blobs))
    other = "bn_param { frozen: true }" if count == 2 else "bn_param { bn_mode: LEARN }"
    with pytest.raises(CaffeError, match=f"has {count} blob.*takes {6 - count}"):
        CaffeNet(inputs(x=IMAGE) + layer("BN", "x", "y", other), path)


@pytest.mark.parametrize("channels", [1, 8])
@pytest.mark.parametrize("is_older", [False, True])
def test_nvcaffes_two_orders_of_blobs(is_older, channels, tmp_path):
    weight, bias, mean, variance = torch.rand(4, channels)
    blobs = [mean, variance, torch.tensor([7.0]), weight, bias]
    blobs = [blob.view(1, -1, 1, 1) for blob in blobs[3:] + blobs[:3]] if is_older else blobs
    x = torch.randn(2, channels, 3, 3)
    text = inputs(x=x.shape) + layer("BatchNorm", "x", "y", "batch_norm_param { bias_filler {} }")
    text += layer("Scale", "y", "y", "scale_param { bias_term: true filler { value: 2 } }", "s")
    with pytest.warns(UserWarning, match="no weights for"):
        net = CaffeNet(text, stored(tmp_path / "weights", blobs))
    net.save_caffemodel(tmp_path / "again")
    expected = 2 * oracles.normalized(x, 1e-5, weight, bias, mean, variance)
    assert_close(CaffeNet(text, tmp_path / "again")(x)["y"], expected)


@pytest.mark.parametrize(
    ("text", "first_share"),
    [
        ('type: "BN" bn_param { momentum: 0.75 slope_filler { value: 1 } }', 0.25),
        ('type: "BatchNorm" batch_norm_param { moving_average_fraction: 0.75 scale_bias: 1 }', 1),
    ],
)
def test_moving_averages_in_training(text, first_share):
    op, (first, second) = CaffeOp(text), torch.randn(2, *IMAGE) + 1
    assert_close(op(first), oracles.normalized(first, 1e-5, torch.ones(8), torch.zeros(8)))
    op(second).sum().backward()
    assert [name for name, _ in op.named_parameters()] == ["weight", "bias"]
    measures = (lambda x: x.mean((0, 2, 3)), lambda x: x.var((0, 2, 3), correction=0))
    for average, measure in zip(op.buffers(), measures, strict=False):
        assert_close(average.view(8), 0.75 * first_share * measure(first) + 0.25 * measure(second))


def test_nvcaffes_weight_and_bias_learn_whatever_the_text_says():
    fields = "batch_norm_param { scale_bias: true }" + " param { lr_mult: 0 decay_mult: 0 }" * 5
    net = CaffeNet(inputs(x=IMAGE) + layer("BatchNorm", "x", "y", fields))
    (group,) = net.param_groups(lr=0.1, weight_decay=0.5)
    assert (len(group["params"]), group["lr"], group["weight_decay"]) == (2, 0.1, 0.5)


def test_a_frozen_bn_neither_learns_nor_averages():
    op = CaffeOp('type: "BN" bn_param { frozen: true slope_filler { value: 2 } }')
    x = torch.randn(IMAGE)
    assert_close(op(x), 2 * x)
    assert not op(x).requires_grad
    assert (op.mean.sum(), op.variance.sum()) == (0, 8)


def test_bayesian_segnets_dropout_samples_at_test_time():
    op = CaffeOp('type: "Dropout" dropout_param { sample_weights_test: true }').eval()
    assert op(torch.ones(99)).unique().tolist() == [0, 2]


@pytest.mark.parametrize("weight", [1, 0.008])
def test_centres_get_the_papers_update(weight):
    fields = (
        f"center_loss_param {{ num_output: 3 center_filler {{ value: 1 }} }} loss_weight: {weight}"
    )
    net = CaffeNet(inputs(x=(4, 5), label=(4,)) + layer("CenterLoss", "x label", "y", fields))
    criterion, x = CaffeLoss(f'type: "CenterLoss" {fields}'), torch.randn(4, 5)
    net.total_loss(net(x, LABELS)).backward()
    criterion(x, LABELS).backward()
    updates = [(1 - x[k == LABELS]).sum(0) / (1 + (k == LABELS).sum()) for k in range(3)]
    for op in (net.layers["y"], criterion.op):
        assert_close(op.centers.grad, torch.stack(updates))


def python_proposal(param_str="'feat_stride': 16", module="rpn.proposal_layer"):
    return f'python_param {{ module: "{module}" layer: "ProposalLayer" param_str: "{param_str}" }}'


def anchors_bottoms(items=1, anchors=9):
    info = torch.tensor([[200.0, 260, 1.5], [150, 300, 3]])[:items]
    grid = (8, 10)
    return torch.rand(items, 2 * anchors, *grid), torch.randn(items, 4 * anchors, *grid) / 2, info


@pytest.mark.parametrize(
    ("text", "items", "options"),
    [
        (f'type: "Python" {python_proposal()}', 1, {}),
        ('type: "Proposal"', 2, {}),
        (
            """type: "Proposal" proposal_param { ratio: [0.5, 1, 2] scale: [8, 16, 32]
            pre_nms_topn: 90 post_nms_topn: 25 nms_thresh: 0.5 min_size: 30 }""",
            2,
            {"before": 90, "after": 25, "threshold": 0.5, "min_size": 30},
        ),
    ],
)
def test_proposals_follow_the_definition(text, items, options, device):
    bottoms = [bottom.double() for bottom in anchors_bottoms(items)]
    regions, scores = CaffeOp(text, 3, 0, 2).eval()(*(b.to(device) for b in bottoms))
    expected = oracles.proposed(*bottoms, **options)
    torch.testing.assert_close(regions.cpu(), expected[:, :5])
    torch.testing.assert_close(scores.cpu(), expected[:, 5:] if items == 1 else expected[:, 5])
    assert "rpn" not in sys.modules


def test_the_python_layer_keeps_more_in_training():
    op = CaffeOp(f'type: "Python" {python_proposal()}', 3)
    bottoms = torch.rand(1, 18, 20, 20), torch.randn(1, 36, 20, 20), torch.tensor([[999, 999, 1]])
    assert len(op.eval()(*bottoms)) == 300 < len(op.train()(*bottoms))


@pytest.mark.parametrize(
    "param_str",
    [
        r"'feat_stride': 8 \n'scales': !!python/tuple [4, 8]",
        "{'feat_stride': 8, 'ratios': [0.5, 1, 2], 'scales': (4, 8)}",
    ],
)
def test_the_python_layers_param_str(param_str):
    bottoms = anchors_bottoms(anchors=6)
    native = CaffeOp('type: "Proposal" proposal_param { feat_stride: 8 scale: [4, 8] }', 3)
    python = CaffeOp(f'type: "Python" {python_proposal(param_str)}', 3).eval()
    assert torch.equal(python(*bottoms), native(*bottoms))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (python_proposal("'use_clip': 1"), "param_str of Python layer.*unknown field 'use_clip'"),
        (python_proposal("!!python/object/apply:os.getcwd []"), "unexpected character '!'"),
        (python_proposal(module="mine"), r"unknown layer type: Python mine\.ProposalLayer"),
    ],
)
def test_another_python_layer_is_refused(fields, cause):
    with pytest.raises(CaffeError, match=cause):
        CaffeOp(f'type: "Python" {fields}', 3)


def detector(pooling="roi", proposal="proposal_param { ratio: [0.5, 1, 2] scale: [8, 16, 32] }"):
    return (
        inputs(scores=(1, 18, 8, 10), offsets=(1, 36, 8, 10), info=(1, 3), x=(1, 8, 8, 10))
        + layer("Proposal", "scores offsets info", "rois", proposal)
        + layer(CASES[pooling][0], "x rois", "bins", CASES[pooling][1].replace("0.5", "0.0625"))
        + layer("InnerProduct", "bins", "fc", dense(3))
        + layer("Softmax", "fc", "prob")
    )


@pytest.mark.parametrize("pooling", ["roi", "psroi"])
def test_a_detector_without_proposals_gives_no_rows(pooling):
    net = CaffeNet(detector(pooling, "proposal_param { min_size: 999 }"))
    assert net(*anchors_bottoms(), torch.randn(1, 8, 8, 10))["prob"].shape == (0, 3)


def test_opencv_proposes_the_same(tmp_path):
    text = detector(proposal="proposal_param { ratio: [0.5, 1, 2] scale: [8, 16, 32] min_size: 0 }")
    net = CaffeNet(text, outputs=["rois"])
    given = dict(zip(net.input_shapes, anchors_bottoms(), strict=True))
    regions = net.run(given)["rois"]
    expected = opencv_outputs(
        text, CaffeNet(text), given | {"x": torch.ones(1, 8, 8, 10)}, tmp_path, ["rois"]
    )
    assert len(regions) > 50
    assert_close(regions, expected["rois"][: len(regions)])
    assert not expected["rois"][len(regions) :].any()


@pytest.mark.slow
@pytest.mark.compiles
@pytest.mark.parametrize("pooling", ["roi", "psroi"])
def test_a_detector_compiles_and_exports(pooling):
    torch.compiler.reset()
    net = CaffeNet(detector(pooling))
    first, second = ((*anchors_bottoms(), torch.randn(1, 8, 8, 10)) for _ in range(2))
    compiled = torch.compile(net, fullgraph=True, backend="aot_eager")
    for traced in (compiled, torch.export.export(net, first).module()):
        for given in (first, second):
            assert_close(*(run(*given)["prob"] for run in (traced, net)))
