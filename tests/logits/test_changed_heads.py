"""LinearCrossEntropyLoss is the loss of its `linear`, whatever has been done to that layer."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import torchops
from tests.logits import oracle

pytestmark = [
    pytest.mark.unemulated,
    pytest.mark.filterwarnings("ignore:LinearCrossEntropyLoss cannot fuse"),
]
OPTIONS = {"label_smoothing": 0.2, "z_loss": 0.1, "softcap": 3.0, "logit_scale": 1.7}


class LowRankAdapter(nn.Module):
    """Shows its base's parameters as its own, as adapter libraries do."""

    def __init__(self, base):
        super().__init__()
        self.base, self.weight, self.bias = base, base.weight, base.bias
        self.down, self.up = nn.Linear(6, 2), nn.Linear(2, 11)

    def forward(self, input):
        return self.base(input) + self.up(self.down(input))


class Cosine(nn.Linear):
    def forward(self, input):
        return super().forward(F.normalize(input, dim=-1))


class Tempered(nn.Linear):
    def __call__(self, input):
        return super().__call__(input) / 2


class StoredHalved(torch.Tensor):
    """A weight that must be decoded for a product, as quantized ones are."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is F.linear:
            return F.linear(args[0], 2 * args[1].as_subclass(torch.Tensor), *args[2:])
        return super().__torch_function__(function, types, args, kwargs)


def with_encoded_weight(layer):
    weight = layer.weight.detach().as_subclass(StoredHalved)
    del layer.weight
    layer.register_buffer("weight", weight)


def with_patched_forward(layer):
    layer.forward = lambda input: nn.Linear.forward(layer, input).tanh()


# Each changes the layer, or returns one to replace it.
CALLED = {
    "spectral_norm": nn.utils.spectral_norm,
    "pruning": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    "hook": lambda layer: layer.register_forward_hook(lambda _, args, logits: logits * 2),
    "pre_hook": lambda layer: layer.register_forward_pre_hook(lambda _, args: args[0] + 1),
    "backward_hook": lambda layer: layer.register_full_backward_hook(lambda _, g, __: (-g[0],)),
    "adapter": LowRankAdapter,
    "sequential": lambda layer: nn.Sequential(nn.LayerNorm(6), layer),
    "subclass": lambda layer: Cosine(6, 11),
    "own_call": lambda layer: Tempered(6, 11),
    "patched_forward": with_patched_forward,
    "tensor_subclass": with_encoded_weight,
    "scripted": torch.jit.script,
    "lazy": lambda layer: nn.LazyLinear(11),
}
FUSED = {
    "plain": lambda layer: layer,
    "spectral_norm_parametrization": parametrizations.spectral_norm,
    "weight_norm_parametrization": parametrizations.weight_norm,
}


def changed_head(name, device="cpu", **options):
    torch.manual_seed(1)
    head = torchops.LinearCrossEntropyLoss(6, 11, bias=True, **options)
    replacement = (CALLED | FUSED)[name](head.linear)
    if isinstance(replacement, nn.Module):
        head.linear = replacement
    if name != "lazy":
        for parameter in head.parameters():
            parameter.detach().mul_(1.5)  # as after a step, so that what a hook made is stale
    return head.to(device)


def batch(device="cpu"):
    labels = torch.randint(11, (2, 5), device=device)
    labels[0, 1] = -100
    return torch.randn(2, 5, 6, device=device, requires_grad=True), labels


def with_gradients(loss, features, module):
    return loss, torch.autograd.grad(loss.square().sum(), [features, *module.parameters()])


@pytest.mark.parametrize("name", CALLED | FUSED)
def test_it_is_the_loss_of_calling_the_layer(device, name):
    features, labels = batch(device)
    for target in (labels, torch.rand(2, 5, 11, device=device)):
        for reduction in ("mean", "none"):
            options = {"reduction": reduction, "weight": torch.rand(11, device=device), **OPTIONS}
            head = changed_head(name, device, **options)
            actual = with_gradients(head(features, target), features, head)
            twin = changed_head(name, device).linear
            classes_second = target.movedim(-1, 1) if target.is_floating_point() else target
            loss = oracle.cross_entropy(twin(features).movedim(-1, 1), classes_second, **options)
            assert_close(actual, with_gradients(loss, features, twin), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("name", "count"), [("pruning", 1), *((name, 0) for name in FUSED)])
def test_it_warns_once_where_it_holds_the_logits(name, count):
    head = changed_head(name)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            head(*batch())
    assert ["holds all the logits" in str(warning.message) for warning in caught] == [True] * count


def test_a_global_hook_sees_the_layer():
    head, (features, labels) = changed_head("plain"), batch()
    expected = F.cross_entropy(-head.linear(features).flatten(0, 1), labels.flatten())
    with nn.modules.module.register_module_forward_hook(
        lambda module, args, result: -result if module is head.linear else None
    ):
        assert_close(head(features, labels), expected)


def test_half_logits_of_a_called_layer_give_float32(device):
    head, (features, labels) = changed_head("hook", device).bfloat16(), batch(device)
    logits = head.linear(features.bfloat16()).float()
    expected = F.cross_entropy(logits.flatten(0, 1), labels.flatten())
    assert_close(head(features.bfloat16(), labels), expected)


def test_a_target_of_the_wrong_shape_is_refused_before_it_is_flattened():
    features, labels = batch()
    with pytest.raises(ValueError, match=r"indices of shape \(2, 5\)"):
        changed_head("hook")(features, labels.T)


@pytest.mark.compiles
@pytest.mark.parametrize("name", ["plain", "hook", "adapter"])
def test_compiled_and_exported(name):
    head, (features, labels) = changed_head(name), batch()
    expected = F.cross_entropy(head.linear(features).flatten(0, 1), labels.flatten())
    torch.compiler.reset()
    compiled = torch.compile(head, backend="aot_eager", fullgraph=True)
    program = torch.export.export(head, (features, labels))
    assert_close([run(features, labels) for run in (compiled, program.module())], [expected] * 2)
    assert ("linear_cross_entropy" in str(program.graph)) == (name == "plain")


def with_a_sharded_layer(rank, head, features, labels):
    fully_shard(head.linear, mesh=init_device_mesh("cpu", (2,)))
    loss = head(features, labels)
    loss.backward()
    return loss.detach(), head.linear.weight.grad.full_tensor()


def test_a_layer_that_is_sharded_by_itself(ranks_of_size):
    head, (features, labels) = changed_head("plain"), batch()
    twin = copy.deepcopy(head.linear)
    loss = F.cross_entropy(twin(features).flatten(0, 1), labels.flatten())
    loss.backward()
    results = ranks_of_size(2).run(with_a_sharded_layer, head, features, labels)
    assert_close(results, [(loss, twin.weight.grad)] * 2)


def test_a_forward_that_is_patched_on_the_class(monkeypatch):
    monkeypatch.setattr(nn.Linear, "forward", lambda self, input: 2 * F.linear(input, self.weight))
    head, (features, labels) = changed_head("plain"), batch()
    assert_close(head(features, labels), F.cross_entropy(head.linear(features).mT, labels))
