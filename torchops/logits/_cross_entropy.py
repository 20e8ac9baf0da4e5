"""cross_entropy, and its Function and Module."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchops._checks import check_flag, check_result_dtype
from torchops._harness import PublicFunction, memory, modes
from torchops._harness.subclasses import call_on_subclasses, has_subclass
from torchops._numerics import compute_dtype
from torchops.logits import _loss_operator
from torchops.logits._conventions import HALF_DTYPES, cast_for_result, class_axis, result_dtype
from torchops.logits._loss_checks import (
    are_rows_and_labels,
    check_ignore_index,
    check_input_and_target,
    check_weight,
)
from torchops.logits._loss_module import LossModule
from torchops.logits._loss_operator import CrossEntropy, Problem
from torchops.logits._mesh import Spread, has_dtensor
from torchops.logits._options import LossOptions, checked_options, summed
from torchops.logits._sharded import refuse_export, sharded_loss


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    inplace_backward: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """A fused drop-in for `torch.nn.functional.cross_entropy`.

    Forward reads the logits once and keeps a few numbers per row; backward reads them once more and
    writes the gradient. DTensors may be sharded over rows or classes, and give a DTensor.

    Args:
        input: logits ``(C,)``, ``(N, C)`` or ``(N, C, *S)``; float32, float64, float16 or bfloat16.
        target: class indices ``()``, ``(N,)`` or ``(N, *S)``, as int64, int32, int16 or uint8; or
            float probabilities of the input's shape, which receive gradients.
        weight: ``(C,)``, a factor for each class.
        ignore_index: a class index whose rows count for nothing, whatever their logits hold.
        reduction: ``"none"``, ``"sum"`` or ``"mean"``. The mean divides by the summed weights of
            the counted indices, or for probabilities by the number of rows. Over nothing it is 0.
        label_smoothing: from 0 to 1, the share of the target that is spread over all classes.
        z_loss: adds ``z_loss * logsumexp(logits) ** 2`` to each row, times its target's weight.
        softcap: turns the scaled logits into ``softcap * tanh(logits / softcap)``.
        logit_scale: multiplies the input first.
        inplace_backward: lets backward write the gradient over ``input``. Autograd raises if it
            needs the logits after that, but your own code would read the gradient. It is ignored
            where it is unsafe, as for leaves, ``retain_graph``, checkpointing and compiled code.
        dtype: the result's dtype, to which ``input`` is cast first. Half types reach float32
            without a copy.

    Returns:
        One number, or for ``"none"`` one per row: ``()``, ``(N,)`` or ``(N, *S)``. Its dtype is
        ``dtype``, or else the input's; under autocast, half types then give float32.

    Raises:
        TypeError: an argument has the wrong type or dtype.
        ValueError: a shape, a device or an option's value is wrong.
        IndexError: a class index is out of range. On CUDA that is a device-side assertion.

    Examples:
        >>> logits = torch.tensor([[1.0, 2.0, 3.0], [11.0, 7.0, 5.0]])
        >>> torchops.cross_entropy(logits, torch.tensor([2, 0]))
        tensor(0.2141)
    """
    if has_subclass(input, target, weight):
        return call_on_subclasses(cross_entropy, locals())
    options = checked_options(
        ignore_index, reduction, label_smoothing, z_loss, softcap, logit_scale
    )
    if inplace_backward is not False:
        check_flag("inplace_backward", inplace_backward)
    if not are_rows_and_labels(input, target):
        target = target[0] if _is_one_label_in_a_list(input, target) else target
        check_input_and_target(input, target)
        check_ignore_index(options.ignore_index, target)
    if dtype is None:
        widen = input.dtype in HALF_DTYPES and modes.autocasts(input)
    else:
        check_result_dtype(dtype)
        input, widen = cast_for_result(input, dtype)
    if weight is not None:
        check_weight(weight, input, input.shape[class_axis(input)])
        weight = weight.to(compute_dtype(input))

    problem = Problem(input, target, weight, options)
    if has_dtensor(input, target, weight):
        return _on_mesh(problem).to(result_dtype(input, widen))
    if inplace_backward and memory.may_overwrite_in_backward(input, target, weight):
        return _loss_operator.overwriting_cross_entropy(problem, widen)
    return _loss_operator.cross_entropy(problem, widen)


def _on_mesh(problem: Problem) -> Tensor:
    input, target, weight, options = problem
    axis = class_axis(input)
    spread = Spread(problem[:3], rows=(input, axis), classes=(input, axis))
    target = spread.local_target(target, axis, input.shape[axis], options.ignore_index)
    input, weight = spread.local(input, True, axis), spread.local(weight, False)
    if not spread.splits_classes:
        loss = _loss_operator.cross_entropy(Problem(input, target, weight, summed(options)), True)
    else:
        refuse_export("cross_entropy with sharded classes")
        last = target.movedim(axis, -1) if target.is_floating_point() else target
        own = Problem(input.movedim(axis, -1), last, weight, summed(options))
        loss = modes.uncompiled(sharded_loss)(own, spread.group)
    rows = math.prod(input.shape[:axis] + input.shape[axis + 1 :])
    return spread.loss(loss, target, weight, options, rows)


def _is_one_label_in_a_list(input: object, target: object) -> bool:
    """Torch lets the target of an unbatched input have shape (1,)."""
    if not (isinstance(input, Tensor) and isinstance(target, Tensor)):
        return False
    return input.dim() == 1 and target.shape == (1,) and not target.is_floating_point()


class SoftmaxCrossEntropyFunction(PublicFunction):
    """``SoftmaxCrossEntropyFunction.apply(input, target)[0]`` is `cross_entropy` with
    ``reduction="none"``, as a `torch.autograd.Function`. Its other results are private.

    Examples:
        >>> logits = torch.tensor([[1.0, 2.0, 3.0], [11.0, 7.0, 5.0]])
        >>> torchops.SoftmaxCrossEntropyFunction.apply(logits, torch.tensor([2, 0]))[0]
        tensor([0.4076, 0.0206])
    """

    operator = _loss_operator.cross_entropy
    places = (0, 1, -1)

    @staticmethod
    def forward(input: Tensor, target: Tensor) -> Any:
        check_input_and_target(input, target)
        return tuple(_loss_operator.cross_entropy.outputs(_loss_of_each_row(input, target)))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        SoftmaxCrossEntropyFunction.save_all(ctx, _loss_of_each_row(*inputs), output)


def _loss_of_each_row(input: Tensor, target: Tensor) -> CrossEntropy.Inputs:
    return CrossEntropy.Inputs(Problem(input, target, None, LossOptions()), modes.autocasts(input))


class CrossEntropyLoss(LossModule):
    """`cross_entropy` as a Module: a drop-in for `torch.nn.CrossEntropyLoss`.

    It takes that function's options, and ``forward(input, target)`` has its shapes and errors.
    ``weight`` is a buffer, so it follows ``.to()`` and is in the ``state_dict``.

    Examples:
        >>> criterion = torchops.CrossEntropyLoss(ignore_index=255)
        >>> criterion(torch.zeros(1, 4, 8, 8), torch.ones(1, 8, 8, dtype=torch.uint8))
        tensor(1.3863)
    """

    dtype: torch.dtype | None = None  # for pickles that have none

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        z_loss: float = 0.0,
        softcap: float | None = None,
        logit_scale: float = 1.0,
        inplace_backward: bool = False,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            weight, ignore_index, reduction, label_smoothing, z_loss, softcap, logit_scale
        )
        check_flag("inplace_backward", inplace_backward)
        check_result_dtype(dtype)
        self.inplace_backward = inplace_backward
        self.dtype = dtype

    def _options(self) -> dict[str, Any]:
        options = super()._options()
        options["inplace_backward"] = self.inplace_backward
        options["dtype"] = self.dtype
        return options

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(input, target, self.weight, **self._options())

    def extra_repr(self) -> str:
        return self._describe_options(cross_entropy)
