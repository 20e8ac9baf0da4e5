"""In a process that runs on the emulator: its state, and what a call would cost a GPU.

The emulator counts our kernels. Each of torch's operators counts as one launch that reads and
writes its operands once.
"""

import contextlib
import ctypes
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from torchops import _native

IS_LOADED = _native.kernels["cpu"].loaded == "emulated"

aten = torch.ops.aten
_NO_WORK = {
    *(aten.empty, aten.empty_like, aten.empty_strided, aten.empty_permuted),
    *(aten.new_empty, aten.new_empty_strided, aten._unsafe_view, aten._local_scalar_dense),
}
_ONLY_SHAPED_BY_FIRST = {
    *(aten.copy_, aten.fill_, aten.zero_, aten.new_full, aten.new_ones, aten.new_zeros),
    *(aten.full_like, aten.ones_like, aten.zeros_like),
}


def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(os.environ["_TORCHOPS_CPU_LIBRARY"])
    library.emulator_crash.restype = ctypes.c_char_p
    return library


def synchronize() -> None:
    """Raises if a kernel has spoilt the device, as `torch.cuda.synchronize` does."""
    if crash := _library().emulator_crash():
        raise RuntimeError(crash.decode())


@dataclass
class Counts:
    """tests/emulator/runtime/counts.h defines the first four."""

    launches: int = 0
    waits: int = 0
    bytes: int = 0
    longest_thread: int = 0
    waited: dict[Any, bool] = field(default_factory=dict)  # for each of our operators that ran
    products: list[list[Tensor]] = field(default_factory=list)  # each one's factors and result

    def take_from_emulator(self, keep_counting: bool = True) -> None:
        taken = (ctypes.c_int64 * 4)()
        _library().emulator_take_counts(taken, keep_counting)
        self.launches += taken[0]
        self.waits += taken[1]
        self.bytes += taken[2]
        self.longest_thread = max(self.longest_thread, taken[3])


def _bytes_of(values: Any) -> int:
    total = 0
    for tensor in (leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)):
        sizes = [
            n if step else min(n, 1) for n, step in zip(tensor.shape, tensor.stride(), strict=True)
        ]
        total += torch.Size(sizes).numel() * tensor.element_size()
    return total


def _waits(operator: Any, args: Any) -> bool:
    if operator.overloadpacket is aten.index:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if operator.overloadpacket is aten.lift_fresh:  # `torch.tensor` waits for its copy.
        return bool(args[0].dim() > 0)
    reads_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return not reads_values.isdisjoint(operator.tags)


def _run_as_on_cuda(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Only CUDA has products whose result is wider than their factors."""
    if operator.overloadpacket not in (aten.mm, aten.addmm) or "dtype" not in str(operator):
        return operator(*args, **kwargs)
    *operands, dtype = args
    plain = getattr(torch, operator.overloadpacket.__name__)
    return plain(*(operand.to(dtype) for operand in operands), **kwargs)


class _Counter(TorchDispatchMode):
    def __init__(self, counts: Counts) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.counts = counts

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if operator.namespace == "torchops":
            return self._run_ours(operator, args)
        kwargs = kwargs or {}
        with self:
            result = operator.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
        result = _run_as_on_cuda(operator, args, kwargs)
        self.counts.waits += _waits(operator, args)
        kind = operator.overloadpacket
        if kind in (aten.mm, aten.addmm, aten.addmm_):
            self.counts.products.append([*[a for a in args if isinstance(a, Tensor)][-2:], result])
        if not (operator.is_view or kind in _NO_WORK) and (written := _bytes_of(result)):
            unread = kind in _ONLY_SHAPED_BY_FIRST or kwargs.get("beta") == 0
            self.counts.launches += 1
            self.counts.bytes += written + _bytes_of(args[unread:])
        return result

    def _run_ours(self, operator: Any, args: Any) -> Any:
        before = self.counts.waits
        with self:  # to see the operators that it calls
            result = operator.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args)
        self.counts.take_from_emulator()
        waited = self.counts.waited
        waited[operator] = waited.get(operator, False) or self.counts.waits > before
        return result


@contextlib.contextmanager
def _as_on_a_gpu(counts: Counts, capability: tuple[int, int]) -> Iterator[None]:
    """Python code takes its branches for CUDA, and `tolist`, which is no operator here, waits."""
    tolist = Tensor.tolist

    def counted_tolist(tensor: Tensor) -> Any:
        counts.waits += 1
        return tolist(tensor)

    with (
        mock.patch.multiple(Tensor, is_cuda=True, is_cpu=False, tolist=counted_tolist),
        mock.patch("torch.cuda.is_current_stream_capturing", return_value=False),
        mock.patch("torch.cuda.get_device_capability", return_value=capability),
    ):
        yield


def count(call: Callable[[], Any], capability: tuple[int, int] = (9, 0)) -> Counts:
    Counts().take_from_emulator()
    counts = Counts()
    try:
        with _as_on_a_gpu(counts, capability), _Counter(counts):
            call()
    finally:
        counts.take_from_emulator(keep_counting=False)
    return counts
