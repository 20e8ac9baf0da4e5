"""Every public call as a model that takes inputs of any size."""

import torch
from torch import nn

import torchops
from torchops.compat import mxnet, rloss

OPTIONS = {"label_smoothing": 0.1, "z_loss": 0.05, "softcap": 2.0, "logit_scale": 0.7}


class Model(nn.Module):
    """Calls `function(scores, image, labels)`, with `module` first if there is one."""

    def __init__(self, function, module=None):
        super().__init__()
        self.function, self.module = function, module

    def forward(self, scores, image, labels):
        own = () if self.module is None else (self.module,)
        return self.function(*own, scores, image, labels)


def inputs(batch=2, classes=3, channels=2, size=(4, 6)):
    labels = torch.randint(classes, (batch, *size))
    return torch.randn(batch, classes, *size), torch.rand(batch, channels, *size), labels


def rows(tensor):
    return tensor.permute(0, 2, 3, 1).flatten(0, 2)


def ignoring(labels):
    return labels.masked_fill(labels == 1, -100)


def layer(tensor):
    """Features, and a weight for five classes."""
    return tensor.permute(0, 2, 3, 1), rows(tensor).narrow(0, 0, 5).tanh()


def head():
    return torchops.LinearCrossEntropyLoss(3, 5, bias=True, reduction="none")


# For each name: a function of the scores `s`, the image `i` and the labels `y`, and its Module.
CALLS = {
    "softmax": [lambda s, i, y: torchops.softmax(s, -1)],
    "log_softmax": [lambda s, i, y: torchops.log_softmax(s, 1)],
    "SoftmaxActivation": [lambda m, s, i, y: m(s), lambda: torchops.SoftmaxActivation("channel")],
    "SoftmaxFunction": [lambda s, i, y: torchops.SoftmaxFunction.apply(s, 1, True)],
    "cross_entropy": [
        lambda s, i, y: torchops.cross_entropy(s * 2, ignoring(y), inplace_backward=True, **OPTIONS)
    ],
    "CrossEntropyLoss": [
        lambda m, s, i, y: m(s, s.flip(1).softmax(1)),
        lambda: torchops.CrossEntropyLoss(torch.rand(3), **OPTIONS),
    ],
    "SoftmaxCrossEntropyFunction": [
        lambda s, i, y: torchops.SoftmaxCrossEntropyFunction.apply(s, y)[0]
    ],
    "mxnet.softmax_cross_entropy": [
        lambda s, i, y: mxnet.softmax_cross_entropy(rows(s), y.flatten().float())
    ],
    "linear_cross_entropy": [
        lambda s, i, y: torchops.linear_cross_entropy(*layer(s), ignoring(y), **OPTIONS)
    ],
    "LinearCrossEntropyLoss": [lambda m, s, i, y: m(s.permute(0, 2, 3, 1), y), head],
    "linear_token_scores": [
        lambda s, i, y: sum(torchops.linear_token_scores(*layer(s), ignoring(y), softcap=2.0))
    ],
    "linear_kl_div": [lambda s, i, y: torchops.linear_kl_div(*layer(s), *layer(i), mask=y != 1)],
    "scale_grad": [lambda s, i, y: torchops.scale_grad(s, -0.5).sin()],
    "ScaledCriterion": [
        lambda m, s, i, y: m(s.permute(0, 2, 3, 1), y),
        lambda: torchops.ScaledCriterion(head(), 0.5, param_grad_scale=3),
    ],
    "ScaleGradFunction": [lambda s, i, y: torchops.ScaleGradFunction.apply(s, 3.0).sin()],
    "mxnet.TorchCriterion": [
        lambda m, s, i, y: m(s.sum((1, 2, 3)), i.sum((1, 2, 3))),
        lambda: mxnet.TorchCriterion(nn.MSELoss(), grad_scale=0.5),
    ],
    "permutohedral_filter": [
        lambda s, i, y: torchops.permutohedral_filter(s, i, mask=y != 1, query=i[:1, :, 1:] + 0.1)
    ],
    "PermutohedralFilter": [lambda m, s, i, y: m(s, i), lambda: torchops.PermutohedralFilter(True)],
    "PermutohedralFunction": [lambda s, i, y: torchops.PermutohedralFunction.apply(s, i, False)[0]],
    "Lattice": [lambda s, i, y: torchops.Lattice(i).filter(s, True, transpose=True)],
    "mxnet.permutohedral": [lambda s, i, y: sum(mxnet.permutohedral(s, i, return_norm=True))],
    "gauss_transform": [
        lambda s, i, y: torchops.gauss_transform(s, i, True, mask=y != 1, query=i[:1, :, 1:] * 40)
    ],
    "bilateral_upsample": [
        lambda s, i, y: torchops.bilateral_upsample(
            s, torch.cat([i, i, i], 3), sigma_spatial=2, sigma_color=0.5, mask=y != 1
        )
    ],
    "bilateral_filter": [
        lambda s, i, y: torchops.bilateral_filter(s, sigma_spatial=(2, 3), sigma_color=1.5)
    ],
    "BilateralFilter": [
        lambda m, s, i, y: m(s, i, mask=y != 1),
        lambda: torchops.BilateralFilter(2, 0.5, learnable=True),
    ],
    "dense_crf": [lambda s, i, y: torchops.dense_crf(s, i, sigma_color=0.5, iterations=2)],
    "DenseCRF": [
        lambda m, s, i, y: m(s, i, mask=y != 1),
        lambda: torchops.DenseCRF(3, sigma_color=0.5, iterations=2),
    ],
    "mean_field": [lambda s, i, y: torchops.mean_field(s, [(i, 2.0)], iterations=2)],
    "dense_crf_loss": [
        lambda s, i, y: torchops.dense_crf_loss(s, i, sigma_color=0.5, scale_factor=0.5)
    ],
    "DenseCRFLoss": [lambda m, s, i, y: m(s, i), lambda: torchops.DenseCRFLoss(sigma_color=0.5)],
    "rloss.DenseCRFLoss": [
        lambda m, s, i, y: m(i * 255, s.softmax(1), (y != 1).float()),
        lambda: rloss.DenseCRFLoss(0.5, 50, 10, 0.5),
    ],
    "logits_from_labels": [
        lambda s, i, y: s.sum(1, keepdim=True) * torchops.logits_from_labels(y, 4, ignore_index=1)
    ],
    "vocab_parallel_cross_entropy": [
        lambda s, i, y: torchops.vocab_parallel_cross_entropy(s.permute(0, 2, 3, 1), y)
    ],
}


def model(name):
    function, *make_module = CALLS[name]
    return Model(function, *[make() for make in make_module]).eval()


def result_and_gradients(module, scores, image, labels):
    """The gradients of the inputs and of the parameters, with zeros for those that are unused."""
    tensors = [scores.detach().requires_grad_(), image.detach().requires_grad_()]
    result = module(*tensors, labels)
    tensors += [parameter for _, parameter in sorted(module.named_parameters())]
    return result, torch.autograd.grad(result.sin().sum(), tensors, materialize_grads=True)
