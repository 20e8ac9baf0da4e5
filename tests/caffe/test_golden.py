"""Every recorded layer and net gives real Caffe's outputs and gradients."""

import pytest
import torch

from tests.caffe.golden import (
    FIXTURES,
    LAYER_NAMES,
    NET_NAMES,
    Golden,
    as_tuple,
    assert_close,
    layer_case,
    net_files,
)
from torchops.caffe import CaffeOp, load

# Caffe's backward is not the derivative of its forward. Gradcheck covers ours.
WRONG_IN_CAFFE = {"mvn_large_eps", "normalize_per_channel"}
# Caffe's backward adds 1e-4 to the distance that it divides by.
LOOSER = {"contrastive": 5e-4}


@pytest.mark.parametrize("name", LAYER_NAMES)
def test_a_layer_matches_caffe(name, device):
    case, op, bottoms = layer_case(name, device)
    tops = as_tuple(op(*bottoms))
    for top, expected in zip(tops, case.numbered("top"), strict=True):
        assert_close(top, expected)
    for blob, expected in zip(
        op.blobs, case.numbered("updated_blob") or case.numbered("blob"), strict=True
    ):
        assert_close(blob, expected)
    for bottom, original in zip(bottoms, case.numbered("bottom"), strict=True):
        assert torch.equal(bottom, original)

    upstream = case.numbered("top_grad")
    if not upstream:
        return
    sum((top * grad).sum() for top, grad in zip(tops, upstream, strict=True)).backward()
    for index, expected in case.named("blob_grad").items():
        assert_close(op.blobs[int(index)].grad, expected)
    for index, expected in case.named("bottom_grad").items():
        actual = bottoms[int(index)].grad
        if name not in WRONG_IN_CAFFE:
            actual = torch.zeros_like(expected) if actual is None else actual
            assert_close(actual, expected, LOOSER.get(name, 2e-5))


@pytest.mark.parametrize("name", LAYER_NAMES)
def test_inferred_shapes_are_caffes(name):
    case = Golden(FIXTURES / "layers" / f"{name}.npz")
    op = CaffeOp(case.text)
    shapes = op.infer_shapes(*(bottom.shape for bottom in case.numbered("bottom")))
    assert not op.state_dict()
    assert shapes.blobs == [blob.shape for blob in case.numbered("blob")]
    stated = case.numbered("bottom")[:-1] if name == "filter" else case.numbered("top")
    assert shapes.tops == [top.shape for top in stated]


@pytest.mark.parametrize("name", [name for name in LAYER_NAMES if "filler" in name])
def test_first_values_are_caffes(name):
    case = Golden(FIXTURES / "layers" / f"{name}.npz")
    op = CaffeOp(case.text).build(*(bottom.shape for bottom in case.numbered("bottom")))
    assert_close(op.blobs[0], case.tensors["blob_0"])


@pytest.mark.parametrize("watched", [False, True])
@pytest.mark.parametrize("name", NET_NAMES)
def test_a_net_matches_caffe(name, watched, device, tmp_path):
    case, *paths = net_files(name, tmp_path, device)
    net = load(*paths, phase=case.phase).to(device)
    if watched:  # which keeps its layers from being fused
        for op in net.layers.values():
            op.register_forward_hook(lambda *_: None)
    inputs = case.named("input")
    inputs["data"].requires_grad_()
    outputs = net(**inputs)
    assert list(outputs) == sorted(case.named("output"))
    for key, expected in case.named("output").items():
        assert_close(outputs[key], expected)
    for key, expected in case.named("blob").items():
        assert_close(net.run(inputs, [key])[key], expected)

    if case.named("grad"):
        assert net.loss_weights == {"loss": 0.7, "l2": 0.01}
        net.total_loss(outputs).backward()
        assert_close(inputs["data"].grad, case.tensors["grad_input_data"])
        for key, expected in case.named("grad_param").items():
            layer, index = key.replace("|", "/").rsplit("_", 1)
            assert_close(net.params[layer][int(index)].grad, expected)
