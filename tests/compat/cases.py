import torch

from tests.autograd_case import Case
from tests.lattice.cases import random
from torchops.compat import mxnet

CRITERION = mxnet.TorchCriterion(lambda data, label: (data - label).sin().mean(), (2,), 0.5)


def filtered_and_norm(data, pos):
    output, norm = mxnet.permutohedral(data, pos, return_norm=True)
    return output + norm


def summed_loss(data):
    return mxnet.softmax_cross_entropy(data, data.new_tensor([2, 0, 1]).detach())


def criterion(data):
    # Each differentiable case needs an operator of ours for opcheck to check.
    return CRITERION(data * summed_loss(data[:, [0, 1, 1]]), data.new_ones(3, 2))


CASES = [
    Case(
        "mxnet-permutohedral", filtered_and_norm, random((1, 2, 2, 3), (1, 2, 2, 3)), torch.float32
    ),
    Case("mxnet-softmax_cross_entropy", summed_loss, random((3, 4)), torch.float32),
    Case("mxnet-TorchCriterion", criterion, random((3, 2)), torch.float32),
]
