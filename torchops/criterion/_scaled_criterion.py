"""ScaledCriterion: any loss, with its value kept and its gradients scaled."""

from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from torchops._checks import check_callable
from torchops._harness import modes
from torchops.criterion._containers import tensors_in
from torchops.criterion._eager_call import EagerCall
from torchops.criterion._scale_grad import Scale, as_tensor, never_learns, snapshot
from torchops.criterion._traced_call import call_traced

_SCALES = ("grad_scale", "param_grad_scale")


class ScaledCriterion(nn.Module):
    """Wraps a criterion so that its value is unchanged, bit for bit, and its gradients are scaled.

    ``forward(*args, **kwargs)`` hands its arguments to the criterion and returns what that returns.
    Tensors are found inside lists, tuples, sets, deques, UserLists, Mappings and dataclasses too.

    Args:
        criterion: a Module or any other callable. A Module's bound method counts as that Module.
        grad_scale: multiplies the gradients of the inputs. A number or a 0-dim tensor.
        param_grad_scale: multiplies the gradients that a Module's own parameters get from this
            call, however it reads them. None follows ``grad_scale``.

    Both scales are buffers. Assigning to one, as in ``module.grad_scale = 0.3``, copies the value
    in, so compiled code sees it without recompiling. Backward uses the values that forward saw.

    Raises:
        TypeError: ``criterion`` is not callable, or a scale is not real, is a bool or an
            ``nn.Parameter``, or requires a gradient.
        ValueError: a scale is a number that is not finite in float32, or is not 0-dim; or there
            is a ``param_grad_scale`` and no parameter.

    Examples:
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
        _check_is_no_script_method(criterion)
        self.criterion = criterion
        for name, scale in zip(_SCALES, (grad_scale, param_grad_scale), strict=True):
            self.register_buffer(name, None)
            setattr(self, name, scale)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in _SCALES or (name == "param_grad_scale" and value is None):
            return super().__setattr__(name, value)
        if isinstance(value, nn.Parameter) or (isinstance(value, Tensor) and value.requires_grad):
            raise never_learns(name)
        scale = as_tensor(name, value)
        if name == "param_grad_scale" and self.param_grad_scale is None:
            _check_has_parameters(self.criterion)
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

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *others: Any) -> None:
        # Whether the parameters have a scale of their own is a part of the state.
        if self.param_grad_scale is None and f"{prefix}param_grad_scale" in state_dict:
            super().__setattr__(
                "param_grad_scale", _stored(self.grad_scale, self.grad_scale.device)
            )
        super()._load_from_state_dict(state_dict, prefix, *others)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        criterion, is_compiling = self.criterion, modes.is_compiled()
        if not (modes.is_recorded() or modes.may_differentiate()):
            return criterion(*args, **kwargs)
        input_scale, own_scale = snapshot(self.grad_scale), self.param_grad_scale
        scales = input_scale, input_scale if own_scale is None else snapshot(own_scale)
        if is_compiling:
            return call_traced(_module_of(criterion), *scales, criterion, args, kwargs)
        call = EagerCall(_module_of(criterion), *scales)
        try:
            args, kwargs = call.start(args, kwargs)
            result = criterion(*args, **kwargs)
        finally:
            call.stop()
        return call.finish(result)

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


def _module_of(criterion: Callable[..., Any]) -> nn.Module | None:
    """The Module whose parameters are scaled.

    A method's is not made a child: it is often the wrapper's own parent.
    """
    while isinstance(criterion, FunctionType) and hasattr(criterion, "__wrapped__"):
        criterion = criterion.__wrapped__  # a decorator, such as `torch.compile`
    if isinstance(criterion, nn.Module):
        return criterion
    owner = criterion.__self__ if isinstance(criterion, MethodType) else None
    return owner if isinstance(owner, nn.Module) else None


def _check_is_no_script_method(criterion: Any) -> None:
    """Such a method does not lead back to its Module. One that reads no parameter needs none."""
    if not isinstance(criterion, torch.ScriptMethod):
        return
    method: Any = criterion
    graph = method.inlined_graph
    values = {next(graph.inputs()).unique(): method.owner}
    for node in graph.findAllNodes("prim::GetAttr"):
        value = getattr(values.get(node.input().unique()), node.s("name"), None)
        values[node.output().unique()] = value
    if any(tensor.requires_grad for tensor in tensors_in(list(values.values()))):
        raise TypeError(
            "criterion is a TorchScript method that reads parameters, which cannot be scaled "
            "without their Module; pass the Module, or a Module that calls the method"
        )


def _check_has_parameters(criterion: Callable[..., Any]) -> None:
    module = _module_of(criterion)
    if module is None or next(module.parameters(), None) is None:
        raise ValueError(
            "param_grad_scale has nothing to scale: criterion must be a Module that has "
            f"parameters, or a method of one, got {type(criterion).__name__}"
        )
