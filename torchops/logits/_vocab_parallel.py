"""vocab_parallel_cross_entropy."""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from torchops._checks import check_flag, check_tensor
from torchops._harness import modes
from torchops._harness.subclasses import call_on_subclasses, has_subclass
from torchops.logits._loss_checks import check_ignore_index, check_target
from torchops.logits._loss_operator import Problem
from torchops.logits._mesh import refuse_dtensors
from torchops.logits._options import checked_options
from torchops.logits._ranks import Ranks
from torchops.logits._sharded import refuse_export, sharded_loss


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
    """`cross_entropy` of logits whose classes are spread over the ranks of a process group.

    Every rank calls it, and gets the same loss. Each then calls backward with the same upstream
    gradient, and gets the gradient of its own shard. Forward gathers five numbers per row;
    backward sends nothing. It has first derivatives only, and none for ``weight``.

    Args:
        input: this rank's logits ``(..., V_shard)``. Shards lie in rank order and may have any
            sizes, zero too.
        target: class indices ``(...)`` into the whole vocabulary, the same on every rank; or this
            rank's part of the probabilities, ``(..., V_shard)``.
        group: the process group. None is the default one.
        weight: a factor for each class: all of them, ``(V,)``, or this rank's, ``(V_shard,)``.
            The options after it are those of `cross_entropy`.

    Returns:
        One number, or ``(...)`` for ``"none"``. It is float32, or float64 for a float64 input.

    Raises:
        TypeError: an argument has the wrong type or dtype.
        ValueError: a shape, a device or an option is wrong, or the ranks' calls differ.
        IndexError: a class index is out of range.

    A mistake on one rank raises on all of them, and the group stays usable. On CUDA that holds for
    a group's first call. Later calls never wait for the GPU, so ranks that disagree and labels out
    of range then fail a device-side assertion.

    Examples:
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
    refuse_export("vocab_parallel_cross_entropy")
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
    with ranks.sharing_mistakes():
        options = checked_options(*settings)
        check_flag("inplace_backward", inplace_backward)
        refuse_dtensors("cross_entropy", input, target, weight)
        check_tensor("input", input)
        if input.dim() == 0:
            raise ValueError("input must have shape (..., V_shard), got ()")
        ranks.check_device(input)
        check_target(target, input, input.shape[:-1], input.shape)
        check_ignore_index(options.ignore_index, target)
    return sharded_loss(Problem(input, target, weight, options), ranks.group, inplace_backward)
