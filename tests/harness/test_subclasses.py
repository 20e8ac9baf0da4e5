"""A tensor subclass gets the plain tensor's values, and keeps its class and its attributes."""

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import torchops
from tests.caffe.test_export import SEGMENTER
from tests.harness.models import CALLS, inputs, model, result_and_gradients
from torchops.caffe import CaffeNet

pytestmark = pytest.mark.unemulated
AFFINE = torch.diag(torch.tensor([2.0, 3.0, 5.0, 1.0], dtype=torch.float64))


class Tagged(torch.Tensor):
    def new_empty(self, size, **options):  # narrower than torch's, as MetaTensor's is
        return super().new_empty(size, **options)


def tagged(tensor):
    return tensor.as_subclass(Tagged)


def meta_tensor(tensor):
    data = pytest.importorskip("monai.data")
    return data.list_data_collate([data.MetaTensor(item, affine=AFFINE) for item in tensor])


WRAPPERS = pytest.mark.parametrize(
    "wrap", [tagged, pytest.param(meta_tensor, marks=pytest.mark.slow)]
)


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def assert_keeps(result, given):
    assert type(result) is type(given)
    if hasattr(given, "affine"):
        assert_close(result.affine, given.affine)


@WRAPPERS
@pytest.mark.parametrize("name", CALLS)
def test_every_call(name, wrap, request):
    if name.startswith("vocab_parallel"):
        request.getfixturevalue("one_rank")
    module, plain = model(name), inputs()
    expected = result_and_gradients(module, *plain)
    for chosen in ({0, 1, 2}, {0}, {1}, {2}):
        given = [wrap(tensor) if i in chosen else tensor for i, tensor in enumerate(plain)]
        result, gradients = result_and_gradients(module, *given)
        assert_close(result.as_subclass(torch.Tensor), expected[0])
        assert_close([gradient.as_subclass(torch.Tensor) for gradient in gradients], expected[1])
        if 0 in chosen:
            assert_keeps(result, given[0])
            with torch.no_grad():
                assert_keeps(module(*given), given[0])


@WRAPPERS
def test_a_caffe_net(wrap):
    image, net = torch.randn(2, 3, 20, 20), CaffeNet(SEGMENTER).eval()
    result = net(wrap(image))["prob"]
    assert_close(result.as_subclass(torch.Tensor), net(image)["prob"])
    assert_keeps(result, wrap(image))


def test_a_subclass_sees_the_whole_call():
    seen = []

    class Watching(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    scores, image, _ = inputs()
    torchops.dense_crf(scores, image.as_subclass(Watching), sigma_color=1)
    assert seen == [torchops.dense_crf]
