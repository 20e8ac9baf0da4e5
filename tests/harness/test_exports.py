"""docs/exporting.md's table holds: an export gives the Module's results, or says no."""

import io
import re
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import torchops
from tests.harness.models import CALLS, Model, inputs, model, result_and_gradients
from tests.processes import ROOT

pytestmark = [
    pytest.mark.compiles,
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning"),
]

PAGE = (ROOT / "docs" / "exporting.md").read_text("utf-8")
TABLE = {
    name: dict(zip(["export", "trace", "onnx"], answers, strict=True))
    for names, *answers in re.findall(r"^\| (`.*`) \| (\w+) \| (\w+) \| (\w+) \|$", PAGE, re.M)
    for name in re.findall("`(.*?)`", names)
}
OTHER_SIZES = [{"batch": 5}, {"size": (7, 5)}]
OTHER_SHAPES = [{"batch": 1}, {"classes": 1}, {"classes": 4}, {"channels": 1}, {"channels": 3}]
FIXED_SIZES = {"dense_crf_loss": {"size"}, "rloss.DenseCRFLoss": {"size", "batch"}}


@pytest.fixture(autouse=True)
def no_hook_is_left_behind():
    """A failed export leaves one in torch 2.11, which would break later tests."""
    with mock.patch.dict(torch.nn.modules.module._global_buffer_registration_hooks):
        yield


def names(target, answer):
    chosen = [name for name, row in TABLE.items() if row[target] == answer]
    return pytest.mark.parametrize("name", chosen)


def test_the_table_has_every_call():
    assert set(TABLE) == set(CALLS)
    assert set(torchops.__all__) - set(TABLE) == {"__version__", "info", "tune_dense_crf"}


def saved_trace(module, arguments):
    file = io.BytesIO()
    with torch.no_grad():  # Whatever it was traced with, it must have the gradients.
        torch.jit.save(torch.jit.trace(module, arguments), file)
    file.seek(0)
    return torch.jit.load(file)


def saved_program(module, arguments, decompose=False):
    file, program = io.BytesIO(), torch.export.export(module, arguments)
    torch.export.save(program.run_decompositions() if decompose else program, file)
    file.seek(0)
    return torch.export.load(file).module()


def tangent(module, scores, image, labels):
    with forward_ad.dual_level():
        duals = [forward_ad.make_dual(tensor, tensor.cos()) for tensor in (scores, image)]
        return forward_ad.unpack_dual(module(*duals, labels)).tangent


def assert_same_gradients(exported, module, arguments):
    actual, expected = (result_and_gradients(m, *arguments) for m in (exported, module))
    assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@names("export", "yes")
def test_a_program(name):
    module, arguments = model(name), inputs()
    program = saved_program(module, inputs())
    assert_same_gradients(program, module, arguments)
    assert_close(tangent(program, *arguments), tangent(module, *arguments), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["ScaledCriterion", "DenseCRF"])
def test_a_decomposed_program(name):
    module = model(name)
    assert_same_gradients(saved_program(module, inputs(), decompose=True), module, inputs())


@pytest.mark.parametrize("name", ["log_softmax", "linear_cross_entropy", "PermutohedralFilter"])
def test_torch_func_maps_a_program_and_refuses_to_differentiate_it(name):
    (scores, *others), module = inputs(), model(name)
    program = saved_program(module, (scores, *others))
    stack = torch.stack([scores, scores * 2])
    mapped = torch.func.vmap(lambda scores: program(scores, *others))(stack)
    assert_close(mapped, torch.stack([module(one, *others) for one in stack]))
    with pytest.raises(NotImplementedError, match=r"torch\.func cannot differentiate"):
        torch.func.jvp(lambda scores: program(scores, *others), (scores,), (scores,))
    with pytest.raises(NotImplementedError, match=r"torch\.func cannot differentiate"):
        torch.func.grad(lambda scores: program(scores, *others).sum())(scores)


@names("trace", "yes")
def test_a_trace(name):
    module = model(name)
    trace = saved_trace(module, inputs())
    for sizes in [{}, *OTHER_SIZES]:
        if FIXED_SIZES.get(name, set()).intersection(sizes):
            with pytest.raises(torch.jit.Error, match="traced for shape"):
                trace(*inputs(**sizes))
        else:
            assert_same_gradients(trace, module, inputs(**sizes))


def test_a_traced_loss_of_no_items_is_zero():
    assert saved_trace(model("DenseCRFLoss"), inputs())(*inputs(batch=0)) == 0


@names("trace", "yes")
def test_a_trace_passes_torchs_own_check(name):
    module, (scores, image, labels) = model(name), inputs()
    gain = torch.nn.Parameter(torch.ones(()))
    learning = Model(lambda m, s, i, y: m(s * learning.gain, i * learning.gain, y), module)
    learning.gain = gain  # The check traces again, without gradients.
    trace = torch.jit.trace(learning, (scores, image, labels))
    assert_same_gradients(trace, learning, inputs())


def test_a_trace_of_a_negative_dim_keeps_its_number_of_axes():
    trace = torch.jit.trace(lambda x: torchops.softmax(x, -1), torch.ones(4, 5))
    with pytest.raises(torch.jit.Error, match="traced for shape"):
        trace(torch.ones(2, 4, 5))


@pytest.mark.parametrize("name", ["PermutohedralFilter", "DenseCRFLoss", "scale_grad"])
def test_make_fx_records_operators_that_have_gradients(name):
    module, arguments = model(name), inputs()
    learned = [tensor.requires_grad_(tensor.is_floating_point()) for tensor in inputs()]
    assert_same_gradients(make_fx(module)(*learned), module, arguments)


@names("trace", "yes")
def test_a_trace_is_right_at_another_shape_or_raises(name):
    module, compared = model(name), 0
    cases = []
    for shape in [{}, *OTHER_SIZES, *OTHER_SHAPES]:
        arguments = inputs(**shape)
        try:
            cases.append((arguments, module(*arguments)))
        except ValueError:  # It has a number of classes of its own.
            continue
    for traced_with, _ in cases:
        trace = torch.jit.trace(module, traced_with, check_trace=False)
        for arguments, expected in cases:
            try:
                actual = trace(*arguments)
            except (RuntimeError, ValueError, torch.jit.Error):
                continue
            assert_close(actual, expected, rtol=1e-4, atol=1e-4)
            compared += 1
    assert compared >= len(cases) > 2


def onnx_runner(module, arguments, path, dynamo):
    pytest.importorskip("onnxscript")
    runtime = pytest.importorskip("onnxruntime")
    names, axes = ["scores", "image", "labels"], [(0, 2, 3), (0, 2, 3), (0, 1, 2)]
    if dynamo:
        options = {"dynamic_shapes": [dict.fromkeys(free, Dim.AUTO) for free in axes]}
    else:
        options = {"dynamic_axes": {n: list(free) for n, free in zip(names, axes, strict=True)}}
    torch.onnx.export(module, arguments, path, input_names=names, dynamo=dynamo, **options)
    session = runtime.InferenceSession(path)

    def run(*tensors):
        feeds = {
            used.name: tensors[names.index(used.name)].numpy() for used in session.get_inputs()
        }
        return torch.tensor(session.run(None, feeds)[0])

    return run


EXPORTERS = pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "tracer"])


@pytest.mark.slow
@names("onnx", "yes")
@EXPORTERS
def test_onnx(name, dynamo, tmp_path):
    module = model(name)
    run = onnx_runner(module, inputs(), tmp_path / "model.onnx", dynamo)
    for arguments in (inputs(**sizes) for sizes in [{}, *OTHER_SIZES]):
        assert_close(run(*arguments), module(*arguments), rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["softmax", "ScaledCriterion"])
def test_onnx_from_a_program(name, tmp_path):
    module, arguments = model(name), inputs()
    program = torch.export.export(module, arguments)
    run = onnx_runner(program, arguments, tmp_path / "model.onnx", dynamo=True)
    assert_close(run(*arguments), module(*arguments))


@pytest.mark.slow
@EXPORTERS
@pytest.mark.parametrize("label", [-1, 3])
def test_onnx_refuses_a_label_that_is_out_of_range(dynamo, label, tmp_path):
    module = Model(lambda scores, _, labels: torchops.cross_entropy(scores, labels))
    run = onnx_runner(module, inputs(), tmp_path / "model.onnx", dynamo)
    scores, image, labels = inputs()
    with pytest.raises(Exception, match=r"out of data bounds|invalid index"):
        run(scores, image, labels.fill_(label))


@pytest.mark.slow
@names("onnx", "no")
@EXPORTERS
def test_onnx_says_no(name, dynamo, tmp_path):
    with pytest.raises(Exception, match=r"ONNX cannot express|no export or trace can hold"):
        onnx_runner(model(name), inputs(), tmp_path / "model.onnx", dynamo)


@names("export", "no")
def test_export_says_no(name):
    with pytest.raises(NotImplementedError, match="no export or trace can hold"):
        torch.export.export(model(name), inputs())


@names("trace", "no")
def test_trace_says_no(name):
    with pytest.raises(NotImplementedError, match="no export or trace can hold"):
        torch.jit.trace(model(name), inputs())
