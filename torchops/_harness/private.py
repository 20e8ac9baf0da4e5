"""Every private name of torch's that torchops calls, each with its reason.

tests/harness/test_private.py holds what each one means. Where a change of meaning would give a
wrong result rather than an error, `_verify` also checks it at import.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _functorch
from torch.autograd import forward_ad


def transforms() -> list[str]:
    """The `torch.func` transforms that are under way. Nothing public tells."""
    stack = _functorch.get_interpreter_stack()
    return [level.key().name for level in stack] if stack else []


def in_forward_mode() -> bool:
    """`unpack_dual` answers only for one tensor, and a criterion's are not known beforehand."""
    return forward_ad._current_level >= 0


def is_transformed() -> bool:
    """Either of those two, in the least time."""
    return forward_ad._current_level >= 0 or bool(_functorch.get_interpreter_stack())


# Skips an operator's Python autograd kernel, which would add a fifth to a small loss's time.
below_autograd: Any = torch._C._AutoDispatchBelowAutograd


def keeps_graph() -> bool:
    """Inside backward: whether `retain_graph` is set. If not, what was saved may be overwritten."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def holders(memory: torch.UntypedStorage) -> int:
    """The number of tensors on it. Nothing public finds aliases that autograd does not track."""
    return torch._C._storage_Use_Count(memory._cdata) - 1


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that it is a view of."""
    return tensor._base


def change_count(tensor: Tensor) -> int | None:
    """Autograd's count of the changes made in place, which torch lets others raise but not read."""
    return None if tensor.is_inference() else tensor._version


def has_no_hooks(module: nn.Module) -> bool:
    """Hooks can be added in public, but not listed."""
    if nn.modules.module._has_any_global_hook():
        return False
    if module._forward_hooks or module._forward_pre_hooks:
        return False
    return not (module._backward_hooks or module._backward_pre_hooks)


def calls_only_forward(modules: Iterable[nn.Module]) -> bool:
    """Whether none has a hook or a patched `forward`."""
    return all(has_no_hooks(module) and "forward" not in module.__dict__ for module in modules)


def assert_on_device(condition: Tensor, message: str) -> None:
    """Every public check reads the tensor, which waits for a GPU and breaks a compiled graph."""
    torch._assert_async(condition, message)


# Where a Module keeps its own parameters. `functional_call` swaps them for all threads at once.
_PARAMETERS = "_parameters"


def parameter_table(module: nn.Module) -> Any:
    """A dict, unless it is a TorchScript module."""
    return getattr(module, _PARAMETERS)


def set_parameter_table(module: nn.Module, table: dict[str, Any]) -> None:
    module.__dict__[_PARAMETERS] = table


def when_cuda_starts(callback: Callable[[], None]) -> None:
    """Calls it before the first CUDA tensor exists, or now. Public questions would start CUDA."""
    torch.cuda._lazy_call(callback)


def _sees_transforms() -> bool:
    seen: list[str] = []

    def record(row: Tensor) -> Tensor:
        seen.extend(transforms())
        return row

    torch.vmap(record)(torch.empty(1, device="meta"))
    return "Vmap" in seen


def _sees_forward_mode() -> bool:
    if in_forward_mode():  # Its levels cannot be nested.
        return True
    with forward_ad.dual_level():
        return in_forward_mode()


def _sees_hooks() -> bool:
    module = nn.Module()
    module.register_forward_hook(lambda *_: None)
    return not calls_only_forward([module])


def _verify() -> None:
    for sees in (_sees_transforms, _sees_forward_mode, _sees_hooks):
        if not sees():
            raise ImportError(
                f"this torchops does not work with torch {torch.__version__}, whose internals "
                f"have changed ({sees.__name__} failed); upgrade torchops"
            )


_verify()
