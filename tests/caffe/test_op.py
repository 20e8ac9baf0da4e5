"""CaffeOp's counts, building and state, CaffeLoss, and what real Caffe's records leave out."""

import copy
import math
import pickle

import pytest
import torch
from torch.nn import functional as F

import torchops
from tests.caffe import wire
from tests.caffe.golden import assert_close, conv, dense, inputs, layer
from torchops.caffe import CaffeError, CaffeLoss, CaffeOp, load

DENSE = f'type: "InnerProduct" {dense(2)}'


def test_counts_come_from_the_text_or_the_arguments():
    x = torch.arange(4.0).view(1, 4)
    assert [top.tolist() for top in CaffeOp('type: "Slice"', num_out=2)(x)] == [[[0, 1]], [[2, 3]]]
    assert torch.equal(CaffeOp('layer{type:"Eltwise"}', 3, 0, 1)(x, x, x), 3 * x)
    assert CaffeOp('type: "Silence"')(x) == ()


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ((layer("ReLU", "a", "b"), 2), CaffeError, "num_data is 2, but the text has 1"),
        ((layer("ReLU", "a", "b"), None, None, 2), CaffeError, "num_out is 2"),
        ((DENSE, 1, 1), CaffeError, "num_weight is 1, but it has 2"),
        (('type: "Eltwise"',), CaffeError, "at least 2 bottom"),
        ((layer("ReLU", "a", "b") * 2,), CaffeError, "a single layer"),
        (('type: "Data"',), CaffeError, "computes nothing"),
        ((f'type: "Convolution" {conv(3, 1, "group: 2")}',), CaffeError, "divide num_output, 3"),
        ((f'type: "Im2col" {conv(1, [1, 1], "pad: [0, 0, 0]")}',), CaffeError, r"axes: \[2, 3\]"),
        (
            ('type: "DummyData" dummy_data_param { shape { dim: [99999, 99999] } }',),
            CaffeError,
            "over the limit",
        ),
        ((DENSE, -1), ValueError, "num_data must not be negative"),
        ((DENSE, 1.0), TypeError, "num_data must be an integer"),
        ((b"type",), TypeError, "prototxt must be a layer's text"),
    ],
)
def test_mistakes_in_the_constructor(arguments, error, cause):
    with pytest.raises(error, match=cause):
        CaffeOp(*arguments)


def test_mistakes_in_a_call():
    op, x = CaffeOp(DENSE), torch.ones(1, 3)
    op(x)
    with pytest.raises(CaffeError, match=r"need blobs of shape \[\(2, 4\), \(2,\)\]"):
        op(torch.ones(1, 4))
    with pytest.raises(CaffeError, match=r"takes 1 bottom\(s\), got 2"):
        op(x, x)
    with pytest.raises(TypeError, match=r"float32, got torch\.float64"):
        op(x.double())
    with pytest.raises(TypeError, match="bottom 0 of InnerProduct layer must be a torch"):
        op([1.0])
    with pytest.raises(TypeError, match="sequence of integers, got a Tensor"):
        op.build(x)
    with pytest.raises(CaffeError, match="a bottom is empty"):
        CaffeOp('type: "Interp"', 2)(torch.ones(1, 1, 2, 2), torch.ones(1, 1, 0, 2))
    for text in ('type: "LRN"', 'type: "Interp" interp_param { zoom_factor: 2 }'):
        with pytest.raises(CaffeError, match="bottom is empty"):
            CaffeOp(text)(torch.ones(1, 0, 2, 2))
    with pytest.raises(CaffeError, match="bottoms of one shape"):
        CaffeOp('type: "Eltwise"', 2)(x, x[:, :1])
    with pytest.raises(TypeError, match=r"bottom 2 of RNN.*float32, got torch\.float64"):
        CaffeOp('type: "RNN" recurrent_param { num_output: 1 }', 3)(x, x.double(), x.T.double())


@pytest.mark.parametrize("label", [3, -1, -100, math.nan])
@pytest.mark.parametrize(
    "kind", ["SoftmaxWithLoss", "HingeLoss", "MultinomialLogisticLoss", "Accuracy", "BatchReindex"]
)
def test_a_label_out_of_range(kind, label):
    with pytest.raises(IndexError, match=rf"{kind} layer: \w+ {label} is out of range for 3$"):
        CaffeOp(f'type: "{kind}"', 2)(torch.ones(3, 3), torch.tensor([0.0, 1, label]))


@pytest.mark.parametrize(
    ("kind", "shapes"),
    [
        ("SoftmaxWithLoss", [(0, 3), (0,)]),
        ("InfogainLoss", [(0, 3), (0,), (3, 3)]),
        ("SigmoidCrossEntropyLoss", [(0, 3), (0, 3)]),
        ("EuclideanLoss", [(0, 3), (0, 3)]),
        ("HingeLoss", [(0, 3), (0,)]),
        ("MultinomialLogisticLoss", [(0, 3), (0,)]),
        ("ContrastiveLoss", [(0, 3), (0, 3), (0,)]),
        ("Accuracy", [(0, 3), (0,)]),
    ],
)
def test_an_empty_batch_scores_zero(kind, shapes):
    assert CaffeOp(f'type: "{kind}"', len(shapes))(*map(torch.ones, shapes)) == 0


def test_integer_bottoms_count_as_floats():
    image = torch.tensor([[200, 100, 3]], dtype=torch.uint8)
    assert CaffeOp('type: "Eltwise"', 2)(image, image).tolist() == [[400, 200, 6]]
    op = CaffeOp(DENSE).double()
    assert torch.equal(op(image), op(image.double()))
    assert CaffeLoss('type: "EuclideanLoss"')(torch.zeros(1, 3), image > 50) == 1


def test_shapes_are_inferred_beyond_what_could_be_built():
    op = CaffeOp(f'type: "InnerProduct" {dense(10**6)}')
    assert op.infer_shapes((5, 10**6)) == ([(10**6, 10**6), (10**6,)], [(5, 10**6)])
    with pytest.raises(CaffeError, match="over the limit"):
        op.build((5, 10**6))
    assert op.blobs == []


@pytest.mark.parametrize("context", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_a_first_call_makes_ordinary_parameters(context):
    op = CaffeOp(DENSE)
    with context():
        op(torch.ones(1, 3) @ torch.eye(3))
    op(torch.ones(1, 3)).sum().backward()
    assert op.blobs[0] is op.weight
    assert torch.equal(op.weight.grad, torch.ones(2, 3))


def test_state_loads_into_unbuilt_layers_inside_a_model():
    def model():
        return torch.nn.Sequential(CaffeOp(DENSE), CaffeOp('type: "BatchNorm"')).eval()

    trained, x = model().train(), torch.randn(4, 3)
    trained(x)
    state = trained.state_dict()
    assert list(state) == ["0.weight", "0.bias", "1.mean_sum", "1.variance_sum", "1.count"]
    assert len(list(trained.parameters())) == 2
    fresh = model().double()
    fresh.load_state_dict(state)
    assert_close(fresh(x.double()).float(), trained.eval()(x))
    model().load_state_dict(model().state_dict())
    del state["0.bias"]
    with pytest.raises(RuntimeError, match=r'Missing key.*"0.bias"'):
        model().load_state_dict(state)
    without_first = {key: value for key, value in state.items() if key.startswith("1.")}
    assert model().load_state_dict(without_first, False).missing_keys == ["0.weight", "0.bias"]


def test_batch_norms_sums_survive_float16():
    op = CaffeOp('type: "BatchNorm"').eval()
    sums = {"mean_sum": 1e5, "variance_sum": 4e5, "count": 1e3}
    op.load_state_dict({key: torch.tensor([value]) for key, value in sums.items()})
    assert op.half()(torch.tensor([[140.0]]).half()).item() == 2


def first_weight(filler):
    fields = f"num_output: 200 kernel_size: 3 weight_filler {{ {filler} }}"
    text = f'type: "Convolution" convolution_param {{ {fields} }}'
    return CaffeOp(text).build((1, 50, 3, 3)).weight.detach()


@pytest.mark.parametrize(
    ("filler", "mean", "variance", "bound"),
    [
        ("value: 2", 2, 0, 0),
        ('type: "uniform" min: -1 max: 5', 2, 3, 3),
        ('type: "gaussian" mean: 1 std: 2', 1, 4, None),
        ('type: "gaussian" sparse: 50', 0, 50 / 200, None),
        ('type: "xavier"', 0, 1 / 450, math.sqrt(3 / 450)),
        ('type: "xavier" variance_norm: FAN_OUT', 0, 1 / 1800, math.sqrt(3 / 1800)),
        ('type: "msra" variance_norm: AVERAGE', 0, 2 / 1125, None),
        ('type: "positive_unitball"', 1 / 450, 1 / 3 / 450**2, None),
    ],
)
def test_fillers(filler, mean, variance, bound):
    weight = first_weight(filler)
    assert weight.mean().item() == pytest.approx(mean, abs=0.02 * math.sqrt(variance))
    assert weight.var().item() == pytest.approx(variance, rel=0.05)
    if bound is not None:
        assert (weight - mean).abs().max().item() == pytest.approx(bound, rel=1e-3)


def test_blobs_written_in_the_text():
    op = CaffeOp('type: "Scale" blobs { shape { dim: 2 } data: [2, 3] }')
    assert op(torch.ones(1, 2)).tolist() == [[2, 3]]
    with pytest.raises(CaffeError, match="holds 1 values"):
        CaffeOp('type: "Scale" blobs { shape { dim: 2 } data: 2 }').build((1, 2))


@pytest.mark.parametrize(
    ("fields", "kept", "tested"), [("", 4 / 3, 1), ("scale_train: false", 1, 0.75)]
)
def test_dropout(fields, kept, tested):
    op, x = (
        CaffeOp(f'type: "Dropout" dropout_param {{ dropout_ratio: 0.25 {fields} }}'),
        torch.ones(9999),
    )
    assert op(x).unique().tolist() == pytest.approx([0, kept])
    assert (op(x) == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)
    assert op.eval()(x).unique().tolist() == [tested]


def test_a_layers_own_phase_overrides_the_mode():
    assert (CaffeOp('type: "Dropout" phase: TRAIN').eval()(torch.ones(99)) == 0).any()


def test_stochastic_pooling():
    op = CaffeOp('type: "Pooling" pooling_param { pool: STOCHASTIC kernel_size: 2 stride: 2 }')
    x = torch.tensor([[0.0, 1], [3, 4]]).repeat(8000, 1, 1, 1).requires_grad_()
    drawn = op(x)
    drawn.sum().backward()
    assert torch.equal(x.grad, (x == drawn).float())
    torch.testing.assert_close(x.grad.mean(0), x[0].detach() / 8, rtol=0.1, atol=0)
    assert op.eval()(x[:1]).item() == (1 + 9 + 16) / 8


def test_an_empty_window_averages_to_zero():
    op = CaffeOp('type: "Pooling" pooling_param { pool: AVE kernel_size: 1 stride: 2 }')
    assert op(torch.ones(1, 1, 1, 2)).flatten().tolist() == [1, 0]


def test_the_forks_spellings():
    x = torch.randn(1, 2, 6, 6)
    op = CaffeOp(f'type: "Convolution" {conv(2, 2, "hole: 3 engine: CUDNN")}')
    assert_close(op(x), F.conv2d(x, *op.blobs, dilation=3))
    op = CaffeOp('type: "Pooling" pooling_param { kernel_size: 3 stride: 2 ceil_mode: false }')
    assert torch.equal(op(x), F.max_pool2d(x, 3, 2))
    assert CaffeOp('type: "Interp"', 2)(x, torch.ones(1, 1, 3, 8)).shape == (1, 2, 3, 8)
    op = CaffeOp('type: "Interp" interp_param { height: 0 width: 0 zoom_factor: 2 }')
    assert op(x).shape == (1, 2, 11, 11)
    op = CaffeOp("type: SOFTMAX_LOSS softmaxloss_param { ignore_label: 7 ignore_label: 9 }", 2)
    scores = torch.randn(3, 4)
    assert_close(op(scores, torch.tensor([7, 2, 9])), -scores[1].log_softmax(0)[2])


def test_a_sequence_goes_on_across_calls():
    op = CaffeOp('type: "LSTM" recurrent_param { num_output: 1 weight_filler { value: 0.5 } }', 2)
    tops = [op(torch.ones(1, 1, 1), torch.full((1, 1), cont)).item() for cont in (0, 1, 1, 0)]
    assert tops == pytest.approx([0.1742697, 0.3090589, 0.4071907, 0.1742697])  # Caffe 1.0's


def test_a_sequence_goes_on_in_a_copy_and_under_a_transform():
    op = CaffeOp('type: "LSTM" recurrent_param { num_output: 1 weight_filler { value: 0.5 } }', 2)
    x, cont = torch.ones(1, 1, 1), torch.ones(1, 1)
    op(x, 0 * cont)
    tops = [other(x, cont) for other in (copy.deepcopy(op), pickle.loads(pickle.dumps(op)))]
    tops.append(torch.func.vjp(lambda x: op(x, cont), x)[0])
    assert [top.item() for top in tops] == pytest.approx([0.3090589] * 3)  # Caffe 1.0's


def test_softmax_losss_second_top_is_the_probabilities():
    scores = torch.randn(2, 3, 4)
    _, probabilities = CaffeOp('type: "SoftmaxWithLoss"', 2, 0, 2)(scores, torch.zeros(2, 4))
    assert_close(probabilities, scores.softmax(1))


def test_an_infogain_matrix_from_a_file_beside_the_text(tmp_path):
    (tmp_path / "gains").write_bytes(wire.blob(2 * torch.eye(3)))
    text = inputs(x=(2, 3), y=(2,)) + layer(
        "InfogainLoss", "x y", "l", 'infogain_loss_param { source: "gains" }'
    )
    (tmp_path / "net").write_text(text)
    scores, labels = torch.randn(2, 3), torch.tensor([2, 0])
    assert_close(load(tmp_path / "net")(scores, labels)["l"], 2 * F.cross_entropy(scores, labels))
    (tmp_path / "gains").unlink()
    with pytest.raises(CaffeError, match="'gains', is not a file"):
        load(tmp_path / "net")


def test_mean_field_starts_as_the_original_and_keeps_items_apart(device):
    op = CaffeOp('type: "MultiStageMeanfield" multi_stage_meanfield_param { num_iterations: 2 }', 3)
    scores, image = (
        torch.randn(2, 2, 5, 5, device=device),
        torch.rand(2, 3, 5, 5, device=device) * 50,
    )
    both = op(scores, scores, image)
    assert [blob[0, 0].tolist() for blob in op.blobs] == [[[n, 0], [0, n]] for n in (3, 5, -1)]
    assert_close(both[1:], op(scores[1:], scores[1:], image[1:]))
    unary = scores.clone()
    unary[0, 1, 2, 2] = torch.nan
    spoilt = op(unary, scores, image)
    assert spoilt[0].isnan().all()
    assert_close(spoilt[1], both[1])


@pytest.mark.parametrize(
    ("kind", "kernel"),
    [
        ("Softmax", "softmax"),
        ("SoftmaxWithLoss", "cross_entropy"),
        ("MultiStageMeanfield", "lattice_build"),
    ],
)
def test_our_own_kernels_do_the_work(kind, kernel):
    x = torch.rand(1, 2, 2, 2)
    bottoms = {"Softmax": [x], "SoftmaxWithLoss": [x, x[:, 0]]}.get(kind, [x, x, x])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        CaffeOp(f'type: "{kind}"', len(bottoms))(*bottoms)
    assert f"{torchops.__name__}::{kernel}" in {event.name for event in profile.events()}


def test_a_loss_keeps_its_value_and_scales_its_gradient():
    criterion = CaffeLoss('layer { type: "SoftmaxWithLoss" loss_weight: 0.5 }', grad_scale=3)
    scores, labels = torch.randn(4, 3, requires_grad=True), torch.tensor([0, 2, 1, 1])
    expected = F.cross_entropy(scores, labels)
    (gradient,) = torch.autograd.grad(expected, scores)
    for scale in (3, 2, 0):
        criterion.grad_scale = scale
        loss = criterion(scores, labels.float())
        assert_close(loss.detach(), expected.detach())
        assert_close(torch.autograd.grad(loss, scores)[0], gradient * scale / 2)


def test_a_loss_with_three_bottoms_and_one_with_too_few():
    a, b = torch.tensor([[3.0, 0]]), torch.tensor([[0.0, 4]])
    assert CaffeLoss('type: "ContrastiveLoss"')(a, b, torch.ones(1)) == 12.5
    with pytest.raises(CaffeError, match="ReLU layer"):
        CaffeLoss('type: "ReLU"')


@pytest.mark.parametrize("text", [layer("MVN", "a", "b"), layer("ContrastiveLoss", "a b c", "d")])
def test_a_root_of_zero_has_a_finite_gradient(text):
    op, x = CaffeOp(text), torch.ones(1, 1, 2, 2, requires_grad=True)
    op(*[x, x.detach(), torch.zeros(1)][: op.num_data]).sum().backward()
    assert x.grad.isfinite().all()
