"""Softmax and log-softmax as operators."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchops._harness import Differentiable, Operator
from torchops._numerics import compute_dtype
from torchops.logits import _reference
from torchops.logits._conventions import result_dtype


class Softmax(Differentiable):
    name = "softmax"
    differentiable = ("input",)

    class Inputs(NamedTuple):
        input: Tensor
        dim: int
        log: bool
        widen: bool  # a half input's result, to float32

    class Saved(NamedTuple):
        output: Tensor
        dim: int
        log: bool

    def composite(self, inputs: Inputs) -> Tensor:
        input, dim, log, widen = inputs
        values = input.to(compute_dtype(input))
        output = values.log_softmax(dim) if log else values.softmax(dim)
        return output.to(result_dtype(input, widen))

    def reference(self, inputs: Inputs) -> Tensor:
        return self.shapes(inputs).copy_(self.composite(inputs))

    def shapes(self, inputs: Inputs) -> Tensor:
        return torch.empty_like(inputs.input, dtype=result_dtype(inputs.input, inputs.widen))

    def vmap(self, inputs: Inputs, dims: Any, size: int) -> tuple[Tensor, int]:
        leading = inputs.input.movedim(dims.input, 0)
        return self.dispatch(inputs._replace(input=leading, dim=inputs.dim + 1)), 0

    def save(self, inputs: Inputs, output: Tensor, wanted: Sequence[bool]) -> Saved:
        return self.Saved(output, inputs.dim, inputs.log)

    def backward(self, saved: Saved, upstream: Tensor, wanted: Sequence[bool]) -> list[Tensor]:
        return [_reference.softmax_gradient(saved.output, upstream, saved.dim, saved.log)]

    def fused_backward(self, saved: Saved, upstream: Tensor, *_: Any) -> list[Tensor]:
        inputs = SoftmaxBackward.Inputs(saved.output, upstream, saved.dim, saved.log)
        return [softmax_backward.dispatch(inputs)]

    def tangent(self, saved: Saved, of_input: Tensor) -> Tensor:
        return _reference.softmax_tangent(saved.output, of_input, saved.dim, saved.log)


class SoftmaxBackward(Operator):
    name = "softmax_backward"

    class Inputs(NamedTuple):
        output: Tensor
        upstream: Tensor
        dim: int
        log: bool

    def reference(self, inputs: Inputs) -> Tensor:
        return self.shapes(inputs).copy_(_reference.softmax_gradient(*inputs))

    def shapes(self, inputs: Inputs) -> Tensor:
        return torch.empty_like(inputs.output)


softmax = Softmax()
softmax_backward = SoftmaxBackward()
