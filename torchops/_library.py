"""Operator wiring. Every private torch name that torchops calls lives here."""

import importlib.util
import sys
import warnings
from collections.abc import Callable, Iterable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch.utils import unwrap_dead_wrappers
from torch.autograd import forward_ad

from torchops import _native

Traced = TypeVar("Traced", bound=Callable[..., Any])

_library = torch.library.Library("torchops", "DEF")
_warned_devices: set[str] = set()
_functions_awaiting_dynamo: list[Callable[..., Any]] = []


def define(
    schema: str,
    *,
    reference: Callable[..., Any] | None,
    fake: Callable[..., Any] | None,
    vmap: Callable[..., Any] | None = None,
    native: bool = True,
    waits: bool = False,
) -> Any:
    """Defines an operator. `reference` serves every device that has no native kernel for it.

    One that `waits` for the device is kept out of the CUDA graphs that `torch.compile` captures.
    """
    name = _library.define(schema, tags=[torch.Tag.cudagraph_unsafe] if waits else [])
    if reference is not None:
        kernel = _warning_on_use(reference) if native else reference
        _library.impl(name, kernel, "CompositeExplicitAutograd")
    operator = getattr(torch.ops.torchops, name).default
    if fake is not None:
        torch.library.register_fake(operator, fake, lib=_library)
    if vmap is not None:
        torch.library.register_vmap(operator, vmap, lib=_library)
    return operator


def _warning_on_use(reference: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(first: Tensor, *args: Any, **kwargs: Any) -> Any:
        device = first.device.type
        if device in _native.kernels and device not in _warned_devices:
            _warned_devices.add(device)
            warnings.warn(
                f"torchops is using its slow plain-torch kernels on {device}: "
                f"{_native.kernels[device].failure}",
                RuntimeWarning,
                stacklevel=2,
            )
        return reference(first, *args, **kwargs)

    return kernel


class _ReverseModeOnly(torch.library.Library):
    """Makes the autograd kernels that torch generates refuse a tangent, which they would drop."""

    def impl(self, name: Any, kernel: Any, *args: Any, **kwargs: Any) -> None:  # type: ignore[override]
        def checked(keys: Any, *inputs: Any) -> Any:
            if forward_ad._current_level >= 0 and any(map(_has_tangent, inputs)):
                raise NotImplementedError(
                    "an exported program has no forward mode through torchops; use reverse mode, "
                    "or the Module that it was exported from"
                )
            return kernel(keys, *inputs)

        torch.library.Library.impl(self, name, checked, *args, **kwargs)


def _has_tangent(value: Any) -> bool:
    return isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None


_autograd_library = _ReverseModeOnly("torchops", "IMPL")  # type: ignore[no-untyped-call]


def register_autograd(operator: Any, function: type[torch.autograd.Function]) -> None:
    """Gives the bare operator, which exported programs call, the backward of its Function."""
    torch.library.register_autograd(
        operator, function.backward, setup_context=function.setup_context, lib=_autograd_library
    )


def is_transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is under way."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def needs_function(*tensors: Tensor | None) -> bool:
    """Whether anything may differentiate a call on `tensors`; if not, its Function is skipped."""
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors):
        return True
    return is_transformed()


def apply(function: Any, *inputs: Any) -> Any:
    """`function.apply(*inputs)` with every input given, less the cost of binding them by name."""
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return function.apply(*inputs)
    base: Any = super(torch.autograd.Function, function)
    return base.apply(*unwrap_dead_wrappers(inputs))


def plain_apply(function: Any) -> Callable[..., Tensor]:
    """`function.apply` with none of its Python, for many calls outside `torch.func` and Dynamo."""
    base: Any = super(torch.autograd.Function, function)
    apply: Callable[..., Tensor] = base.apply
    return apply


def run_below_autograd(operator: Any, *inputs: Any) -> Any:
    """Calls an operator that nothing will differentiate, skipping its Python autograd kernel."""
    if torch.compiler.is_compiling():
        return operator(*inputs)
    with torch._C._AutoDispatchBelowAutograd():
        return operator(*inputs)


def backward_is_differentiated() -> bool:
    """Inside `backward`: whether its own steps must be differentiable."""
    return torch.is_grad_enabled() or is_transformed()


def autocasts(tensor: Tensor) -> bool:
    """Whether autocast is on for the tensor's device."""
    device = "cpu" if tensor.is_cpu else "cuda" if tensor.is_cuda else tensor.device.type
    return device != "meta" and torch.is_autocast_enabled(device)


def may_overwrite_in_backward(tensor: Tensor, *others: Tensor | None) -> bool:
    """In forward: whether `tensor` is an intermediate result that autograd's version check guards.

    Saved-tensor hooks, which checkpointing uses, turn that check off. `others` are read meanwhile.
    """
    if torch.compiler.is_compiling() or is_transformed() or type(tensor) is not Tensor:
        return False
    if tensor.is_leaf or (tensor._base is not None and tensor._base.is_leaf):
        return False
    if torch._C._autograd._top_saved_tensors_default_hooks(True) is not None:
        return False
    memory = tensor.untyped_storage()
    for other in others:
        if other is not None and other.untyped_storage().data_ptr() == memory.data_ptr():
            return False
    return _owns_its_memory(tensor, memory) and not _may_overlap_itself(tensor)


def _owns_its_memory(tensor: Tensor, memory: torch.UntypedStorage) -> bool:
    """Whether no other tensor shares it unseen, as one can through `detach` or `unsafe_chunk`."""
    if not memory.resizable():  # borrowed, as from NumPy or DLPack
        return False
    # `memory` itself is a holder, and so are the tensor and its base.
    return torch._C._storage_Use_Count(memory._cdata) <= (2 if tensor._base is None else 3)


def _may_overlap_itself(tensor: Tensor) -> bool:
    if tensor.is_contiguous():
        return False
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * max(size - 1, 0)
    return False


def is_plain_tensor(tensor: Tensor) -> bool:
    """Whether it is dense, and of no class that may change what operators do, as DTensor does."""
    kind = type(tensor)
    if kind is torch.nn.Parameter or kind is Tensor:
        return tensor.layout == torch.strided
    return kind.__module__.startswith("torch._subclasses.")  # stand-ins, while torch traces


def is_concrete(tensor: Tensor) -> bool:
    """Whether reading the tensor's value is possible, and leaves no constant in a traced graph."""
    if torch.compiler.is_compiling() or is_transformed() or torch.jit.is_tracing():
        return False
    return type(tensor) is Tensor and not torch._C._len_torch_dispatch_stack()


def is_plain_backward(upstream: Tensor) -> bool:
    """Inside `backward`: whether it is the graph's last, and is neither traced nor batched."""
    if torch.compiler.is_compiling() or type(upstream) is not Tensor:
        return False
    if _functorch.is_legacy_batchedtensor(upstream):
        return False
    return not torch._C._autograd._get_current_graph_task_keep_graph()


def change_count(tensor: Tensor) -> int | None:
    """Autograd's count of the changes made in place, or None where it keeps none."""
    return None if tensor.is_inference() else tensor._version


def refuse_nested_forward_mode() -> None:
    """Opens every `jvp`: torch takes its result for a constant at an outer forward level."""
    stack = _functorch.get_interpreter_stack() or []
    if sum(level.key() == _functorch.TransformType.Jvp for level in stack) > 1:
        raise NotImplementedError(
            "torchops cannot nest forward mode in forward mode, as jacfwd(jacfwd(f)) does; "
            "use torch.func.hessian or jacrev(jacfwd(f))"
        )


def traceable(function: Traced) -> Traced:
    """Lets `torch.compile` trace what Dynamo refuses, such as a Function that has a `jvp`."""
    if "torch._dynamo" in sys.modules:
        torch.compiler.allow_in_graph(function)
    else:
        _functions_awaiting_dynamo.append(function)
    return function


class _DynamoWatcher:
    """Finishes `traceable` once somebody else imports Dynamo, which takes two seconds."""

    searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "torch._dynamo" or self.searching:
            return None
        self.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_then_allow(module: ModuleType) -> None:
            execute(module)
            while _functions_awaiting_dynamo:
                module.allow_in_graph(_functions_awaiting_dynamo.pop())

        spec.loader.exec_module = execute_then_allow  # type: ignore[method-assign]
        return spec


if "torch._dynamo" not in sys.modules:
    sys.meta_path.insert(0, _DynamoWatcher())


def calls_only_forward(modules: Iterable[torch.nn.Module]) -> bool:
    """Whether calling each would run its class's `forward` alone, with no hook or patch."""
    if torch.nn.modules.module._has_any_global_hook():
        return False
    for module in modules:
        if module._forward_hooks or module._forward_pre_hooks or "forward" in module.__dict__:
            return False
        if module._backward_hooks or module._backward_pre_hooks:
            return False
    return True


def parameter_table(module: torch.nn.Module) -> Any:
    """The module's own parameters by name: a dict, unless it is a TorchScript module."""
    return module._parameters


def set_parameter_table(module: torch.nn.Module, table: dict[str, Any]) -> None:
    module.__dict__["_parameters"] = table


def tensors_named(module: torch.nn.Module, names: Iterable[str]) -> list[Any]:
    """`getattr` for each, less the failed lookup that it makes before trying the parameters."""
    parameters, buffers = module._parameters, module._buffers
    return [
        parameters[n] if n in parameters else buffers[n] if n in buffers else getattr(module, n)
        for n in names
    ]
