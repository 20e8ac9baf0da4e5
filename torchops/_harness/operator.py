"""An operator of torch's, made from one declaration."""

import warnings
from typing import Any, ClassVar

import torch
from torch import Tensor

from torchops import _native
from torchops._harness import modes, private
from torchops._harness.layout import Layout

LIBRARY = torch.library.Library("torchops", "DEF")
OPERATORS: dict[str, Any] = {}
_warned_devices: set[str] = set()


class Operator:
    """One that has no derivative. Subclass it, and make one instance, which takes `Inputs`' fields.

    A subclass gives these rules, where they apply:

    - `reference(inputs)`: the outputs in plain torch, for devices that have no native kernel.
    - `shapes(inputs)`: empty outputs, for tracing and the meta device.
    - `vmap(inputs, dims, size)`: the outputs and their mapped axes. `dims` is laid out as `inputs`.
    """

    name: ClassVar[str]
    Inputs: ClassVar[Any]  # a NamedTuple, whose annotations give the schema
    Outputs: ClassVar[Any] = Tensor  # or a NamedTuple of tensors
    has_kernels = True  # in csrc/bindings; falling back to the reference then warns
    waits = False  # for the device, which keeps it out of compiled code's CUDA graphs
    mutates = ""  # an input's name

    reference: Any = None
    shapes: Any = None
    vmap: Any = None

    def __init__(self) -> None:
        self.layout = Layout(self.Inputs)
        self.output_layout = None if self.Outputs is Tensor else Layout(self.Outputs)
        self.named = _itself if self.output_layout is None else self.output_layout.unflatten
        self.unnamed = _itself if self.output_layout is None else self.output_layout.flatten
        LIBRARY.define(self._schema(), tags=[torch.Tag.cudagraph_unsafe] if self.waits else [])
        self.overload = getattr(torch.ops.torchops, self.name).default
        if self.reference is not None:
            LIBRARY.impl(self.name, self._run_reference, "CompositeExplicitAutograd")
        torch.library.register_fake(self.overload, self._run_shapes, lib=LIBRARY)
        if self.vmap is not None:
            torch.library.register_vmap(self.overload, self._run_vmap, lib=LIBRARY)
        OPERATORS[self.name] = self
        self.avoid_unserved_gpus()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if modes.is_onnx():
            raise self.no_onnx_form()
        return self.dispatch(self.Inputs(*args, **kwargs))

    def dispatch(self, inputs: Any) -> Any:
        """The bare operator's outputs, for rules that run below the harness, as `vmap` does."""
        return self.named(self.overload(*self.layout.flatten(inputs)))

    def runs_on(self, device: torch.device) -> bool:
        return self.reference is not None or _native.serves(device)

    def avoid_unserved_gpus(self) -> None:
        """Gives the reference any GPUs that the loaded kernels cannot run on."""
        if not (self.has_kernels and _native.unserved_gpus):
            return
        if not self.waits:  # A reference may.
            self.overload.tags.append(torch.Tag.cudagraph_unsafe)
        device_type, _ = next(iter(_native.unserved_gpus))
        if _native.kernels[device_type].failure:
            return
        key = device_type.upper()
        native = torch.library.get_kernel(self.overload, key)

        def run(keys: Any, *flat: Any) -> Any:
            if _native.serves(flat[0].device):
                return native.call_boxed(keys, *flat)
            if self.reference is None:
                raise NotImplementedError(
                    f"torchops' {self.name} has no plain-torch kernel, and "
                    f"{_native.failure_on(flat[0].device)}"
                )
            return self._run_reference(*flat)

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            LIBRARY.impl(self.name, run, key, with_keyset=True, allow_override=True)

    def no_onnx_form(self) -> NotImplementedError:
        return NotImplementedError(
            f"ONNX cannot express torchops' {self.name}; export the model up to that call, or use "
            "torch.export or torch.jit.trace"
        )

    def _schema(self) -> str:
        pairs = zip(self.layout.types, self.layout.names(), strict=True)
        inputs = [f"{kind}{'(a!)' if name == self.mutates else ''} {name}" for kind, name in pairs]
        outputs = ["Tensor"] if self.output_layout is None else self.output_layout.types
        return f"{self.name}({', '.join(inputs)}) -> ({', '.join(outputs)})"

    def _run_reference(self, *flat: Any) -> Any:
        device = flat[0].device.type
        if self.has_kernels and device in _native.kernels and device not in _warned_devices:
            _warned_devices.add(device)
            warnings.warn(
                f"torchops is using its slow plain-torch kernels on {device}: "
                f"{_native.failure_on(flat[0].device)}",
                RuntimeWarning,
                stacklevel=2,
            )
        return self.unnamed(self.reference(self.layout.unflatten(flat)))

    def _run_shapes(self, *flat: Any) -> Any:
        return self.unnamed(self.shapes(self.layout.unflatten(flat)))

    def _run_vmap(self, info: Any, dims: Any, *flat: Any) -> tuple[Any, Any]:
        named = self.layout.unflatten(flat), self.layout.unflatten(dims)
        outputs, output_dims = self.vmap(*named, info.batch_size)
        return outputs if self.output_layout is None else tuple(outputs), output_dims


def _itself(value: Any) -> Any:
    return value


def _check_gpus() -> None:
    _native.find_unserved_gpus()
    for operator in OPERATORS.values():
        operator.avoid_unserved_gpus()


private.when_cuda_starts(_check_gpus)
