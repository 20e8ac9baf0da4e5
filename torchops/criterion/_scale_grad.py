"""scale_grad: the identity, with a scaled gradient."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchops._checks import FLOAT_DTYPES, check_tensor
from torchops._harness import Differentiable, Operator, PublicFunction, modes
from torchops._harness.subclasses import call_on_subclasses, has_subclass

Scale = float | Tensor

_INPUT_DTYPES = (*FLOAT_DTYPES, torch.complex64, torch.complex128)
_VIEWABLE = (torch.strided, torch.jagged)
_FLOAT32_MAX = torch.finfo(torch.float32).max


class ScaleGrad(Differentiable):
    """A copy, since `torch.export` keeps no trace of a Function that only returns its input."""

    name = "scale_grad"
    differentiable = ("input",)
    has_kernels = False

    class Inputs(NamedTuple):
        input: Tensor
        scale: Tensor

    class Saved(NamedTuple):
        """The scale's snapshot: one of the two."""

        number: float | None
        tensor: Tensor | None

    def reference(self, inputs: Inputs) -> Tensor:
        return inputs.input.clone()

    composite = reference

    def shapes(self, inputs: Inputs) -> Tensor:
        return torch.empty_like(inputs.input)

    def vmap(self, inputs: Inputs, dims: Any, size: int) -> tuple[Tensor, int | None]:
        scale = inputs.scale if dims.scale is None else inputs.input.new_ones(())
        return self.dispatch(inputs._replace(scale=scale)), dims.input

    def save(self, inputs: Inputs, output: Tensor, wanted: Sequence[bool]) -> Saved:
        scale = snapshot(inputs.scale)
        return self.Saved(None, scale) if isinstance(scale, Tensor) else self.Saved(scale, None)

    def backward(self, saved: Any, upstream: Tensor, wanted: Sequence[bool] = ()) -> list[Tensor]:
        return [times(upstream, saved.number if saved.tensor is None else saved.tensor)]

    def tangent(self, saved: Saved, of_input: Tensor) -> Tensor:
        return self.backward(saved, of_input)[0].clone()


class Snapshot(Operator):
    """A compiler may put off a plain clone until backward, but not an operator of ours."""

    name = "snapshot"
    has_kernels = False

    class Inputs(NamedTuple):
        scale: Tensor

    def reference(self, inputs: Inputs) -> Tensor:
        return inputs.scale.clone()

    shapes = reference

    def vmap(self, inputs: Inputs, dims: Any, size: int) -> tuple[Tensor, int]:
        return self.dispatch(inputs), dims.scale


_scaled_copy = ScaleGrad()
_snapshot = Snapshot()


def scale_grad(input: Tensor, scale: Scale) -> Tensor:
    """Returns a copy of ``input`` whose gradient is multiplied by ``scale`` on its way back.

    A scale of -1 is a gradient reversal layer. A scale of 0 gives zeros, even for an infinite
    gradient. Forward-mode tangents are scaled alike.

    Args:
        input: a float or complex tensor of any shape.
        scale: a number, or a 0-dim tensor on the CPU or the input's device. It gets no gradient,
            and backward uses the value that it has now.

    Raises:
        TypeError: ``input`` is not a float or complex tensor, or ``scale`` is not real, is a
            bool, or is an ``nn.Parameter`` that requires a gradient.
        ValueError: ``scale`` is a number that is not finite in float32, or a tensor that is not
            0-dim or is on another device.

    Examples:
        >>> x = torch.ones(2, requires_grad=True)
        >>> torchops.scale_grad(x, -0.5).sum().backward()
        >>> x.grad
        tensor([-0.5000, -0.5000])
    """
    if has_subclass(input, scale):
        return call_on_subclasses(scale_grad, locals())
    check_tensor("input", input, _INPUT_DTYPES)
    scale = as_tensor("scale", scale)
    if scale.device not in (input.device, torch.device("cpu")):
        raise ValueError(
            f"scale must be on the CPU or on input's device, {input.device}, got {scale.device}"
        )
    return _scaled_copy(input, scale)


def as_tensor(name: str, scale: Scale) -> Tensor:
    """Checks a scale, and returns it as a 0-dim tensor that needs no gradient."""
    if isinstance(scale, (float, int, numbers.Real)) and not isinstance(scale, bool):
        # In compiled code, a comparison could tie the graph to one value.
        if not (modes.is_compiled() or abs(float(scale)) <= _FLOAT32_MAX):
            raise ValueError(f"{name} must be finite in float32, got {scale}")
        # Unlike `torch.tensor`, a product lets a compiled graph take the number as an input.
        return torch.ones((), dtype=torch.float64, device="cpu") * scale
    if not isinstance(scale, Tensor) or scale.is_complex() or scale.dtype == torch.bool:
        got = scale.dtype if isinstance(scale, Tensor) else type(scale).__name__
        raise TypeError(f"{name} must be a real number or a 0-dim tensor, got {got}")
    if scale.dim() != 0:
        raise ValueError(
            f"{name} must be a number or a 0-dim tensor, got shape {tuple(scale.shape)}"
        )
    if isinstance(scale, nn.Parameter) and scale.requires_grad:
        raise never_learns(name)
    return scale.detach()


def never_learns(name: str) -> TypeError:
    return TypeError(
        f"{name} gets no gradient, so an nn.Parameter or a tensor that requires one would never "
        f"learn; pass its .detach(), or multiply the loss by it instead"
    )


def is_differentiated(tensor: Tensor) -> bool:
    return modes.is_differentiated(tensor) and (tensor.is_floating_point() or tensor.is_complex())


def snapshot(scale: Tensor) -> Scale:
    """The value that it has now: a number, where reading that is free."""
    if scale.is_cpu and modes.is_concrete(scale):
        return scale.item()
    copy: Tensor = scale.detach() if modes.is_onnx() else _snapshot(scale.detach())
    return copy


def times(gradient: Tensor, scale: Scale) -> Tensor:
    if type(scale) is float or not isinstance(scale, Tensor):
        if scale == 0:
            return torch.zeros_like(gradient)
        return gradient if scale == 1 else gradient * float(scale)
    if scale.device != gradient.device:  # not every device has float64
        wide = gradient.dtype in (torch.float64, torch.complex128)
        scale = scale.to(gradient.device, torch.float64 if wide else torch.float32)
    if gradient.is_sparse:  # as from an embedding; `where` does not take it
        gradient = gradient.coalesce().clone()
        gradient.values().copy_(times(gradient.values(), scale))
        return gradient
    # Half types are multiplied in float32, where a small scale does not round to 0.
    product = gradient.to(torch.promote_types(gradient.dtype, torch.float32)) * scale
    return torch.where(scale == 0, 0, product.to(gradient.dtype))


class ScaleGradFunction(PublicFunction):
    """``ScaleGradFunction.apply(input, scale)`` is `scale_grad` as a
    `torch.autograd.Function`, with its shapes and errors.

    Examples:
        >>> x = torch.ones(2, requires_grad=True)
        >>> torchops.ScaleGradFunction.apply(x, 3.0).sum().backward()
        >>> x.grad
        tensor([3., 3.])
    """

    operator = _scaled_copy
    places = (0,)

    @staticmethod
    def forward(input: Tensor, scale: Scale) -> Any:
        return scale_grad(input, scale)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        input, scale = inputs
        ScaleGradFunction.save_all(ctx, ScaleGrad.Inputs(input, as_tensor("scale", scale)), output)
        ctx.set_materialize_grads(True)  # The scale alone may have a tangent.


class _ScaledView(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, scale: Scale) -> Any:
        # Not saved: a view may be made in a checkpoint, whose second run must save just as much.
        ctx.scale = scale
        return input.view_as(input) if input.layout in _VIEWABLE else input.detach()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return times(upstream, ctx.scale), None


def view_maker() -> Callable[[Tensor, Scale], Tensor]:
    """`scale_grad` of a snapshot, without the copy unless the call is exported or transformed."""
    if modes.is_exported() or modes.is_transformed():
        return scale_grad
    return _ScaledView.apply


class Scaled:
    """A tensor that comes twice stays one: attention, for one, computes otherwise if `q is k`."""

    def __init__(self, scale: Scale, make: Callable[[Tensor, Scale], Tensor]) -> None:
        self.scale, self.make = scale, make
        self.made: dict[Tensor, Tensor] = {}

    def of(self, tensor: Tensor) -> Tensor:
        if not is_differentiated(tensor):
            return tensor
        scaled = self.made.get(tensor)
        if scaled is None:
            scaled = self.made[tensor] = self.make(tensor, self.scale)
        return scaled
