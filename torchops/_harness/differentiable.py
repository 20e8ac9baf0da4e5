"""An operator with derivatives, and the choice of a path for each call of it."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from torchops._harness import modes, private
from torchops._harness.functions import eager_function, flat_function
from torchops._harness.layout import Layout
from torchops._harness.operator import LIBRARY, Operator


class Differentiable(Operator):
    """A call returns the first output. Any others only serve backward.

    `wanted`, gradients and tangents follow the order of `differentiable`; an input that is None
    has None for them. Beside `Operator`'s rules, a subclass gives:

    - `save(inputs, outputs, wanted)`: a `Saved` for the next three, if not the inputs.
    - `backward(saved, upstream, wanted)`: the gradients, in steps that can be differentiated.
    - `fused_backward(saved, upstream, wanted, may_overwrite)`: the same by kernels, or None.
    - `tangent(saved, *tangents)`: the forward rule.
    - `composite(inputs)`: the first outputs in torch's operators, for ONNX or a missing `tangent`.
    - `forward(inputs)`, in place of `reference` and `shapes`: the outputs of other Operators.
    """

    differentiable: ClassVar[tuple[str, ...]]  # paths in `Inputs`, such as "problem.target"
    Saved: ClassVar[Any] = None  # a NamedTuple, if not `Inputs`
    overwrites = False  # whether `fused_backward` may write over what was saved

    backward: Any
    fused_backward: Any = None
    tangent: Any = None
    composite: Any = None
    forward: Any = None

    def __init__(self) -> None:
        if self.forward is not None:
            self.reference = self.shapes = self.forward
            self.has_kernels = False
        super().__init__()
        self.saved_layout = Layout(self.Saved or self.Inputs)
        self.places = [self.layout.paths.index(path) for path in self.differentiable]
        self.differentiable_of = self.layout.getter(self.differentiable)
        self._eager_function = eager_function(self)
        self._flat_function = flat_function(self)
        LIBRARY.impl(self.name, self._run_autograd, "Autograd")

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        inputs = self.Inputs(*args, **kwargs)
        if not modes.is_plain():
            return self.first(self.outputs(inputs))
        tensors = self.differentiable_of(inputs)
        if modes.needs_gradient(*tensors):
            result: Tensor = self._eager_function.apply(*tensors, inputs)
            return result
        return self.first(self.compute(inputs))

    def save(self, inputs: Any, outputs: Any, wanted: Sequence[bool]) -> Any:
        return inputs

    def first(self, outputs: Any) -> Tensor:
        result: Tensor = outputs if self.output_layout is None else outputs[0]
        return result

    def outputs(self, inputs: Any) -> Any:
        """All of them, in any mode."""
        flat = self.layout.flatten(inputs)
        if modes.is_compiled():
            from torchops._harness import dynamo

            return self.named(dynamo.apply(self.name, *flat))
        if modes.is_jit_traced() and not modes.is_onnx():
            return self.named(
                self.overload(*flat)
            )  # A trace that holds a Function cannot be saved.
        if modes.is_differentiated(*self.differentiable_of(inputs)):
            return self.named(self.apply_flat(flat))
        return self.compute(inputs)

    def compute(self, inputs: Any) -> Any:
        """The outputs, with no derivative."""
        if self.forward is not None and not modes.is_fx_traced():
            return self.forward(inputs)
        with private.below_autograd():
            return self.named(self.overload(*self.layout.flatten(inputs)))

    def run_below_autograd(self, flat: Sequence[Any]) -> Any:
        with private.below_autograd():
            return self.overload(*flat)

    def apply_flat(self, flat: Sequence[Any]) -> Any:
        if not (modes.is_onnx() or (self.tangent is None and modes.is_transformed())):
            return self._flat_function.apply(*flat)
        if self.composite is None:
            raise self.no_onnx_form()
        result = self.composite(self.layout.unflatten(flat))
        if self.output_layout is None:
            return result
        given = (result,) if isinstance(result, Tensor) else result
        return *given, *[torch.empty(0) for _ in self.output_layout.paths[len(given) :]]

    def _run_autograd(self, *flat: Any) -> Any:
        """The operator's autograd kernel, which exported programs and traces reach."""
        tensors = [flat[place] for place in self.places]
        if not (modes.needs_gradient(*tensors) or private.in_forward_mode() or modes.is_onnx()):
            return self.run_below_autograd(flat)
        if any(transform != "Vmap" for transform in private.transforms()):
            raise NotImplementedError(
                "torch.func cannot differentiate torchops in an exported or traced program; use "
                "torch.autograd or its forward_ad, or the Module that the program was made from"
            )
        return self.apply_flat(flat)
