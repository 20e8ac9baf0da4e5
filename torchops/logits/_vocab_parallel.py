"""vocab_parallel_cross_entropy: its checks, which every rank passes or fails together."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchops._checks import check_device, check_flag, check_tensor
from torchops._harness import memory, modes
from torchops._harness.subclasses import call_on_subclasses, has_subclass
from torchops._numerics import compute_dtype, divide_or_zero
from torchops.logits._conventions import bad_label
from torchops.logits._loss_checks import check_ignore_index, check_target
from torchops.logits._options import MEAN, NONE, LossOptions, checked_options
from torchops.logits._ranks import Ranks
from torchops.logits._sharded import Shard, ShardedCrossEntropy

_NO_WEIGHT = -1


def vocab_parallel_cross_entropy(
    input: Tensor,
    target: Tensor,
    group: "dist.ProcessGroup | None" = None,
    *,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    inplace_backward: bool = False,
) -> Tensor:
    """:func:`cross_entropy` of logits whose classes are spread over the ranks of a process group.

    Every rank calls it, and gets the same loss. Each then calls backward with the same upstream
    gradient, and gets the gradient of its own shard. Forward all-reduces five numbers a row;
    backward sends nothing. It has first derivatives only, and none for ``weight``.

    Args:
        input: this rank's logits ``(..., V_shard)``. Shards lie in rank order and may have any
            sizes, zero too.
        target: class indices ``(...)`` into the whole vocabulary, the same on every rank; or this
            rank's part of the probabilities, ``(..., V_shard)``.
        group: the process group. None is the default one.
        weight: a factor for each class: all of them, ``(V,)``, or this rank's, ``(V_shard,)``.
            The options after it are those of :func:`cross_entropy`.

    Returns:
        One number, or ``(...)`` for ``"none"``. It is float32, or float64 for a float64 input.

    Raises:
        TypeError: an argument has the wrong type or dtype.
        ValueError: a shape, a device or an option is wrong, or the ranks' calls differ.
        IndexError: a class index is out of range, on CUDA too.

    A mistake on one rank raises on all of them, and the group stays usable.

    Example:
        >>> import torch.distributed as dist
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        >>> shard = torch.tensor([[1.0, 2.0, 3.0, 4.0]])
        >>> torchops.vocab_parallel_cross_entropy(shard, torch.tensor([0]), label_smoothing=0.1)
        tensor(3.2902)
        >>> dist.destroy_process_group()
    """
    if has_subclass(input, target, weight):
        return call_on_subclasses(vocab_parallel_cross_entropy, locals())
    settings = (ignore_index, reduction, label_smoothing, z_loss, softcap, logit_scale)
    if modes.is_exported():
        raise NotImplementedError(
            "vocab_parallel_cross_entropy talks to other ranks, which no export or trace can hold"
        )
    # The checks read tensors and wait for other ranks, which a compiled graph cannot hold.
    loss: Tensor = modes.uncompiled(_loss)(input, target, group, weight, settings, inplace_backward)
    return loss


def _loss(
    input: Tensor,
    target: Tensor,
    group: "dist.ProcessGroup | None",
    weight: Tensor | None,
    settings: tuple[Any, ...],
    inplace_backward: bool,
) -> Tensor:
    ranks = Ranks(group, input)
    options, shard = _check_together(input, target, ranks, weight, settings, inplace_backward)
    row_shape, classes = input.shape[:-1], input.shape[-1]
    if weight is None:
        weight = input.new_ones(classes)
    elif len(weight) != classes:
        weight = weight.narrow(0, shard.first_class, classes)
    weight = weight.to(compute_dtype(input))
    # Asked first, since a view of our own would count as one more holder of the memory.
    may_overwrite = inplace_backward and memory.may_overwrite_in_backward(input, target, weight)
    logits = input.reshape(row_shape.numel(), classes)
    if inplace_backward and logits.data_ptr() != input.data_ptr():
        may_overwrite = memory.may_overwrite_in_backward(logits, target, weight)
    has_labels = not target.is_floating_point()
    target = target.reshape(-1).long() if has_labels else target.reshape(logits.shape)

    loss, target_weight = ShardedCrossEntropy.apply(  # type: ignore[no-untyped-call]
        logits, target, weight, options, shard, may_overwrite
    )
    loss = loss.view(row_shape) if options.reduction == NONE else loss.sum()
    if options.reduction == MEAN:
        divisor = target_weight.sum() if has_labels else loss.new_full((), len(logits))
        loss = divide_or_zero(loss, divisor)
    result: Tensor = loss
    return result


def _check_together(
    input: Tensor,
    target: Tensor,
    ranks: Ranks,
    weight: Tensor | None,
    settings: tuple[Any, ...],
    inplace_backward: bool,
) -> tuple[LossOptions, Shard]:
    mistake, description, numbers = None, "", [0] * 5
    try:
        options = checked_options(*settings)
        check_flag("inplace_backward", inplace_backward)
        _check_tensors(input, target, weight, ranks)
        check_ignore_index(options.ignore_index, target)
        description = _describe(input, target, weight, options, settings[1])
        numbers = [input.shape[-1], _NO_WEIGHT if weight is None else len(weight)]
        numbers += _summarise_labels(target, options.ignore_index)
    except Exception as error:  # whatever it is, the other ranks must hear of it
        mistake = error
    reports = ranks.agree(mistake, description, numbers)

    sizes = [report[0] for report in reports]
    classes = sum(sizes)
    if classes == 0:
        raise ValueError("input must have at least one class on some rank, got none")
    for rank, (size, weights, lowest, highest, _) in enumerate(reports):
        if weights not in (_NO_WEIGHT, size, classes):
            raise ValueError(
                f"on rank {rank}: weight must have shape ({classes},) for all classes or ({size},) "
                f"for that rank's, got ({weights},)"
            )
        if lowest < 0 or highest >= classes:
            raise bad_label(lowest if lowest < 0 else highest, classes, options.ignore_index)
    for rank, report in enumerate(reports):
        if report[-1] != reports[0][-1]:
            raise ValueError(f"target must be the same on every rank, but 0 and {rank} differ")
    return options, Shard(sum(sizes[: ranks.rank]), classes, ranks.group)


def _check_tensors(input: Tensor, target: Tensor, weight: Tensor | None, ranks: Ranks) -> None:
    if modes.is_transformed():
        raise NotImplementedError(
            "vocab_parallel_cross_entropy supports neither torch.func nor forward mode"
        )
    check_tensor("input", input)
    if input.dim() == 0:
        raise ValueError("input must have shape (..., V_shard), got ()")
    if input.device.type not in ranks.device_types:
        served = " or ".join(ranks.device_types)
        raise ValueError(f"input must be on {served}, which the group serves, got {input.device}")
    check_target(target, input, input.shape[:-1], input.shape)
    if weight is not None:
        check_tensor("weight", weight)
        check_device("weight", weight, "input", input.device)
        if weight.dim() != 1:
            raise ValueError(
                f"weight must have shape (V,) or (V_shard,), got {tuple(weight.shape)}"
            )
        if modes.needs_gradient(weight):
            raise ValueError("weight gets no gradient from the sharded loss; pass weight.detach()")


def _describe(
    input: Tensor, target: Tensor, weight: Tensor | None, options: LossOptions, reduction: str
) -> str:
    """What must be the same on every rank."""
    named = {**options._asdict(), "reduction": reduction, "softcap": options.softcap or None}
    facts = [
        f"{input.dtype} input on {input.device.type} with rows of shape {tuple(input.shape[:-1])}",
        "probabilities" if target.is_floating_point() else "class indices",
        "no weight" if weight is None else "a weight",
        *(f"{name}={value!r}" for name, value in named.items()),
    ]
    return ", ".join(facts)


def _summarise_labels(target: Tensor, ignore_index: int) -> list[int]:
    """The lowest and highest that count, and a checksum that depends on their order."""
    if target.is_floating_point() or target.numel() == 0:
        return [0, 0, 0]
    labels = target.reshape(-1).long()
    lowest, highest = labels.where(labels != ignore_index, 0).aminmax()
    # Multiply and shift, as in Fibonacci hashing; int64 wraps around.
    golden = -0x61C8864680B583EB
    mixed = (labels + torch.arange(len(labels), device=labels.device) * golden) * golden
    checksum = ((mixed ^ (mixed >> 29)) * golden).sum()
    return torch.stack([lowest, highest, checksum]).tolist()
