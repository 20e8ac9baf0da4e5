"""Small calls that between them reach every operator outside Caffe, in both directions."""

import torch

import torchops
import torchops.caffe  # for its operators
from tests.ranks import only_rank
from tests.robustness.workloads import Workloads
from torchops._harness.operator import OPERATORS
from torchops.compat import mxnet


def declared_operators():
    """Not those that other tests declare."""
    return [op for op in OPERATORS.values() if type(op).__module__.startswith("torchops.")]


def run_every_operator(device):
    workloads = Workloads(side=8, device=device)
    workloads.run_all()
    features, weight, rows, planes, image, scale = (
        tensor.clone().requires_grad_()
        for tensor in (
            workloads.rows[:, :16],
            workloads.rows.T[:, :1].expand(-1, 16),
            workloads.rows,
            workloads.planes,
            workloads.image,
            workloads.image.mean(),
        )
    )
    labels = workloads.row_labels
    filtered = torchops.permutohedral_filter(planes, image)
    results = [
        *torch.autograd.grad(filtered.sum(), image, create_graph=True),
        torchops.bilateral_filter(
            planes.flatten(2).repeat(1, 1, 20), sigma_spatial=scale * 1e3, sigma_color=1
        ),
        torchops.cross_entropy(rows * 2, labels, inplace_backward=True),
        torchops.linear_cross_entropy(features, weight, labels),
        torchops.linear_cross_entropy(features.half(), weight.half(), labels, reduction="none"),
        torchops.scale_grad(rows, scale.detach()),
        mxnet.softmax_cross_entropy(rows, labels),
    ]
    with only_rank(device) as group:
        results += [
            torchops.vocab_parallel_cross_entropy(rows, labels),
            torchops.linear_cross_entropy(features, weight, labels, group=group),
            torchops.linear_token_scores(features, weight, labels).entropy,
            torchops.linear_kl_div(features, weight, features.detach(), -weight.detach()),
            torchops.linear_kl_div(features, weight, rows, rows.T @ rows, reduction="none"),
        ]
        sum(result.sum() for result in results).backward()
