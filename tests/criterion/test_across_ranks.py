"""A criterion's parameters are scaled under DistributedDataParallel and `fully_shard`."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchops
from tests.criterion.test_parameter_routes import Criterion, total, wrapped
from torchops import ScaledCriterion

pytestmark = [
    pytest.mark.unemulated,
    pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad"),
]
reentrant = partial(checkpoint, use_reentrant=True)
non_reentrant = partial(checkpoint, use_reentrant=False)


def train_replicated(rank, module, x):
    criterion = wrapped(nn.parallel.DistributedDataParallel(module))
    total(criterion(x[rank])).backward()
    return [parameter.grad for parameter in module.parameters()]


@pytest.mark.parametrize("route", [Criterion.by_attribute, Criterion.by_list])
def test_a_criterion_in_distributed_data_parallel(ranks_of_size, route):
    module, x = Criterion(route), torch.randn(2, 4, 3)
    expected = torch.autograd.grad(-3 * total(module(x)) / 2, list(module.parameters()))
    assert_close(ranks_of_size(2).run(train_replicated, module, x), [expected] * 2)


class CheckpointedHead(torchops.LinearCrossEntropyLoss):
    def forward(self, features, labels):
        return reentrant(super().forward, features, labels)


def train_sharded(rank, head, batches, how):
    """Returns the full gradients of each step: the first also sets FSDP up."""
    shard = partial(fully_shard, mesh=init_device_mesh("cpu", (2,)), reshard_after_forward=True)
    if how == "layer":
        shard(head.linear)
    criterion = ScaledCriterion(head if how == "wrapper" else shard(head), 1, param_grad_scale=0.1)
    criterion = shard(criterion) if how == "wrapper" else criterion
    steps = []
    for features, labels in batches:
        head.zero_grad()
        criterion(features[rank].requires_grad_(), labels[rank]).backward()
        steps.append([parameter.grad.full_tensor() for parameter in head.parameters()])
    return steps


@pytest.mark.parametrize("kind", [torchops.LinearCrossEntropyLoss, CheckpointedHead])
@pytest.mark.parametrize("how", ["criterion", "layer", "wrapper"])
def test_fully_sharded(ranks_of_size, how, kind):
    head = kind(16, 10, bias=True)
    batches = [(torch.randn(2, 5, 16), torch.randint(10, (2, 5))) for _ in range(2)]
    losses = [F.cross_entropy(head.linear(x).flatten(0, 1), y.flatten()) for x, y in batches]
    expected = [torch.autograd.grad(0.1 * loss, list(head.parameters())) for loss in losses]
    assert_close(ranks_of_size(2).run(train_sharded, head, batches, how), [expected] * 2)
