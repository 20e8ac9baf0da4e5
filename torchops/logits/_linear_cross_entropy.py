"""linear_cross_entropy and its Module."""

import math
import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torchops._checks import check_count, check_flag, check_tensor
from torchops._harness import modes, private
from torchops._harness.subclasses import call_on_subclasses, has_subclass
from torchops._numerics import compute_dtype, divide_or_zero
from torchops.logits._conventions import mean_divisor
from torchops.logits._cross_entropy import cross_entropy
from torchops.logits._linear_checks import checked_chunk_size, checked_layer, in_rows, in_shape
from torchops.logits._linear_chunks import Layer
from torchops.logits._linear_loss_operator import linear_loss
from torchops.logits._linear_operator import wanted_in_forward
from torchops.logits._loss_checks import check_ignore_index, check_target, check_weight
from torchops.logits._loss_module import LossModule
from torchops.logits._mesh import Spread, has_dtensor, refuse_dtensors
from torchops.logits._options import MEAN, NONE, LossOptions, checked_options, summed
from torchops.logits._plain_linear import plain_parameters
from torchops.logits._ranks import Ranks
from torchops.logits._sharded import refuse_export, sharded_linear_loss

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
    group: "dist.ProcessGroup | None" = None,
) -> Tensor:
    """`cross_entropy` of ``F.linear(input, linear_weight, linear_bias)``, a chunk of rows at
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
            ``logit_scale`` are those of `cross_entropy`.
        chunk_size: rows at a time. By default their logits take about ``2 * V * H`` bytes.
        group: a process group, such as ``dist.group.WORLD``, over which the classes are spread.
            ``linear_weight`` and ``linear_bias`` are then this rank's classes, and the rest is as
            in `vocab_parallel_cross_entropy`. The input's gradient comes back summed over
            the ranks. DTensors need no group: they may be sharded over rows, classes or both.

    Returns:
        One number, or ``(...)`` for ``"none"``. It is float32, or float64 for a float64 input.

    Raises:
        TypeError: an argument has the wrong type or dtype.
        ValueError: a shape, a device or an option's value is wrong.
        IndexError: a class index is out of range. On CUDA that is a device-side assertion.

    Examples:
        >>> hidden, embedding = torch.randn(2, 16, 32), torch.zeros(1000, 32)
        >>> torchops.linear_cross_entropy(hidden, embedding, torch.randint(1000, (2, 16)))
        tensor(6.9078)
    """
    if has_subclass(input, linear_weight, target, linear_bias, weight):
        return call_on_subclasses(linear_cross_entropy, locals())
    settings = (ignore_index, reduction, label_smoothing, z_loss, softcap, logit_scale)
    tensors = (input, linear_weight, linear_bias, target, weight)
    if group is not None:
        refuse_export("linear_cross_entropy with a group")
        sharded: Tensor = modes.uncompiled(_in_group)(tensors, settings, chunk_size, group)
        return sharded
    layer, options, chunk_size = _checked(tensors, settings, chunk_size, is_shard=False)
    if weight is not None:
        check_weight(weight, input, linear_weight.shape[0])
        weight = weight.to(compute_dtype(input))
    if has_dtensor(*tensors):
        return _on_mesh(layer, target, weight, options, chunk_size)
    loss = _rows_or_sum(layer, target, weight, summed(options), chunk_size)
    if options.reduction != MEAN:
        return loss
    divisor = mean_divisor(target, weight, options.ignore_index, math.prod(input.shape[:-1]))
    return divide_or_zero(loss, divisor.to(loss.dtype))


def _checked(
    tensors: tuple[Any, ...], settings: tuple[Any, ...], chunk_size: int | None, is_shard: bool
) -> tuple[Layer, LossOptions, int | None]:
    input, linear_weight, linear_bias, target, _ = tensors
    options, chunk_size = checked_options(*settings), checked_chunk_size(chunk_size)
    layer = checked_layer(input, linear_weight, linear_bias, is_shard=is_shard)
    check_target(target, input, input.shape[:-1], (*input.shape[:-1], linear_weight.shape[0]))
    check_ignore_index(options.ignore_index, target)
    return layer, options, chunk_size


def _rows_or_sum(
    layer: Layer, target: Tensor, weight: Tensor | None, options: LossOptions, size: int | None
) -> Tensor:
    row_shape, layer = layer.input.shape[:-1], in_rows(layer)
    target = target.reshape(math.prod(row_shape), *target.shape[len(row_shape) :])
    wanted = wanted_in_forward(options.reduction != NONE, *layer[:3], target, weight)
    loss = linear_loss(layer, target, weight, options, size, wanted)
    return in_shape(loss, row_shape) if options.reduction == NONE else loss


def _in_group(
    tensors: tuple[Any, ...], settings: tuple[Any, ...], size: int | None, group: Any
) -> Tensor:
    input, *_, target, weight = tensors
    with Ranks(group, input).sharing_mistakes():
        refuse_dtensors("linear_cross_entropy", *tensors)
        layer, options, size = _checked(tensors, settings, size, is_shard=True)
    return sharded_linear_loss(layer, target, weight, options, size, group)


def _on_mesh(
    layer: Layer, target: Tensor, weight: Tensor | None, options: LossOptions, size: int | None
) -> Tensor:
    input, linear_weight, last = layer.input, layer.linear_weight, layer.input.dim() - 1
    spread = Spread((*layer[:3], target, weight), rows=(input, last), classes=(linear_weight, 0))
    target = spread.local_target(target, last, linear_weight.shape[0], options.ignore_index)
    layer, weight = spread.local_layer(layer), spread.local(weight, False)
    own = (layer, target, weight, summed(options), size)
    if spread.splits_classes:
        refuse_export("linear_cross_entropy with sharded classes")
        loss = modes.uncompiled(sharded_linear_loss)(*own, spread.group)
    else:
        loss = _rows_or_sum(*own)
    return spread.loss(loss, target, weight, options, math.prod(layer.input.shape[:-1]))


class LinearCrossEntropyLoss(LossModule):
    """An output layer and its loss: `linear_cross_entropy` as a Module.

    It takes that function's options, and ``forward(input, target)`` has its shapes and errors.
    ``.linear`` is an `torch.nn.Linear`: tie its weight to an embedding, or call it for the
    logits. ``weight``, the class weights, is a buffer.

    The result is always the loss of ``.linear(input)``. If that call is more than a product, as
    with hooks, pruning or an adapter, it is made: then all the logits are held, and a warning says
    so once.

    Examples:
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
        self.chunk_size = checked_chunk_size(chunk_size)
        if weight is not None:
            check_weight(weight, weight, num_classes)
            self.weight = weight.to(device)
        self.linear = nn.Linear(in_features, num_classes, bias, device, dtype)

    def _options(self) -> dict[str, Any]:
        return {**super()._options(), "chunk_size": self.chunk_size}

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        linear = self.linear
        parameters = plain_parameters(linear) if private.calls_only_forward((linear,)) else None
        if parameters is None:
            return self._loss_of_logits(linear(input), target)
        options = self._options()
        return linear_cross_entropy(
            input, parameters[0], target, linear_bias=parameters[1], weight=self.weight, **options
        )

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
        return in_shape(loss, row_shape) if self._options()["reduction"] == "none" else loss

    def extra_repr(self) -> str:
        return self._describe_options(linear_cross_entropy)
