"""CaffeNet: inputs and outputs, phases, sharing, crops, and life as an ordinary Module."""

import copy
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from tests.caffe.golden import assert_close, conv, dense, inputs, layer, net_files
from torchops.caffe import CaffeError, CaffeNet, CaffeOp, load, load_blob

TRAINER = (
    layer(
        "Data",
        "",
        "data label",
        'data_param { source: "db" any: THING } transform_param { scale: 2 }',
    )
    + layer(
        "InnerProduct",
        "data",
        "fc",
        "param { lr_mult: 2 decay_mult: 0 } param { lr_mult: 0 }" + dense(3),
    )
    + layer("ReLU", "fc", "fc", name="relu")
    + layer("InnerProduct", "fc", "score", dense(2))
    + layer("SoftmaxWithLoss", "score label", "", name="loss")
    + layer("Accuracy", "score label", "accuracy", "include { phase: TEST }")
)


def trainer(**options):
    return CaffeNet(TRAINER, input_shapes={"data": (8, 4)}, **options)


def test_a_data_layers_tops_are_inputs():
    net, x, y = trainer(), torch.randn(5, 4), torch.ones(5).long()
    assert net.input_shapes == {"data": (8, 4), "label": (8,)}
    assert list(net(x, y)) == net.output_names == ["accuracy", "loss"]
    assert net(x, y) == net(label=y, data=x) == net(x, label=y) == net.run({"data": x, "label": y})


def test_run_goes_from_and_to_inner_blobs():
    net, x = trainer(), torch.randn(5, 4)
    inner = net.run({"data": x}, ["fc", "score"])
    assert_close(inner["fc"], torch.relu(nn.functional.linear(x, *net.params["fc"])))
    assert torch.equal(net.run({"fc": inner["fc"]}, "score")["score"], inner["score"])


@pytest.mark.parametrize(
    ("mistake", "error", "cause"),
    [
        (lambda x: trainer()(x), ValueError, r"needs the input\(s\) \['label'\]"),
        (lambda x: trainer()(x, x, x), TypeError, "takes the input"),
        (lambda x: trainer()(x, data=x), TypeError, "'data' is given twice"),
        (lambda x: trainer()(dat=x), ValueError, "'dat'.*did you mean 'data'"),
        (lambda x: trainer()(x, x.numpy()), TypeError, "'label' must be a torch.Tensor"),
        (lambda x: trainer()(x[:, :3], x[:, 0]), CaffeError, "layer 'fc'.*need blobs"),
        (lambda x: trainer().run({"data": x}, ["fc9"]), ValueError, "outputs names 'fc9'"),
        (lambda x: trainer().run(x), TypeError, "inputs must be a mapping"),
        (lambda x: trainer().total_loss({}), ValueError, r"losses are \['loss'\]"),
        (lambda x: trainer(phase="deploy"), ValueError, "phase must be"),
        (lambda x: trainer(crop="auto"), ValueError, "crop must be"),
        (lambda x: CaffeNet(TRAINER, input_shapes={"fc": (1,)}), ValueError, "names 'fc'"),
        (lambda x: CaffeNet(TRAINER, input_shapes={"data": 3}), TypeError, "sequence of integers"),
        (lambda x: CaffeNet(TRAINER, input_shapes={"data": [True]}), TypeError, "of integers"),
        (lambda x: load(TRAINER), ValueError, "must be a path"),
        (lambda x: load(3), TypeError, "must be a path"),
        (lambda x: trainer(stages=[1]), TypeError, "stages must be a sequence of strings, got int"),
        (lambda x: trainer().run({"data": x}, 3), TypeError, "outputs must be a sequence of str"),
        (lambda x: trainer(phase="train").total_loss(x), TypeError, "outputs must be a mapping"),
        (lambda x: load_blob(3), TypeError, "path must be a path, got int"),
        (lambda x: load("no such file"), FileNotFoundError, "no such file"),
    ],
)
def test_mistakes(mistake, error, cause):
    with pytest.raises(error, match=cause):
        mistake(torch.ones(2, 4))


def test_the_phase_chooses_the_layers_once():
    net = trainer(phase="train")
    assert net.training
    assert not trainer().training
    assert list(net.eval()(torch.ones(1, 4), torch.ones(1))) == ["loss"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "a d e"),
        ({"stages": ["x"]}, "a b e"),
        ({"stages": "x", "level": 3, "phase": "train"}, "a b c"),
        ({"level": 0}, "a d"),
        ({"level": 4, "phase": "train"}, "a c d"),
    ],
)
def test_include_and_exclude(options, expected):
    rules = {
        "a": "",
        "b": 'include { stage: "x" stage: "own" }',
        "c": "include { phase: TRAIN } include { min_level: 9 }",
        "d": 'include { not_stage: "x" }',
        "e": "exclude { max_level: 0 } exclude { min_level: 3 }",
    }
    text = 'state { level: 1 stage: "own" }' + inputs(x=(1,))
    text += "".join(layer("TanH", "x", name, rule) for name, rule in rules.items())
    assert CaffeNet(text, **options).output_names == expected.split()


def test_other_sources():
    text = (
        layer(
            "MemoryData",
            "",
            "x y",
            "memory_data_param { batch_size: 1 channels: 2 height: 1 width: 1 }",
        )
        + layer(
            "DummyData",
            "",
            "d e",
            "dummy_data_param { num: 1 channels: 2 height: 1 width: 1 data_filler { value: 3 } }",
        )
        + layer("Parameter", "", "p", "parameter_param { shape { dim: [1, 2, 1, 1] } }")
        + layer("Eltwise", "x d e p", "sum")
        + layer("Silence", "y", "")
    )
    net, x = CaffeNet(text).double(), torch.ones(1, 2, 1, 1, dtype=torch.float64)
    assert list(net.input_shapes) == ["x", "y", "d", "e"]
    assert torch.equal(net(x)["sum"], 7 * x)
    assert torch.equal(net(x, e=x)["sum"], 5 * x)
    assert list(net.state_dict()) == ["layers.p.weight"]


def test_an_unread_input_is_an_output_if_it_is_given():
    net, x = CaffeNet(inputs(x=(1,), spare=(1,)) + layer("TanH", "x", "y")), torch.ones(1)
    assert list(net(x)) == ["y"]
    assert list(net(x, x)) == ["spare", "y"]


def test_a_net_that_ends_in_silence_says_how_to_ask_for_a_blob():
    net = CaffeNet(inputs(x=(1,)) + layer("AbsVal", "x", "y") + layer("Silence", "y", ""))
    with pytest.raises(ValueError, match=r"Silence.*net\.run\(inputs, \['y'\]\)"):
        net(torch.ones(1))
    assert net.run({"x": -torch.ones(1)}, ["y"]) == {"y": 1}


def test_a_blob_with_a_loss_weight_is_always_an_output():
    text = inputs(x=(2,)) + layer("AbsVal", "x", "y", "loss_weight: 2")
    net = CaffeNet(text + layer("Power", "y", "y", "power_param { scale: 10 }", "ten"))
    outputs = net(torch.tensor([-1.0, 2.0]))
    assert outputs["y"].tolist() == [10, 20]
    assert net.total_loss(outputs) == 6


@pytest.mark.parametrize("forced", [False, True])
def test_propagate_down(forced):
    text = (
        f"force_backward: {forced}"
        + "\n"
        + inputs(x=(1,))
        + layer("Eltwise", "x x", "y", "propagate_down: [1, 0]")
    )
    x = torch.ones(1, requires_grad=True)
    CaffeNet(text)(x)["y"].backward()
    assert x.grad == 1 + forced


@pytest.mark.parametrize(
    "spelling",
    [
        "param { lr_mult: 2 decay_mult: 0 } param { lr_mult: 0 }",
        "blobs_lr: 2 blobs_lr: 0 weight_decay: 0 ",
    ],
)
def test_training_follows_the_multipliers(spelling):
    text = TRAINER.replace("param { lr_mult: 2 decay_mult: 0 } param { lr_mult: 0 }", spelling)
    net = CaffeNet(text, phase="train", input_shapes={"data": (8, 4)})
    before = copy.deepcopy(net).params
    net.total_loss(net(torch.randn(8, 4), torch.ones(8))).backward()
    torch.optim.SGD(net.param_groups(lr=0.1, weight_decay=0.5)).step()
    (weight, bias), (last, _) = net.params["fc"], net.params["score"]
    assert_close(weight, before["fc"][0] - 0.2 * weight.grad)
    assert_close(last, before["score"][0] * 0.95 - 0.1 * last.grad)
    assert not bias.requires_grad


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize(
    "rewrite",
    [
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        lambda op: prune.l1_unstructured(op, "weight", 0.5),
    ],
)
def test_the_multipliers_reach_what_a_weight_is_computed_from(rewrite):
    net = trainer(phase="train")
    op = net.layers["fc"]
    rewrite(op)
    before = {p: p.detach().clone() for p in op.parameters() if p.requires_grad}
    net.total_loss(net(torch.randn(8, 4), torch.ones(8))).backward()
    torch.optim.SGD(net.param_groups(lr=0.1, weight_decay=0.5)).step()
    assert before
    for parameter, value in before.items():
        assert_close(parameter, value - 0.2 * parameter.grad)


def test_a_weight_that_a_hook_computes_is_never_saved_out_of_date(tmp_path):
    net, path = trainer(), tmp_path / "weights"
    op = prune.custom_from_mask(net.layers["fc"], "weight", torch.eye(3, 4))
    op.weight_orig.detach().fill_(2)
    net.save_caffemodel(path)
    assert torch.equal(trainer(caffemodel=path).params["fc"][0], 2 * torch.eye(3, 4))
    nn.utils.spectral_norm(net.layers["score"])
    with pytest.raises(
        ValueError, match="a hook computes the weight of InnerProduct layer 'score'"
    ):
        net.save_caffemodel(path)


SHARING = (
    inputs(x=(2, 3))
    + layer("InnerProduct", "x", "a", 'param { name: "w" }' + dense(2))
    + layer("BatchNorm", "a", "a", 'param { name: "mean" }', "first")
    + layer("BatchNorm", "a", "a", 'param { name: "mean" }', "second")
    + layer(
        "InnerProduct", "a", "b", 'param { name: "w" share_mode: PERMISSIVE lr_mult: 3 }' + dense(3)
    )
)


@pytest.mark.parametrize(
    "change",
    [lambda n: n, nn.Module.double, copy.deepcopy, lambda n: pickle.loads(pickle.dumps(n))],
)
def test_shared_blobs_stay_shared(change):
    net = change(CaffeNet(SHARING, phase="train"))
    assert net.params["first"][0] is net.params["second"][0]
    assert [len(group["params"]) for group in net.param_groups(1)] == [1, 2]
    assert torch.equal(net.params["b"][0], net.params["a"][0].view(3, 2))
    assert net(torch.randn(2, 3, dtype=net.params["a"][0].dtype))["b"].shape == (2, 3)


@pytest.mark.parametrize("wrap", [lambda net: net, nn.Sequential])
def test_shared_blobs_stay_shared_when_a_state_is_assigned(wrap):
    source = CaffeNet(SHARING, phase="train")
    with torch.device("meta"):
        net = CaffeNet(SHARING, phase="train")
    state = {key: value.clone() for key, value in wrap(source).state_dict().items()}
    wrap(net).load_state_dict(state, assign=True)
    assert {type(value) for value in state.values()} == {torch.Tensor}
    x = torch.randn(4, 3)
    for model in (source, net):
        model(x)["b"].square().sum().backward()
        torch.optim.SGD(model.param_groups(lr=0.1)).step()
    torch.testing.assert_close(net.state_dict(), source.state_dict())


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("PERMISSIVE", "STRICT", r"shape \(3, 2\), but param 'w'.*\(2, 3\)"),
        ('"w" }', '"w" lr_mult: 1 }', r"param 'w' has lr_mult \[1.0, 3.0\]"),
    ],
)
def test_sharing_that_cannot_be(old, new, cause):
    with pytest.raises(CaffeError, match=cause):
        CaffeNet(SHARING.replace(old, new))


UPSAMPLER = (
    inputs(x=(1, 1, 8, 8))
    + layer("Convolution", "x", "a", conv(1, 3, "pad_h: 4 pad_w: 3 stride: 2"))
    + layer("Deconvolution", "a", "up", conv(1, 5, "stride: 2"))
    + layer("Crop", "up x", "cut")
)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("crop", "top", "left"), [("mainline", 0, 0), ("derived", 5, 4)])
def test_the_two_meanings_of_crop(crop, top, left):
    net = pickle.loads(pickle.dumps(CaffeNet(UPSAMPLER, crop=crop)))
    blobs = net.run({"x": torch.randn(1, 1, 8, 8)}, ["up", "cut"])
    assert torch.equal(blobs["cut"], blobs["up"][..., top : top + 8, left : left + 8])


def test_an_ambiguous_crop_and_an_impossible_one_are_refused():
    with pytest.raises(CaffeError, match=r"line 4.*'cut' at \[5, 4\].*crop="):
        CaffeNet(UPSAMPLER)
    assert CaffeNet(inputs(x=(1, 1, 2, 2)) + layer("Crop", "x x", "y")).output_names == ["y"]
    with pytest.raises(CaffeError, match="cannot be derived"):
        CaffeNet(UPSAMPLER.replace('bottom: "up"', 'bottom: "a"'), crop="derived")


def test_layers_in_place_change_no_input_and_no_blob_that_is_read_again():
    text = (
        inputs(x=(1, 2))
        + layer("ReLU", "x", "r")
        + layer("Bias", "x", "b")
        + layer("ReLU", "b", "c")
    )
    net, x = (
        CaffeNet(text + layer("Dropout", "x", "x") + layer("ReLU", "x", "x")),
        -torch.ones(1, 2),
    )
    assert net.run({"x": x}, ["r", "b", "c", "x"])["b"].tolist() == x.tolist() == [[-1, -1]]


@pytest.mark.parametrize("slope", [0, 0.1, -0.5])
def test_hooks_see_each_layers_own_top_and_change_nothing(slope):
    text = (
        inputs(x=(4, 2, 3, 3))
        + layer("Convolution", "x", "a", conv(2, 1))
        + layer("BatchNorm", "a", "a", name="bn")
    )
    text += layer("Scale", "a", "a", "scale_param { filler { value: 3 } bias_term: true }", "scale")
    text += layer("ReLU", "a", "a", f"relu_param {{ negative_slope: {slope} }}", "relu")
    fused, x = CaffeNet(text, phase="train"), torch.randn(4, 2, 3, 3, requires_grad=True)
    watched, seen = copy.deepcopy(fused), []
    watched.layers["bn"].register_forward_hook(lambda _, bottoms, top: seen.append(top))
    tops = [net(x)["a"] for net in (fused, watched)]
    assert_close(*tops)
    assert_close(*(torch.autograd.grad(top[0].sum(), x)[0] for top in tops), 1e-4)
    assert seen[0].std(correction=0).item() == pytest.approx(1, abs=1e-3)
    torch.testing.assert_close(fused.state_dict(), watched.state_dict())


def test_a_blob_is_freed_after_its_last_use():
    text = inputs(x=(2,)) + layer("TanH", "x", "a") + layer("TanH", "a", "b")
    net, tops, alive = (
        CaffeNet(text + layer("TanH", "b", "c") + layer("Eltwise", "c a", "d")),
        {},
        [],
    )

    def watch(op, bottoms, top):
        alive.append("".join(key for key, reference in tops.items() if reference() is not None))
        tops["abcd"[len(tops)]] = weakref.ref(top)

    for op in net.layers.values():
        op.register_forward_hook(watch)
    net(torch.ones(2))
    assert alive == ["", "a", "ab", "ac"]


@pytest.mark.parametrize("autocasts", [False, True])
def test_batch_norm_scale_and_relu_keep_what_they_would_in_torch(autocasts):
    text = inputs(x=(4, 2, 9, 9)) + layer("Convolution", "x", "a", conv(2, 1))
    text += layer("BatchNorm", "a", "a", name="bn")
    text += layer("Scale", "a", "a", "scale_param { bias_term: true }", "scale")
    net = CaffeNet(text + layer("ReLU", "a", "a", name="relu"), phase="train")
    by_hand = nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), nn.ReLU(True))

    def large_tensors_saved(model):
        saved = []
        hooks = torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None)
        with hooks, torch.autocast("cpu", enabled=autocasts):
            model(torch.randn(4, 2, 9, 9))
        return [tensor.dtype for tensor in saved if tensor.numel() > 100]

    assert large_tensors_saved(net) == large_tensors_saved(by_hand) != []


@pytest.mark.parametrize(
    ("kind", "fields", "shape", "cause"),
    [
        ("Convolution", conv(2, 3), (1, 3, 4, 4), "need blobs"),
        ("Convolution", conv(2, 3), (2, 4, 4), "need blobs"),
        ("Convolution", conv(2, 3, "stride: 2"), (1, 2, 1, 4), "too small"),
        ("BatchNorm", "", (1, 1, 4, 4), "need blobs"),
        ("BatchNorm", "", (0, 1, 4, 4), "need blobs"),
        ("Scale", "", (1, 1, 4, 4), "need blobs"),
        ("Scale", "", (2,), "axis 1 is out of range"),
        ("Softmax", "", (2,), "axis 1 is out of range"),
        ("InnerProduct", dense(2), (32,), "axis 1 is out of range"),
    ],
)
def test_a_layer_that_runs_before_its_checks_still_names_a_misfit(kind, fields, shape, cause):
    net = CaffeNet(inputs(x=(1, 2, 4, 4)) + layer(kind, "x", "y", fields))
    with pytest.raises(CaffeError, match=f"{kind} layer 'y'.*{cause}"):
        net(torch.ones(shape))


def test_a_layer_can_be_replaced_by_any_module():
    net, x = trainer(), torch.randn(5, 4)
    net.layers["score"] = head = nn.Linear(3, 9)
    blobs = net.run({"data": x}, ["fc", "score"])
    assert torch.equal(blobs["score"], head(blobs["fc"]))
    assert sum(len(group["params"]) for group in net.param_groups(0.1)) == 3


def test_an_unnamed_replacement_is_saved_under_the_name_in_the_text(tmp_path):
    text = inputs(x=(1, 3)) + layer("InnerProduct", "x", "y", dense(2), name="a.b")
    net, x = CaffeNet(text), torch.randn(4, 3)
    net.layers["a_b"] = CaffeOp(f'type: "InnerProduct" {dense(2)}').build((1, 3))
    assert list(net.params) == ["a.b"]
    net.save_caffemodel(tmp_path / "weights")
    assert torch.equal(CaffeNet(text, tmp_path / "weights")(x)["y"], net(x)["y"])


def test_autocast_and_func_transforms(tmp_path):
    case, *paths = net_files("inplace_shared_test", tmp_path)
    net, (x, y) = load(*paths), (case.tensors[f"input_{name}"] for name in ("data", "label"))
    with torch.autocast("cpu"):
        assert_close(net(x, y)["loss"], case.tensors["output_loss"], 0.02)

    def objective(blobs, x):
        return net.total_loss(torch.func.functional_call(net, blobs, (x, y)))

    gradients = torch.vmap(torch.func.grad(objective), (None, 0))(
        dict(net.named_parameters()), x[None]
    )
    assert_close(gradients["layers.fc.weight"][0], case.tensors["grad_param_fc_0"])


def test_a_net_made_on_the_meta_device_takes_a_state(tmp_path):
    case, prototxt, caffemodel = net_files("inplace_shared_test", tmp_path)
    with torch.device("meta"):
        net = load(prototxt)
    net.to_empty(device="cpu").load_state_dict(load(prototxt, caffemodel).state_dict())
    assert net.params["shared"][0] is net.params["a/conv.1"][0]
    assert_close(net(**case.named("input"))["loss"], case.tensors["output_loss"])


def test_repeated_calls_still_check_cast_and_see_changes():
    net, x = (
        CaffeNet(inputs(x=(1, 2)) + layer("Eltwise", "x x", "s") + layer("Bias", "s", "y")),
        torch.full((1, 2), 200.0),
    )
    for image in (x.byte(), x):
        assert [net(image)["y"].sum().item() for _ in range(3)] == [800] * 3
    net.layers["y"].bias = nn.Parameter(torch.ones(2))
    assert net(x)["y"].sum() == 802
    nn.utils.parametrize.register_parametrization(net.layers["y"], "bias", nn.Threshold(5, -1))
    assert net(x)["y"].sum() == 798
    net.layers["y"] = CaffeOp('type: "Scale" scale_param { filler { value: 2 } }')
    assert [net(x)["y"].sum().item() for _ in range(3)] == [1600] * 3
    with pytest.raises(CaffeError, match="need blobs"):
        net(x[:, :1])
    with pytest.raises(TypeError, match="float64"):
        net.double()(x)


def test_layers_after_a_filter_are_checked_in_every_call():
    net = CaffeNet(
        inputs(x=(2,), keep=(2,)) + layer("Filter", "x keep", "f") + layer("Eltwise", "f x", "y")
    )
    for _ in range(3):
        net(torch.ones(2), torch.ones(2))
    with pytest.raises(CaffeError, match="one shape"):
        net(torch.ones(2), torch.tensor([0.0, 1]))


def test_a_path_in_place_of_the_text(tmp_path):
    (tmp_path / "net.prototxt").write_text(inputs(x=(1,)))
    with pytest.raises(ValueError, match=r"got the path.*use load\(\)"):
        CaffeNet(str(tmp_path / "net.prototxt"))
