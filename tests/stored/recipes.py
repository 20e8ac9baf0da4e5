"""How each stored object is made and called.

`python -m tests.stored.recipes` stores them all for the current version. A release's file never
changes afterwards, and neither does a recipe: add new ones.
"""

import io
from pathlib import Path

import torch
from torch import nn

import torchops
from torchops.compat import mxnet, rloss

FOLDER = Path(__file__).parent
CONVOLUTION = 'type: "Convolution" convolution_param { num_output: 2 kernel_size: 3 }'
NET = f"""
    input: "data" input_shape {{ dim: [1, 3, 4, 5] }}
    layer {{ name: "conv/1" bottom: "data" top: "x" {CONVOLUTION} }}
    layer {{ name: "norm" type: "BatchNorm" bottom: "x" top: "x" }}
    layer {{ name: "scale" type: "Scale" bottom: "x" top: "x" scale_param {{ bias_term: true }} }}
    layer {{ name: "prob" type: "Softmax" bottom: "x" top: "prob" }}"""
LOSS_OPTIONS = {"ignore_index": 1, "label_smoothing": 0.1, "z_loss": 0.01, "softcap": 5.0}


def make_inputs():
    return {
        "scores": torch.randn(2, 3, 4, 5, dtype=torch.float64),
        "image": torch.rand(2, 3, 4, 5, dtype=torch.float64),
        "labels": torch.randint(3, (2, 4, 5)),
        "mask": torch.rand(2, 4, 5) > 0.2,
    }


def caffe():
    import torchops.caffe

    return torchops.caffe


# By class: a constructor, and the inputs that it is called on.
MODULES = {
    "torchops.PermutohedralFilter": (
        lambda: torchops.PermutohedralFilter(True, pos_grad="smooth"),
        ["scores", "image"],
    ),
    "torchops.BilateralFilter": (
        lambda: torchops.BilateralFilter((2, 3), 0.5, learnable=True),
        ["scores", "image"],
    ),
    "torchops.DenseCRF": (
        lambda: torchops.DenseCRF(3, iterations=2, sigma_spatial=3.0, sigma_color=0.4),
        ["scores", "image"],
    ),
    "torchops.DenseCRFLoss": (
        lambda: torchops.DenseCRFLoss(sigma_spatial=3.0, sigma_color=0.4),
        ["scores", "image"],
    ),
    "torchops.SoftmaxActivation": (lambda: torchops.SoftmaxActivation("channel"), ["scores"]),
    "torchops.CrossEntropyLoss": (
        lambda: torchops.CrossEntropyLoss(torch.rand(3), reduction="sum", **LOSS_OPTIONS),
        ["scores", "labels"],
    ),
    "torchops.LinearCrossEntropyLoss": (
        lambda: torchops.LinearCrossEntropyLoss(
            5, 5, bias=True, weight=torch.rand(5), label_smoothing=0.1, chunk_size=7
        ),
        ["scores", "image"],
    ),
    "torchops.ScaledCriterion": (
        lambda: torchops.ScaledCriterion(nn.Bilinear(5, 5, 1), 0.3, param_grad_scale=2.0),
        ["scores", "image"],
    ),
    "torchops.compat.mxnet.TorchCriterion": (
        lambda: mxnet.TorchCriterion(nn.CrossEntropyLoss(torch.rand(3)), (4, 5), 0.5),
        ["scores", "labels"],
    ),
    "torchops.compat.rloss.DenseCRFLoss": (
        lambda: rloss.DenseCRFLoss(0.1, 0.4, 3.0, 1.0),
        ["image", "scores", "mask"],
    ),
    "torchops.caffe.CaffeOp": (
        lambda: caffe().CaffeOp(CONVOLUTION).build((1, 3, 4, 5)),
        ["scores"],
    ),
    "torchops.caffe.CaffeLoss": (
        lambda: caffe().CaffeLoss('type: "SoftmaxWithLoss" loss_weight: 2', 0.3),
        ["scores", "labels"],
    ),
    "torchops.caffe.CaffeNet": (lambda: caffe().CaffeNet(NET), ["scores"]),
}


def behaviour(module, name, inputs):
    """The result, and the gradients of the scores and of the parameters."""
    scores = inputs["scores"].clone().requires_grad_()
    result = module(*((inputs | {"scores": scores})[key] for key in MODULES[name][1]))
    result = result["prob"] if isinstance(result, dict) else result
    learned = [parameter for parameter in module.parameters() if parameter.requires_grad]
    return result.detach(), torch.autograd.grad(result.square().sum(), [scores, *learned])


def pickled(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def store(names=tuple(MODULES)):
    torch.manual_seed(0)
    inputs, modules = make_inputs(), {}
    for name in names:
        module = MODULES[name][0]().double()
        for tensor in module.state_dict().values():
            tensor += torch.rand_like(tensor) / 2  # as if trained
        modules[name] = {
            "pickle": pickled(module),
            "state_dict": module.state_dict(),
            "behaviour": behaviour(module, name, inputs),
        }
    lattice = torchops.Lattice(inputs["image"], mask=inputs["mask"], query=inputs["image"] / 2)
    filtered = lattice.filter(inputs["scores"])
    release = {"inputs": inputs, "modules": modules, "lattice": (pickled(lattice), filtered)}
    with (FOLDER / f"{torchops.__version__}.pt").open("xb") as file:
        torch.save(release, file)


if __name__ == "__main__":
    store()
