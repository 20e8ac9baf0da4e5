"""softmax, log_softmax, and their Function and Module."""

from typing import Any

import torch
from torch import Tensor, nn

from torchops._checks import (
    check_choice,
    check_flag,
    check_integer,
    check_result_dtype,
    check_tensor,
)
from torchops._harness import PublicFunction, modes
from torchops._harness.subclasses import call_on_subclasses, has_subclass
from torchops._numerics import compute_dtype
from torchops.logits import _softmax_operator
from torchops.logits._conventions import HALF_DTYPES, cast_for_result, result_dtype
from torchops.logits._mesh import Spread, has_dtensor


def softmax(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """Returns ``exp(input) / exp(input).sum(dim)``, as `torch.softmax` does.

    Args:
        input: any shape and strides; float32, float64, float16 or bfloat16. A DTensor stays
            sharded as it is.
        dim: the axis of the classes.
        dtype: the type to cast ``input`` to first. Half types reach float32 without a copy.

    Returns:
        A tensor of the input's shape and memory format. Its dtype is ``dtype``, or else the
        input's; under CUDA autocast half types give float32, as in torch.

    Raises:
        TypeError: ``input`` or ``dtype`` is not of a float type, or ``dim`` is not an integer.
        ValueError: ``input`` has no axis ``dim``.

    Examples:
        >>> torchops.softmax(torch.tensor([[1.0, 2.0, 3.0]]), dim=1)
        tensor([[0.0900, 0.2447, 0.6652]])
    """
    if has_subclass(input):
        return call_on_subclasses(softmax, locals())
    return _softmax(input, dim, dtype, log=False)


def log_softmax(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """Returns the logarithm of `softmax`, whose arguments and errors it shares.

    It stays finite where the probabilities themselves would underflow.

    Examples:
        >>> torchops.log_softmax(torch.tensor([[0.0, 200.0]]), dim=1)
        tensor([[-200.,    0.]])
    """
    if has_subclass(input):
        return call_on_subclasses(log_softmax, locals())
    return _softmax(input, dim, dtype, log=True)


def _softmax(input: Tensor, dim: int, dtype: torch.dtype | None, log: bool) -> Tensor:
    widen = False
    if isinstance(input, Tensor):
        if dtype is not None:
            check_result_dtype(dtype)
            input, widen = cast_for_result(input, dtype)
        elif input.dtype in HALF_DTYPES:
            widen = input.is_cuda and torch.is_autocast_enabled("cuda")
    axis = _checked_axis(input, dim)
    run = _on_mesh if has_dtensor(input) else _softmax_operator.softmax
    if input.dim() == 0:
        return run(input[None], axis, log, widen)[0]
    return run(input, axis, log, widen)


def _on_mesh(input: Tensor, axis: int, log: bool, widen: bool) -> Tensor:
    spread = Spread([input], rows=(input, axis), classes=(input, axis))
    own = spread.local(input, True, axis)
    if not spread.splits_classes:
        return spread.whole(_softmax_operator.softmax(own, axis, log, widen), input.shape, axis)
    own = own.to(compute_dtype(own))
    lowest = own.new_full((*own.shape[:axis], 1, *own.shape[axis + 1 :]), -torch.inf)
    maximum = own.detach().amax(axis, keepdim=True) if own.shape[axis] else lowest
    shifted = own - spread.over_classes(maximum, "max")
    exponentials = shifted.exp()
    total = spread.over_classes(exponentials.sum(axis, keepdim=True), "sum")
    own = shifted - total.log() if log else exponentials / total
    return spread.whole(own.to(result_dtype(input, widen)), input.shape, axis)


def _checked_axis(input: Tensor, dim: int) -> int:
    check_tensor("input", input)
    dim = check_integer("dim", dim)
    axes = max(input.dim(), 1)
    if not -axes <= dim < axes:
        raise ValueError(
            f"dim must be from {-axes} to {axes - 1} for an input of shape {tuple(input.shape)}, "
            f"got {dim}"
        )
    if dim < 0:
        modes.fix_in_trace(input, axes=[])
    return dim % axes


class SoftmaxFunction(PublicFunction):
    """``SoftmaxFunction.apply(input, dim, log)`` is `softmax`, or with ``log``,
    `log_softmax`, as a `torch.autograd.Function`.

    ``input`` has one axis or more, and the result has its shape and dtype.

    Examples:
        >>> torchops.SoftmaxFunction.apply(torch.zeros(1, 4), 1, False)
        tensor([[0.2500, 0.2500, 0.2500, 0.2500]])
    """

    operator = _softmax_operator.softmax
    places = (0,)

    @staticmethod
    def forward(input: Tensor, dim: int, log: bool) -> Any:
        axis = _checked_axis(input, dim)
        check_flag("log", log)
        if input.dim() == 0:
            raise ValueError("input must have at least one axis, got shape ()")
        return _softmax_operator.softmax(input, axis, bool(log), False)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        input, dim, log = inputs
        named = _softmax_operator.Softmax.Inputs(input, dim % input.dim(), bool(log), False)
        SoftmaxFunction.save_all(ctx, named, output)


class SoftmaxActivation(nn.Module):
    """Softmax over axis 1, as MXNet's operator of this name.

    Args:
        mode: ``"instance"`` takes ``(N, C)``. ``"channel"`` takes ``(N, C, *S)`` with one or more
            spatial axes, and normalises each position apart.

    Raises:
        ValueError: the mode is unknown, or the input has the wrong number of axes for it.

    Examples:
        >>> torchops.SoftmaxActivation("channel")(torch.zeros(1, 2, 3))
        tensor([[[0.5000, 0.5000, 0.5000],
                 [0.5000, 0.5000, 0.5000]]])
    """

    def __init__(self, mode: str = "instance") -> None:
        super().__init__()
        check_choice("mode", mode, ("instance", "channel"))
        self.mode = mode

    def forward(self, input: Tensor) -> Tensor:
        check_tensor("input", input)
        if input.dim() < 2 or (input.dim() == 2) != (self.mode == "instance"):
            expected = "(N, C)" if self.mode == "instance" else "(N, C, *S)"
            raise ValueError(
                f"input must have shape {expected} in {self.mode} mode, got {tuple(input.shape)}"
            )
        return softmax(input, 1)

    def extra_repr(self) -> str:
        return f"mode={self.mode!r}"
