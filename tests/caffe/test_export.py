"""Whole nets under torch.compile, torch.export and ONNX, also at sizes they were not traced at."""

import pytest
import torch
from torch.export import Dim

from tests.caffe.golden import assert_close, conv, dense, inputs, layer, layer_case
from tests.caffe.test_detection import SSD
from torchops.caffe import CaffeError, CaffeLoss, CaffeNet, CaffeOp

pytestmark = [pytest.mark.compiles, pytest.mark.slow]

TRUNK = (
    inputs(data=(2, 3, 20, 20))
    + layer("Convolution", "data", "a", conv(4, 3, "pad: 1 stride: 2"), "conv/1.a")
    + layer("BatchNorm", "a", "a", name="bn-1")
    + layer("Scale", "a", "a", 'scale_param { bias_term: true filler { type: "uniform" } }', "2nd")
    + layer("ReLU", "a", "a", name="train")
    + layer("LRN", "a", "n", "lrn_param { local_size: 3 }")
    + layer("Pooling", "n", "p", "pooling_param { kernel_size: 3 stride: 2 }")
    + layer("Convolution", "p", "b", conv(4, 3, "pad: 1"))
    + layer("Eltwise", "p b", "sum")
    + layer("Concat", "sum p", "both")
    + layer("Dropout", "both", "both", name="drop")
)
CLASSIFIER = (
    TRUNK
    + layer("Pooling", "both", "mean", "pooling_param { pool: AVE global_pooling: true }")
    + layer("InnerProduct", "mean", "fc", dense(5))
    + layer("Softmax", "fc", "prob")
)
SEGMENTER = (
    TRUNK
    + layer("Deconvolution", "both", "up", conv(3, 12, "stride: 4"))
    + layer("Crop", "up data", "score", "crop_param { offset: 2 }")
    + layer("Softmax", "score", "prob")
)
NETS = pytest.mark.parametrize("text", [CLASSIFIER, SEGMENTER], ids=["classifier", "segmenter"])
SHAPES = [(2, 3, 20, 20), (3, 3, 33, 26), (4, 3, 22, 41)]
DYNAMIC = ({0: Dim.DYNAMIC, 2: Dim.DYNAMIC, 3: Dim.DYNAMIC},)


def calibrated(text):
    net = CaffeNet(text).train()
    net(torch.randn(SHAPES[0]))
    return net.eval()


def onnx_runner(module, arguments, path, **options):
    pytest.importorskip("onnxscript")
    runtime = pytest.importorskip("onnxruntime")
    torch.onnx.export(module, arguments, path, **options)
    session = runtime.InferenceSession(path)

    def run(*tensors):
        feeds = {i.name: t.numpy() for i, t in zip(session.get_inputs(), tensors, strict=False)}
        return [torch.tensor(result) for result in session.run(None, feeds)]

    return run


@pytest.mark.parametrize(
    ("text", "training"), [(CLASSIFIER, False), (SEGMENTER, True)], ids=["test", "train"]
)
def test_compile_gives_the_same_results_and_gradients(text, training):
    torch.compiler.reset()
    net = calibrated(text).train(training)
    net.layers["drop"].eval()
    compiled = torch.compile(net, fullgraph=True, backend="aot_eager")
    for shape in SHAPES:
        x = torch.randn(shape)
        results = [run(data=x)["prob"] for run in (compiled, net)]
        assert_close(*results)
        weight = net.params["conv/1.a"][0]
        assert_close(*(torch.autograd.grad(prob[:, 0].sum(), weight)[0] for prob in results), 1e-3)


def test_inductor_compiles_a_net():
    torch.compiler.reset()
    net, x = calibrated(CLASSIFIER), torch.randn(SHAPES[0])
    with torch.no_grad():
        assert_close(torch.compile(net, fullgraph=True)(x)["prob"], net(x)["prob"])


def test_an_unbuilt_layer_builds_under_compile_but_not_under_export():
    torch.compiler.reset()
    op, x = CaffeOp(f'type: "InnerProduct" {dense(2)}'), torch.randn(3, 4)
    with pytest.raises(ValueError, match="uninitialized parameter"):
        torch.export.export(op, (x,))
    with pytest.raises(RuntimeError, match="must be built"):
        torch.export.export(CaffeOp('type: "BatchNorm"'), (x,))
    early = list(op.parameters())
    assert_close(torch.compile(op, backend="eager")(x), x @ early[0].T + early[1])


@NETS
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_takes_other_sizes(text, strict, tmp_path):
    net = calibrated(text)
    program = torch.export.export(
        net, (torch.randn(SHAPES[0]),), dynamic_shapes=DYNAMIC, strict=strict
    )
    assert "torchops" not in program.graph_module.code
    torch.export.save(program, tmp_path / "net.pt2")
    exported = torch.export.load(tmp_path / "net.pt2").module()
    for x in map(torch.randn, SHAPES):
        assert_close(exported(x)["prob"], net(x)["prob"])


@NETS
@pytest.mark.parametrize("dynamo", [True, False])
def test_onnxruntime_gives_the_same_results(text, dynamo, tmp_path):
    net = calibrated(text)
    sizes = {"dynamic_shapes": DYNAMIC} if dynamo else {"dynamic_axes": {"data": [0, 2, 3]}}
    arguments = (torch.randn(SHAPES[0]),)
    run = onnx_runner(
        net, arguments, tmp_path / "n.onnx", dynamo=dynamo, input_names=["data"], **sizes
    )
    for x in map(torch.randn, SHAPES):
        assert_close(run(x)[0], net(x)["prob"])


@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_keeps_caffes_pooling(dynamo, tmp_path):
    windows = [(3, 2, 0), (3, 2, 1), (2, 2, 1), (3, 1, 1), (3, 2, 2), (1, 2, 0), (4, 3, 1)]
    text = inputs(data=(1, 2, 8, 9))
    for method in ("MAX", "AVE"):
        for kernel, stride, pad in windows:
            fields = f"pool: {method} kernel_size: {kernel} stride: {stride} pad: {pad}"
            top = f"{method}{kernel}{stride}{pad}"
            text += layer("Pooling", "data", top, f"pooling_param {{ {fields} }}")
    net, x = CaffeNet(text), torch.randn(1, 2, 8, 9)
    run = onnx_runner(net, (x,), tmp_path / "n.onnx", dynamo=dynamo)
    for actual, expected in zip(run(x), net(x).values(), strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("dynamo", [True, False])
def test_in_onnx_windows_follow_the_bottoms_size(dynamo, tmp_path):
    text = (
        inputs(data=SHAPES[0])
        + layer("SPP", "data", "a", "spp_param { pyramid_height: 3 }")
        + layer("SPP", "data", "b", "spp_param { pyramid_height: 2 pool: AVE }")
        + layer("Pooling", "data", "c mask", "pooling_param { global_pooling: true }")
        + layer("Pooling", "data", "d", "pooling_param { global_pooling: true pool: STOCHASTIC }")
        + layer("Pooling", "data", "e where", "pooling_param { kernel_size: 3 stride: 2 pad: 1 }")
        + layer("Pooling", "data", "f", "pooling_param { kernel_size: 3 pool: STOCHASTIC }")
        + layer("Im2col", "data", "g", conv(1, 3, "stride: 2 pad: 1"))
    )
    net, x = CaffeNet(text), torch.rand(SHAPES[0])
    sizes = {"dynamic_shapes": DYNAMIC} if dynamo else {"dynamic_axes": {"data": [0, 2, 3]}}
    run = onnx_runner(net, (x,), tmp_path / "n.onnx", dynamo=dynamo, input_names=["data"], **sizes)
    for x in map(torch.rand, SHAPES):
        for actual, expected in zip(run(x), net(x).values(), strict=True):
            assert_close(actual, expected)


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize("axes", [0, 4])
def test_the_older_exporter_sums_a_deconvolutions_overlaps(axes, is_dynamic, tmp_path):
    x = torch.randn(2, 2, *[3] * axes)
    fields = conv(4, 3, "stride: 2 pad: 1 group: 2")
    net = CaffeNet(inputs(data=x.shape) + layer("Deconvolution", "data", "up", fields))
    sizes = {"dynamic_axes": {"data": [0, *range(2, 2 + axes)]}} if is_dynamic else {}
    run = onnx_runner(net, (x,), tmp_path / "n.onnx", dynamo=False, input_names=["data"], **sizes)
    x = torch.randn(3, 2, *(4, 3, 5, 2)[:axes]) if is_dynamic else -x
    assert_close(run(x)[0], net(x)["up"])


def test_the_older_exporter_takes_a_batch_norm_whose_channels_it_cannot_infer(tmp_path):
    text = inputs(data=(2, 4, 3, 3)) + layer("Slice", "data", "a b") + layer("BatchNorm", "a", "bn")
    net, x = CaffeNet(text, phase="train"), torch.randn(2, 4, 3, 3)
    net(x)
    options = {"dynamo": False, "input_names": ["data"], "dynamic_axes": {"data": [0, 2, 3]}}
    run = onnx_runner(net.eval(), (x,), tmp_path / "n.onnx", **options)
    assert_close(run(x)[1], net(x)["bn"])


@pytest.mark.parametrize(
    "name", ["argmax_topk_ties", "priorbox", "lstm", "softmaxloss_ignore_valid"]
)
def test_onnx_keeps_a_layers_results(name, tmp_path):
    case, op, bottoms = layer_case(name)
    bottoms = tuple(bottom.detach() for bottom in bottoms)
    run = onnx_runner(op.eval(), bottoms, tmp_path / "n.onnx")
    for actual, expected in zip(run(*bottoms), case.numbered("top"), strict=True):
        assert_close(actual, expected)


def test_a_detector_compiles_and_exports():
    torch.compiler.reset()
    net, x = CaffeNet(SSD), torch.randn(2, 3, 32, 32)
    compiled = torch.compile(net, fullgraph=True, backend="aot_eager")
    for traced in (compiled, torch.export.export(net, (x,)).module()):
        for image in (x, x / 2):
            assert_close(traced(image)["detections"], net(image)["detections"])


def test_a_loss_compiles_with_its_scale():
    torch.compiler.reset()
    criterion = CaffeLoss('type: "EuclideanLoss"', grad_scale=3)
    x = torch.ones(1, 2, requires_grad=True)
    loss = torch.compile(criterion, fullgraph=True, backend="aot_eager")(x, torch.zeros(1, 2))
    loss.backward()
    assert (loss.item(), x.grad.tolist()) == (1, [[3, 3]])


@pytest.mark.parametrize(
    ("text", "built", "called"),
    [
        ('type: "Scale"', [(2, 3)], [(2, 1)]),
        ('type: "Bias"', [(2, 3), (3,)], [(2, 3), (1,)]),
        ('type: "PReLU"', [(2, 1)], [(2, 3)]),
        ('type: "Normalize" norm_param { channel_shared: false }', [(2, 3)], [(2, 1)]),
        ('type: "Eltwise"', [(2, 3), (2, 3)], [(2, 3), (2, 1)]),
        ('type: "HingeLoss"', [(2, 3), (2,)], [(2, 3), (1,)]),
        ('type: "MultinomialLogisticLoss"', [(2, 3), (2,)], [(2, 3), (1,)]),
        ('type: "ContrastiveLoss"', [(2, 3), (2, 3), (2,)], [(2, 3), (1, 3), (2,)]),
        ('type: "ContrastiveLoss"', [(2, 3), (2, 3), (2,)], [(2, 3), (2, 3), (1,)]),
    ],
)
def test_a_traced_layer_does_not_broadcast_bottoms_that_do_not_fit(text, built, called):
    op = CaffeOp(text, len(built)).build(*built)
    with pytest.raises((CaffeError, RuntimeError), match=r"do not fit|shape .* is invalid"):
        torch.export.export(op, tuple(map(torch.ones, called)))


@pytest.mark.parametrize("label", [-1, 3])
@pytest.mark.parametrize(("kind", "more"), [("HingeLoss", []), ("InfogainLoss", [torch.eye(3)])])
def test_a_traced_loss_refuses_a_label_out_of_range(kind, more, label):
    op, scores = CaffeOp(f'type: "{kind}"', 2 + len(more)), torch.randn(2, 3)
    exported = torch.export.export(op, (scores, torch.tensor([0, 1]), *more)).module()
    with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        exported(scores, torch.tensor([0, label]), *more)


def test_far_reaching_windows_compile_and_export(tmp_path):
    torch.compiler.reset()
    text = (
        inputs(data=(2, 3, 8, 8))
        + layer("Pooling", "data", "a mask", "pooling_param { kernel_size: 2 stride: 6000 }")
        + layer("Convolution", "data", "b", conv(2, 3, "pad: 6000 stride: 6000"))
        + layer("Deconvolution", "data", "c", conv(2, 3, "pad: 6000 dilation: 6000"))
    )
    net, x = CaffeNet(text), torch.randn(2, 3, 8, 8)
    torch.testing.assert_close(torch.compile(net, fullgraph=True, backend="eager")(x), net(x))
    run = onnx_runner(net, (x,), tmp_path / "n.onnx")
    for actual, expected in zip(run(x), net(x).values(), strict=True):
        assert_close(actual, expected)
