"""The loss from torch's own cross-entropy, in float64, with autograd for its gradients."""

import torch
import torch.nn.functional as F


def cross_entropy(
    input,
    target,
    weight=None,
    *,
    ignore_index=-100,
    reduction="mean",
    label_smoothing=0.0,
    z_loss=0.0,
    softcap=None,
    logit_scale=1.0,
):
    logits = input * logit_scale
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    weight = input.new_ones(input.shape[1]) if weight is None else weight
    if target.is_floating_point():
        target_weight = (target.movedim(1, -1) * weight).sum(-1)
        divisor = target_weight.numel()
    else:
        target = target.long()
        counted = target != ignore_index
        target_weight = weight[target * counted] * counted
        divisor = target_weight.sum()
    options = {"ignore_index": ignore_index, "label_smoothing": label_smoothing}
    losses = F.cross_entropy(logits, target, weight, reduction="none", **options)
    losses = losses + z_loss * target_weight * logits.logsumexp(1) ** 2
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / divisor}[reduction]
