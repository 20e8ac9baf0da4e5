import torch

import torchops
from tests.autograd_case import Case

LABELS = torch.tensor([2, 0, -100, 4])
MASK = torch.tensor([[[0, 2], [255, 1]], [[1, 1], [2, 0]]], dtype=torch.uint8)
TEACHER = [torch.arange(2.0 * rows).view(rows, 2).sin().bfloat16() for rows in (4, 5)]
AS_TORCH_DOES = {"cpu": torch.bfloat16, "cuda": torch.float32}
OPTIONS = {"label_smoothing": 0.1, "z_loss": 0.05, "softcap": 2.0, "logit_scale": 0.7}


def normal(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def positive(*shape):
    return torch.rand(*shape, dtype=torch.float64) + 0.2


def labelled(input):
    return torchops.cross_entropy(input, LABELS.to(input.device))


def masked(input, weight):
    return torchops.cross_entropy(input, MASK.to(input.device), weight, ignore_index=255, **OPTIONS)


def soft(input, target):
    return torchops.cross_entropy(input, target, reduction="none", **OPTIONS)


def soft_and_weighted(input, target, weight):
    return torchops.CrossEntropyLoss(weight, z_loss=0.1)(input, target)


def overwritten(input):
    return torchops.cross_entropy(
        input * 2, LABELS.to(input.device), reduction="sum", inplace_backward=True
    )


def per_row(input):
    return torchops.SoftmaxCrossEntropyFunction.apply(input, LABELS.to(input.device))[0]


def linear(input, linear_weight):
    return torchops.linear_cross_entropy(
        input, linear_weight, LABELS.to(input.device), chunk_size=2
    )


def linear_with_everything(input, linear_weight, linear_bias, weight):
    labels = LABELS.view(2, 2).to(input.device)
    tensors = {"linear_bias": linear_bias, "weight": weight}
    return torchops.linear_cross_entropy(input, linear_weight, labels, **tensors, **OPTIONS)


def linear_per_row(input, linear_weight, target):
    options = {"reduction": "none", "chunk_size": 2, **OPTIONS}
    return torchops.linear_cross_entropy(input, linear_weight, target, **options)


def linear_tied(embedding):
    labels = LABELS.to(embedding.device)
    return torchops.linear_cross_entropy(embedding[1:].tanh(), embedding, labels, reduction="sum")


def token_scores(input, linear_weight, linear_bias):
    options = {"linear_bias": linear_bias, "softcap": 2.0, "logit_scale": 0.7, "chunk_size": 3}
    labels = LABELS.view(2, 2).to(input.device)
    scores = torchops.linear_token_scores(input, linear_weight, labels, **options)
    return torch.stack(scores[:3]) + scores.argmax


def distilled(input, linear_weight, **options):
    teacher = [tensor.to(input) for tensor in TEACHER]
    return torchops.linear_kl_div(input, linear_weight, *teacher, chunk_size=2, **options)


def distilled_rows(input, linear_weight, linear_bias):
    options = {"mask": (LABELS >= 0).to(input.device), "temperature": 1.5, "reduction": "none"}
    return distilled(input, linear_weight, linear_bias=linear_bias, **options)


CASES = [
    Case("softmax", lambda x: torchops.softmax(x, -1), lambda: (normal(3, 5),), AS_TORCH_DOES),
    Case(
        "log_softmax",
        lambda x: torchops.log_softmax(x, 1),
        lambda: (normal(2, 3, 2),),
        AS_TORCH_DOES,
    ),
    Case(
        "SoftmaxActivation",
        torchops.SoftmaxActivation("channel"),
        lambda: (normal(1, 3, 2, 2).to(memory_format=torch.channels_last),),
        AS_TORCH_DOES,
    ),
    Case(
        "SoftmaxFunction",
        lambda x: torchops.SoftmaxFunction.apply(x, -2, True),
        lambda: (normal(4, 2),),
    ),
    Case("cross_entropy", labelled, lambda: (normal(4, 5),), torch.float32),
    Case("cross_entropy_mask", masked, lambda: (normal(2, 3, 2, 2), positive(3)), torch.float32),
    Case("cross_entropy_soft", soft, lambda: (normal(2, 3, 2), positive(2, 3, 2)), torch.float32),
    Case(
        "CrossEntropyLoss",
        soft_and_weighted,
        lambda: (normal(4), positive(4), positive(4)),
        torch.float32,
    ),
    Case("cross_entropy_inplace", overwritten, lambda: (normal(4, 5),), torch.float32),
    Case("SoftmaxCrossEntropyFunction", per_row, lambda: (normal(4, 5),), torch.float32),
    Case("linear_cross_entropy", linear, lambda: (normal(4, 3), normal(5, 3)), torch.float32),
    Case(
        "linear_cross_entropy_options",
        linear_with_everything,
        lambda: (normal(2, 2, 3), normal(5, 3), normal(5), positive(5)),
        torch.float32,
    ),
    Case(
        "linear_cross_entropy_rows",
        linear_per_row,
        lambda: (normal(3, 2), normal(4, 2), positive(3, 4)),
        torch.float32,
    ),
    Case("linear_cross_entropy_tied", linear_tied, lambda: (normal(5, 3),), torch.float32),
    Case(
        "linear_token_scores",
        token_scores,
        lambda: (normal(2, 2, 3), normal(5, 3), normal(5)),
        torch.float32,
    ),
    Case("linear_kl_div", distilled, lambda: (normal(4, 3), normal(5, 3)), torch.float32),
    Case(
        "linear_kl_div_rows",
        distilled_rows,
        lambda: (normal(4, 3), normal(5, 3), normal(5)),
        torch.float32,
    ),
]
