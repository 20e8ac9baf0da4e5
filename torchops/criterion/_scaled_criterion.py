"""ScaledCriterion: any loss, with its value kept and its gradients scaled."""

import copy
import dataclasses
import threading
import weakref
from collections import UserDict, deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torchops import _library
from torchops._checks import check_callable
from torchops.criterion._scale_grad import Scale, as_tensor, scale_grad_without_copy

_SCALES = ("grad_scale", "param_grad_scale")
# A call swaps a criterion's parameters for scaled views, so threads must take turns with it.
_turns: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()


class ScaledCriterion(nn.Module):
    """Wraps a criterion so that its value is unchanged, bit for bit, and its gradients are scaled.

    ``forward(*args, **kwargs)`` hands its arguments to the criterion and returns what that returns.
    Tensors are found inside lists, tuples, deques, dicts, UserDicts and dataclasses too.

    Args:
        criterion: a Module or any other callable.
        grad_scale: multiplies the gradients of the inputs. A number or a 0-dim tensor.
        param_grad_scale: multiplies the gradients that a Module's own parameters get from this
            call. None follows ``grad_scale``.

    Both scales are buffers. Assigning to one, as in ``module.grad_scale = 0.3``, copies the value
    in, so compiled code sees it without recompiling. Backward uses the values that forward saw.

    Raises:
        TypeError: ``criterion`` is not callable, or a scale is not real.
        ValueError: a scale is a number that is not finite in float32, or is not 0-dim.

    Example:
        >>> criterion = torchops.ScaledCriterion(torch.nn.MSELoss(), grad_scale=0.1)
        >>> x = torch.ones(1, requires_grad=True)
        >>> loss = criterion(x, torch.zeros(1))
        >>> loss.backward()
        >>> loss.item(), x.grad
        (1.0, tensor([0.2000]))
    """

    grad_scale: Tensor
    param_grad_scale: Tensor | None

    def __init__(
        self,
        criterion: Callable[..., Any],
        grad_scale: Scale = 1.0,
        *,
        param_grad_scale: Scale | None = None,
    ) -> None:
        super().__init__()
        check_callable("criterion", criterion)
        self.criterion = criterion
        for name, scale in zip(_SCALES, (grad_scale, param_grad_scale), strict=True):
            self.register_buffer(name, None)
            setattr(self, name, scale)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in _SCALES or (name == "param_grad_scale" and value is None):
            return super().__setattr__(name, value)
        scale = as_tensor(name, value)
        buffer = getattr(self, name)
        if buffer is None or buffer.is_meta:
            beside = self.grad_scale if buffer is None and self.grad_scale is not None else scale
            super().__setattr__(name, _stored(scale, beside.device))
        elif scale.is_cpu:
            buffer.fill_(scale.item())  # unlike a copy, this does not wait for a GPU
        else:
            buffer.copy_(scale)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        # The scales follow `.to()` to another device, but `.half()` must not round them.
        scales = {name: scale for name in _SCALES if (scale := getattr(self, name)) is not None}
        for name, scale in scales.items():
            super().__setattr__(name, scale.float())
        try:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            for name, scale in scales.items():
                moved = getattr(self, name)
                if scale.device != moved.device:
                    scale = _stored(moved if scale.is_meta else scale, moved.device)
                super().__setattr__(name, scale)
        return self

    def _replicate_for_data_parallel(self) -> Any:
        # A replica lists no parameters, so their gradients would go unscaled.
        if any(parameter.requires_grad for parameter in self.parameters()):
            raise NotImplementedError(
                "ScaledCriterion cannot scale a criterion's parameters inside nn.DataParallel; "
                "call it outside, or use DistributedDataParallel"
            )
        return super()._replicate_for_data_parallel()  # type: ignore[no-untyped-call]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = _with_scaled_gradients((args, kwargs), self.grad_scale, [])
        if not isinstance(self.criterion, nn.Module):
            return self.criterion(*args, **kwargs)
        if torch.compiler.is_compiling() or next(self.criterion.parameters(), None) is None:
            return self._call_module(self.criterion, args, kwargs)
        with _turns.setdefault(self.criterion, threading.RLock()):
            return self._call_module(self.criterion, args, kwargs)

    def _call_module(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        scale = self.grad_scale if self.param_grad_scale is None else self.param_grad_scale
        parameters = {
            name: scale_grad_without_copy(parameter, scale)
            for name, parameter in module.named_parameters()
            if _is_differentiated(parameter)
        }
        if not parameters:
            return module(*args, **kwargs)
        return torch.func.functional_call(module, parameters, args, kwargs)

    def extra_repr(self) -> str:
        scales = [(name, getattr(self, name)) for name in _SCALES]
        return ", ".join(
            f"{name}={'...' if scale.is_meta else scale.item()}"
            for name, scale in scales
            if scale is not None
        )


def _stored(scale: Tensor, device: torch.device) -> Tensor:
    dtype = torch.float32 if device.type == "mps" else torch.float64
    with torch.inference_mode(False):  # or it could not be assigned to outside that mode
        return scale.to(device, dtype, copy=True)


def _parts(value: Any) -> dict[Any, Any]:
    if isinstance(value, (tuple, list, deque)):
        return dict(enumerate(value))
    if isinstance(value, (dict, UserDict)):
        return dict(value)
    if hasattr(type(value), "__dataclass_fields__"):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return {}


def _is_differentiated(value: Any) -> bool:
    if isinstance(value, Tensor):
        # An exported program may later be given inputs that need gradients.
        may_need_gradient = _library.needs_function(value) or torch.compiler.is_exporting()
        return may_need_gradient and (value.is_floating_point() or value.is_complex())
    return any(_is_differentiated(part) for part in _parts(value).values())


def _with_scaled_gradients(value: Any, scale: Tensor, seen: list[tuple[Tensor, Tensor]]) -> Any:
    """Rebuilds the containers that hold a differentiated tensor, and hands on all else as it is.

    A tensor that comes twice stays one tensor: attention, for one, computes otherwise if `q is k`.
    """
    if not _is_differentiated(value):
        return value
    if isinstance(value, Tensor):
        for original, scaled in seen:
            if original is value:
                return scaled
        seen.append((value, scale_grad_without_copy(value, scale)))
        return seen[-1][1]
    parts = {key: _with_scaled_gradients(part, scale, seen) for key, part in _parts(value).items()}
    return _rebuilt(value, parts)


def _rebuilt(container: Any, parts: dict[Any, Any]) -> Any:
    if type(container) is dict:
        return parts
    if hasattr(container, "_fields"):  # a named tuple
        return type(container)(*parts.values())
    if isinstance(container, (tuple, list)):
        return type(container)(list(parts.values()))
    result = copy.copy(container)
    for key, part in parts.items():
        if isinstance(result, (dict, UserDict, deque)):
            result[key] = part
        else:
            object.__setattr__(result, key, part)  # the dataclass may be frozen
    return result
