"""Every layer type behaves as a torch Module should: gradients, float types, copies, tracing."""

import copy
import io
import pickle
import pickletools

import pytest
import torch
from torch.func import functional_call

from tests.caffe.golden import LAYER_NAMES, as_tuple, assert_close, layer_case
from torchops.caffe import CaffeOp

# They sit on a kink, or have Caffe's floor under their value.
NOT_SMOOTH = {
    "pool_max_ties",
    "eltwise_max_ties",
    "relu_with_zero",
    "relu_slope",
    "elu",
    "clip",
    "softmaxloss_saturated",
}


def as_function(op, bottoms):
    """The layer as a function of its parameters and of the bottoms that need gradients."""
    names = [name for name, _ in op.named_parameters()]

    def function(*tensors):
        blobs, free = dict(zip(names, tensors, strict=False)), iter(tensors[len(names) :])
        arguments = tuple(next(free) if bottom.requires_grad else bottom for bottom in bottoms)
        return as_tuple(functional_call(op, blobs, arguments))

    return function, [*op.parameters(), *(bottom for bottom in bottoms if bottom.requires_grad)]


@pytest.mark.parametrize("name", sorted(set(LAYER_NAMES) - NOT_SMOOTH))
def test_gradients_are_the_derivatives(name):
    case, op, bottoms = layer_case(name, dtype=torch.float64)
    if name == "lstm_expose_hidden":  # Caffe has no backward for it
        for index in (0, 2, 3):
            bottoms[index].requires_grad_()
    function, free = as_function(op, bottoms)
    if not free or not function(*free)[0].requires_grad:
        assert not any(grad.any() for grad in case.named("bottom_grad").values())
        return
    assert torch.autograd.gradcheck(function, free, fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", LAYER_NAMES)
def test_other_float_types(name, dtype, device):
    _, op, bottoms = layer_case(name, device, dtype)
    reference = copy.deepcopy(op).float()
    tops = as_tuple(op(*bottoms))
    expected = as_tuple(reference(*(bottom.detach().float() for bottom in bottoms)))
    for top, wanted in zip(tops, expected, strict=True):
        assert top.dtype == dtype
        wanted = wanted.clamp(min=torch.finfo(dtype).min) if dtype != torch.float64 else wanted
        empty = wanted == max(torch.finfo(dtype).min, torch.finfo(torch.float32).min)
        tolerance = max(4 * torch.finfo(dtype).eps, 2e-5)
        assert_close(top.float()[~empty], wanted[~empty], tolerance)
    if tops[0].requires_grad:
        tops[0].sum().backward()
        assert all(blob.grad.dtype == dtype for blob in op.parameters())


@pytest.mark.parametrize("name", LAYER_NAMES)
def test_copies_give_the_same_tops(name):
    case, op, bottoms = layer_case(name)
    saved = io.BytesIO()
    torch.save(op, saved)
    saved.seek(0)
    unbuilt = CaffeOp(case.text).train(op.training)
    unbuilt.load_state_dict(op.state_dict())
    copies = [torch.load(saved, weights_only=False), copy.deepcopy(op), unbuilt]
    expected = as_tuple(op(*bottoms))
    for other in copies:
        assert all(map(torch.equal, as_tuple(other(*bottoms)), expected))
    words = [str(word) for _, word, _ in pickletools.genops(pickle.dumps(op))]
    assert {word for word in words if word.startswith("torchops")} == {"torchops.caffe"}


@pytest.mark.parametrize("name", LAYER_NAMES)
def test_any_strides_are_accepted(name):
    case, op, bottoms = layer_case(name)
    turned = [b.detach().transpose(0, -1).contiguous().transpose(0, -1) for b in bottoms]
    for top, expected in zip(as_tuple(op(*turned)), case.numbered("top"), strict=True):
        assert_close(top, expected)


@pytest.mark.parametrize("weights", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("name", [name for name in LAYER_NAMES if name.startswith("conv")])
def test_convolutions_with_weights_in_either_layout(name, weights):
    case, op, bottoms = layer_case(name)
    if op.weight.dim() == 4:
        op.to(memory_format=weights)
    with torch.no_grad():
        tops = as_tuple(op(*bottoms))
    for top, expected in zip(tops, case.numbered("top"), strict=True):
        assert_close(top, expected)


@pytest.mark.parametrize(
    "name", ["conv_basic", "bn_train", "lrn_across", "crop_one_offset", "meanfield_2iter"]
)
def test_channels_last_stays_so(name):
    case, op, bottoms = layer_case(name)
    top = op(*(bottom.contiguous(memory_format=torch.channels_last) for bottom in bottoms))
    assert top.is_contiguous(memory_format=torch.channels_last)
    assert_close(top, case.numbered("top")[0])


@pytest.mark.compiles
@pytest.mark.parametrize("name", LAYER_NAMES)
def test_the_meta_device_gives_the_inferred_shapes(name):
    _, op, bottoms = layer_case(name)
    tops = as_tuple(op.to("meta")(*(bottom.to("meta") for bottom in bottoms)))
    assert [top.shape for top in tops] == op.infer_shapes(*(b.shape for b in bottoms)).tops


@pytest.mark.slow
@pytest.mark.compiles
@pytest.mark.parametrize("name", LAYER_NAMES)
def test_a_layer_compiles_and_exports(name):
    case, op, bottoms = layer_case(name)
    exported = torch.export.export(copy.deepcopy(op), tuple(bottoms)).module()
    torch.compiler.reset()
    for traced in (exported, torch.compile(op, fullgraph=True, backend="aot_eager")):
        for top, expected in zip(as_tuple(traced(*bottoms)), case.numbered("top"), strict=True):
            assert_close(top, expected)
    for blob, expected in zip(op.blobs, case.numbered("updated_blob"), strict=False):
        assert_close(blob, expected)
