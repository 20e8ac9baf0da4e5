"""logits_from_labels."""

import math

import torch
from torch import Tensor

from torchops._checks import INTEGER_DTYPES, check_count, check_integer, check_number, check_tensor
from torchops._harness import modes
from torchops._harness.subclasses import call_on_subclasses, has_subclass


def logits_from_labels(
    labels: Tensor, num_classes: int, *, confidence: float = 0.7, ignore_index: int | None = None
) -> Tensor:
    """Turns a hard labelling, such as a coarse mask or scribbles, into logits for a CRF.

    Args:
        labels: ``(B, *S)``, integer or bool.
        num_classes: C. With 1, labels are 0 or 1, and the result is a binary logit.
        confidence: The probability of each point's label; the other classes share the rest.
        ignore_index: A label for points that are equally likely to be anything.

    Returns:
        float32 log-probabilities, ``(B, C, *S)``.

    Raises:
        IndexError: A label is neither a class nor ``ignore_index``.
        TypeError, ValueError: An argument has the wrong type, shape or range.

    Examples:
        >>> torchops.logits_from_labels(torch.tensor([[1, 255]]), 2, ignore_index=255).exp()
        tensor([[[0.3000, 0.5000],
                 [0.7000, 0.5000]]])
    """
    if has_subclass(labels):
        return call_on_subclasses(logits_from_labels, locals())
    check_tensor("labels", labels, (*INTEGER_DTYPES, torch.bool))
    if labels.dim() < 2:
        raise ValueError(f"labels must have shape (B, *S), got {tuple(labels.shape)}")
    classes = max(check_count("num_classes", num_classes, 1), 2)
    if not 0 < check_number("confidence", confidence) <= 1:
        raise ValueError(f"confidence must be above 0 and at most 1, got {confidence}")
    labels = labels.long().unsqueeze(1)
    ignored = torch.zeros_like(labels, dtype=torch.bool)
    if ignore_index is not None:
        ignored = labels == check_integer("ignore_index", ignore_index)
    strays = ((labels < 0) | (labels >= classes)) & ~ignored
    if modes.is_concrete(strays) and strays.any():
        stray = int(labels[strays][0])
        raise IndexError(
            f"labels holds {stray}, which is not a class from 0 to {classes - 1}; if it marks "
            f"unknown points, pass ignore_index={stray}"
        )

    rest = math.log((1 - confidence) / (classes - 1)) if confidence < 1 else -math.inf
    shape = (labels.shape[0], classes, *labels.shape[2:])
    logits = labels.new_full(shape, rest, dtype=torch.float32)
    # In a graph the scatter refuses strays, but ONNX's would count a negative one from the end.
    places = labels.masked_fill(strays, classes).masked_fill(ignored, 0)
    logits.scatter_(1, places, math.log(confidence))
    logits.masked_fill_(ignored, -math.log(classes))
    return logits[:, 1:] - logits[:, :1] if num_classes == 1 else logits
