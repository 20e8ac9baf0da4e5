"""The samples with which torch tests its own operators. Importing them takes several seconds."""

import pytest
import torch
from torch.testing import assert_close

import torchops

pytestmark = pytest.mark.unemulated
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


def assert_same(ours, theirs, tensors):
    expected = theirs()
    actual = ours()
    if expected.isnan().any():  # every target is ignored, where we give 0 on purpose
        assert expected.dim() == 0
        assert actual == 0
        return
    assert_close(actual, expected)
    inputs = [tensor for tensor in tensors if torch.is_tensor(tensor) and tensor.requires_grad]
    upstream = torch.randn_like(expected)
    assert_close(*(torch.autograd.grad(result, inputs, upstream) for result in (actual, expected)))


@each_dtype
@pytest.mark.parametrize("name", ["nn.functional.cross_entropy", "softmax", "log_softmax"])
def test_op_db(device, name, dtype):
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    ours = getattr(torchops, name.rpartition(".")[2])
    samples = [
        (info, sample)
        for info in op_db
        if info.name == name
        for sample in info.sample_inputs(device, dtype, requires_grad=True)
    ]
    assert len(samples) > 10
    for info, sample in samples:
        for one in (sample, sample.noncontiguous()):
            arguments = (one.input, *one.args)
            assert_same(
                lambda: ours(*arguments, **one.kwargs),  # noqa: B023
                lambda: info.op(*arguments, **one.kwargs),  # noqa: B023
                arguments,
            )


@each_dtype
def test_module_db(device, dtype):
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_modules import module_db

    (info,) = (info for info in module_db if info.module_cls is torch.nn.CrossEntropyLoss)
    samples = info.module_inputs_func(info, device, dtype, requires_grad=True, training=True)
    assert len(samples) > 50
    for sample in samples:
        made, arguments = sample.constructor_input, sample.forward_input.args
        ours = torchops.CrossEntropyLoss(*made.args, **made.kwargs)
        theirs = torch.nn.CrossEntropyLoss(*made.args, **made.kwargs)
        assert_same(lambda: ours(*arguments), lambda: theirs(*arguments), arguments)  # noqa: B023
