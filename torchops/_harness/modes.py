"""What torch is doing with a call: differentiating, transforming, compiling or exporting it."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from torchops._harness import private

# Whether `torch.compile` or `torch.export` is tracing. Not wrapped: where Dynamo skips the caller,
# it would still compile the wrapper, which would then say yes.
is_compiled: Callable[[], bool] = torch.compiler.is_compiling
is_jit_traced: Callable[[], bool] = torch.jit.is_tracing
records_gradients: Callable[[], bool] = torch.is_grad_enabled


def is_exported() -> bool:
    """Whether the call goes into a graph that is kept: by `torch.export`, ONNX or `jit.trace`."""
    if not torch.compiler.is_dynamo_compiling():
        return torch.compiler.is_exporting() or is_jit_traced()
    from torchops._harness import dynamo

    return bool(dynamo.is_exporting())


def is_recorded() -> bool:
    """Whether it goes into any graph."""
    return is_compiled() or is_jit_traced()


def is_fx_traced() -> bool:
    """Whether `make_fx` is recording, below autograd."""
    make_fx = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return make_fx is not None and make_fx.get_proxy_mode() is not None


def is_onnx() -> bool:
    return is_exported() and torch.onnx.is_in_onnx_export()


def is_transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is under way."""
    if not torch.compiler.is_dynamo_compiling():
        return private.is_transformed()
    from torchops._harness import dynamo

    return private.in_forward_mode() or bool(dynamo.has_transforms())


def is_plain() -> bool:
    """Neither recorded nor transformed."""
    return not (is_compiled() or is_jit_traced() or private.is_transformed())


def needs_gradient(*tensors: Tensor | None) -> bool:
    """Whether autograd will record a call on them."""
    if records_gradients():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def prepares_backward(*tensors: Tensor | None) -> bool:
    """Whether forward works ahead for their gradients. A trace must be the same either way."""
    return needs_gradient(*tensors) and not is_jit_traced()


def is_differentiated(*tensors: Tensor | None) -> bool:
    """Whether anything may differentiate a call on them. An exported graph's inputs come later."""
    return needs_gradient(*tensors) or is_transformed() or is_exported()


def may_differentiate() -> bool:
    """Whether steps on any tensor may be differentiated, as those of a backward pass can be."""
    return records_gradients() or is_transformed()


def has_plain_sizes(tensor: Tensor) -> bool:
    """Whether a path may be chosen by its sizes, without tying a graph to them."""
    return is_plain() and type(tensor) is Tensor


def is_concrete(tensor: Tensor) -> bool:
    """Whether reading the tensor's value is possible, and leaves no constant in a graph."""
    return has_plain_sizes(tensor) and not is_fx_traced()


def is_readable(tensor: Tensor) -> bool:
    """`is_concrete`, for one that needs no gradient: of the transforms, only vmap hides those."""
    if is_recorded() or is_fx_traced() or type(tensor) is not Tensor or tensor.is_meta:
        return False
    return all(transform in ("Grad", "Jvp") for transform in private.transforms())


def is_constant(number: Any) -> bool:
    """Whether a size or a float is the same in every run of the graph, if any, that is recorded."""
    if not is_compiled():
        return isinstance(number, (int, float))
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return has_static_value(number)


def autocasts(tensor: Tensor) -> bool:
    """Whether autocast is on for the tensor's device."""
    device = "cpu" if tensor.is_cpu else "cuda" if tensor.is_cuda else tensor.device.type
    return device != "meta" and torch.is_autocast_enabled(device)


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, behind a graph break if it is being compiled."""
    return torch.compiler.disable(function) if is_compiled() else function


def fix_in_trace(tensor: Tensor, axes: Iterable[int]) -> None:
    """Makes a `jit.trace` refuse another number of axes, or other sizes on those given."""
    if is_jit_traced() and not is_onnx():
        fixed = set(axes)
        _require_shape(tensor, [int(n) if i in fixed else -1 for i, n in enumerate(tensor.shape)])


@torch.jit.script_if_tracing  # type: ignore[untyped-decorator]
def _require_shape(tensor: Tensor, sizes: list[int]) -> Tensor:
    fits = tensor.dim() == len(sizes)
    for axis, size in enumerate(sizes):
        fits = fits and size in [-1, tensor.size(axis)]
    if not fits:
        raise ValueError(f"traced for shape {sizes}, where -1 is any size, got {tensor.size()}")
    return tensor
