"""linear_cross_entropy and its Module."""

import math
import sys
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from torchops._checks import check_count, check_device, check_flag, check_tensor
from torchops._harness import modes, private
from torchops._harness.subclasses import call_on_subclasses, has_subclass, is_plain_tensor
from torchops._numerics import compute_dtype, divide_or_zero
from torchops.logits._conventions import label_weights
from torchops.logits._cross_entropy import cross_entropy
from torchops.logits._linear_chunks import Operands, Wanted
from torchops.logits._linear_operator import linear_loss
from torchops.logits._loss_checks import check_ignore_index, check_target, check_weight
from torchops.logits._loss_module import LossModule
from torchops.logits._options import MEAN, NONE, SUM, LossOptions, checked_options

_LINEAR_FORWARD = nn.Linear.forward  # kept, since some libraries patch the class
_HOLDS_ALL_LOGITS = (
    "LinearCrossEntropyLoss cannot fuse a `linear` that has hooks, a forward of its own or a "
    "special kind of weight, so it calls that layer and holds all the logits in memory"
)


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    chunk_size: int | None = None,
) -> Tensor:
    """:func:`cross_entropy` of ``F.linear(input, linear_weight, linear_bias)``, a chunk of rows at
    a time, so that the full logits never exist.

    For ``"mean"`` and ``"sum"``, forward also computes the gradients that are needed, so evaluate
    under ``torch.no_grad()``. With ``create_graph=True``, in forward mode and under ``torch.func``,
    results are right but all the logits are held.

    Args:
        input: features ``(..., H)``; float32, float64, float16 or bfloat16.
        linear_weight: ``(V, H)``, of the input's dtype unless autocast is on.
        target: class indices ``(...)``, or float probabilities ``(..., V)``.
        linear_bias: ``(V,)``.
        weight: ``(V,)``, a factor for each class. It and the options from ``ignore_index`` to
            ``logit_scale`` are those of :func:`cross_entropy`.
        chunk_size: rows at a time. By default their logits take about ``2 * V * H`` bytes.

    Returns:
        One number, or ``(...)`` for ``"none"``. It is float32, or float64 for a float64 input.

    Raises:
        TypeError: an argument has the wrong type or dtype.
        ValueError: a shape, a device or an option's value is wrong.
        IndexError: a class index is out of range. On CUDA that is a device-side assertion.

    Example:
        >>> hidden, embedding = torch.randn(2, 16, 32), torch.zeros(1000, 32)
        >>> torchops.linear_cross_entropy(hidden, embedding, torch.randint(1000, (2, 16)))
        tensor(6.9078)
    """
    if has_subclass(input, linear_weight, target, linear_bias, weight):
        return call_on_subclasses(linear_cross_entropy, locals())
    options = checked_options(
        ignore_index, reduction, label_smoothing, z_loss, softcap, logit_scale
    )
    chunk_size = _checked_chunk_size(chunk_size)
    dtype = _check_layer(input, linear_weight, linear_bias)
    row_shape, (classes, features) = input.shape[:-1], linear_weight.shape
    check_target(target, input, row_shape, (*row_shape, classes))
    check_ignore_index(options.ignore_index, target)
    if weight is not None:
        check_weight(weight, input, classes)
        weight = weight.to(compute_dtype(input))

    rows = math.prod(row_shape)
    target = target.reshape(rows, *target.shape[len(row_shape) :])
    operands = Operands(input.reshape(rows, features), linear_weight, linear_bias, target, weight)
    if options.reduction == NONE:
        loss = _in_shape(_rows_or_sum(operands, options, dtype, chunk_size), row_shape)
    else:
        loss = _rows_or_sum(operands, options._replace(reduction=SUM), dtype, chunk_size)
    if options.reduction == MEAN:
        loss = _mean(loss, target, weight, options.ignore_index)
    return loss


def _rows_or_sum(
    operands: Operands, options: LossOptions, dtype: torch.dtype, chunk_size: int | None
) -> Tensor:
    wanted = [options.reduction == SUM and modes.prepares_backward(tensor) for tensor in operands]
    return linear_loss(operands, options, dtype, chunk_size, Wanted(*wanted))


def _in_shape(losses: Tensor, row_shape: torch.Size) -> Tensor:
    # FSDP loses its hook on a view that is changed in place.
    return losses.view(row_shape).clone()


def _mean(total: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    if target.is_floating_point():
        return divide_or_zero(total, total.new_full((), target.shape[0]))
    divisor = label_weights(target, weight, ignore_index).sum()
    return divide_or_zero(total, divisor.to(total.dtype))


def _checked_chunk_size(chunk_size: int | None) -> int | None:
    return (
        None if chunk_size is None else min(check_count("chunk_size", chunk_size, 1), sys.maxsize)
    )


def _product_dtype(tensor: Tensor) -> torch.dtype:
    if modes.autocasts(tensor) and tensor.dtype != torch.float64:
        return torch.get_autocast_dtype(tensor.device.type)
    return tensor.dtype


def _check_layer(input: Tensor, linear_weight: Tensor, linear_bias: Tensor | None) -> torch.dtype:
    """Returns the dtype that `F.linear` would work in."""
    check_tensor("input", input)
    parameters = {"linear_weight": linear_weight}
    if linear_bias is not None:
        parameters["linear_bias"] = linear_bias
    for name, tensor in parameters.items():
        check_tensor(name, tensor)
        check_device(name, tensor, "input", input.device)
        if _product_dtype(tensor) != _product_dtype(input):
            raise TypeError(f"{name} must have input's dtype, {input.dtype}, got {tensor.dtype}")
    shape = linear_weight.shape
    if input.dim() == 0 or len(shape) != 2 or shape[0] == 0 or shape[1] != input.shape[-1]:
        raise ValueError(
            "input must have shape (..., H) and linear_weight (V, H) with V > 0, got "
            f"{tuple(input.shape)} and {tuple(shape)}"
        )
    if linear_bias is not None and linear_bias.shape != shape[:1]:
        raise ValueError(
            f"linear_bias must have shape ({shape[0]},), got {tuple(linear_bias.shape)}"
        )
    return _product_dtype(input)


def _is_plain_linear(layer: nn.Module) -> bool:
    """Whether calling it is `F.linear` of its `weight` and `bias`, and nothing else."""
    kind = type(layer)
    if not issubclass(kind, nn.Linear):
        return False
    is_inherited = kind.forward is _LINEAR_FORWARD and kind.__call__ is nn.Module.__call__
    return is_inherited and private.calls_only_forward((layer,))


class LinearCrossEntropyLoss(LossModule):
    """An output layer and its loss: :func:`linear_cross_entropy` as a Module.

    It takes that function's options, and ``forward(input, target)`` has its shapes and errors.
    ``.linear`` is an :class:`torch.nn.Linear`: tie its weight to an embedding, or call it for the
    logits. ``weight``, the class weights, is a buffer.

    The result is always the loss of ``.linear(input)``. If that call is more than a product, as
    with hooks, pruning or an adapter, it is made: then all the logits are held, and a warning says
    so once.

    Example:
        >>> embedding = torch.nn.Embedding(1000, 32)
        >>> head = torchops.LinearCrossEntropyLoss(32, 1000, reduction="none")
        >>> head.linear.weight = embedding.weight
        >>> tokens = torch.randint(1000, (2, 17))
        >>> head(embedding(tokens[:, :-1]), tokens[:, 1:]).shape
        torch.Size([2, 16])
    """

    _has_warned = False

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        bias: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        z_loss: float = 0.0,
        softcap: float | None = None,
        logit_scale: float = 1.0,
        chunk_size: int | None = None,
    ) -> None:
        super().__init__(
            weight, ignore_index, reduction, label_smoothing, z_loss, softcap, logit_scale
        )
        in_features = check_count("in_features", in_features, 1)
        num_classes = check_count("num_classes", num_classes, 1)
        check_flag("bias", bias)
        self.chunk_size = _checked_chunk_size(chunk_size)
        if weight is not None:
            check_weight(weight, weight, num_classes)
            self.weight = weight.to(device)
        self.linear = nn.Linear(in_features, num_classes, bias, device, dtype)

    def _options(self) -> dict[str, Any]:
        return {**super()._options(), "chunk_size": self.chunk_size}

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        linear = self.linear
        if _is_plain_linear(linear):
            # Read once: a parametrization is computed at each read, and may have a state.
            linear_weight, bias = linear.weight, linear.bias
            if is_plain_tensor(linear_weight) and (bias is None or is_plain_tensor(bias)):
                options = self._options()
                return linear_cross_entropy(
                    input, linear_weight, target, linear_bias=bias, weight=self.weight, **options
                )
        return self._loss_of_logits(linear(input), target)

    def _loss_of_logits(self, logits: Tensor, target: Tensor) -> Tensor:
        check_tensor("linear's result", logits)
        row_shape, classes = logits.shape[:-1], logits.shape[-1]
        check_target(target, logits, row_shape, logits.shape)
        if not self._has_warned and not modes.is_compiled():
            self._has_warned = True
            warnings.warn(_HOLDS_ALL_LOGITS, RuntimeWarning, stacklevel=5)  # past Module's call
        rows = math.prod(row_shape)
        loss = cross_entropy(
            logits.reshape(rows, classes),
            target.reshape(rows, *target.shape[len(row_shape) :]),
            self.weight,
            dtype=compute_dtype(logits),
            **super()._options(),
        )
        return _in_shape(loss, row_shape) if self._options()["reduction"] == "none" else loss

    def extra_repr(self) -> str:
        return self._describe_options(linear_cross_entropy)
