"""RNN and LSTM. Their bottoms are x, cont, an optional static input, and any exposed states."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from torchops._harness import modes
from torchops.caffe._fields import each, positive, table
from torchops.caffe._fillers import filler
from torchops.caffe._layers.base import Blob, Layer, Shape, Shapes, Tensors


class _Recurrent(Layer, required="num_output"):
    fillers = each("weight_filler bias_filler", filler())
    recurrent_param = table(fillers, num_output=positive(), expose_hidden=False, debug_info=False)
    least_axes = 2
    integer_bottoms = (1,)
    num_states, num_gates = 1, 1
    output_blob_names: tuple[str, ...] = ()
    # From gates, cont and states to the next states, of which the first is the hidden one.
    step: Callable[..., list[Tensor]]

    def setup(self) -> None:
        self.exposed = self.num_states if self.options.expose_hidden else 0
        self.bottom_counts = (2 + self.exposed, 3 + self.exposed)
        self.top_counts = (1 + self.exposed, 1 + self.exposed)
        self.has_static = self.num_bottoms == 3 + self.exposed
        static = ("static_weight",) * self.has_static
        self.blob_names = ("weight", "bias", *static, "hidden_weight", *self.output_blob_names)

    def top_shapes(self, shapes: Shapes) -> list[Shape]:
        steps, streams = shapes[0][:2]
        self.require(steps > 0, "needs at least one time step")
        fits = shapes[1] == (steps, streams)
        self.require(fits, f"needs cont of shape {(steps, streams)}, got {shapes[1]}")
        fits = not self.has_static or shapes[2][:1] == (streams,)
        self.require(fits, f"needs a static input of {streams} items, got {shapes[2:3]}")
        state = (1, streams, self.options.num_output)
        for shape in shapes[2 + self.has_static :]:
            self.require(shape == state, f"needs states of shape {state}, got {shape}")
        return [(steps, *state[1:])] + [state] * self.exposed

    def blobs(self, shapes: Shapes) -> list[Blob]:
        hidden = self.options.num_output
        gates = self.num_gates * hidden
        sizes = {
            "weight": (gates, math.prod(shapes[0][2:])),
            "bias": (gates,),
            "static_weight": (gates, math.prod(shapes[2][1:]) if self.has_static else 0),
            "hidden_weight": (gates, hidden),
            "output_weight": (hidden, hidden),
            "output_bias": (hidden,),
        }
        fillers = {1: self.options.bias_filler, 2: self.options.weight_filler}
        return [(sizes[name], fillers[len(sizes[name])]) for name in self.blob_names]

    def output(self, hidden: Tensor, blobs: Tensors) -> Tensor:
        return hidden

    def first_states(self, bottoms: Tensors, like: Tensor, continues: bool) -> list[Tensor]:
        if self.exposed:
            return [state[0] for state in bottoms[-self.exposed :]]
        # As in Caffe, a sequence whose first cont is 1 goes on from the last call's states.
        if continues and self.carried and self.carried[0].shape[0] == like.shape[1]:
            return [state.to(like) for state in self.carried]
        return [like.new_zeros(like.shape[1], self.options.num_output)] * self.num_states

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        inputs = F.linear(bottoms[0][..., None].flatten(2), blobs[0], blobs[1])
        if self.has_static:
            inputs = inputs + F.linear(bottoms[2][..., None].flatten(1), blobs[2])
        continues = not (self.exposed or modes.is_exported() or inputs.is_meta)
        # A tensor must not outlive the `torch.func` transform that made it.
        carries = continues and (modes.is_compiled() or not modes.is_transformed())
        states, outputs = self.first_states(bottoms, inputs, continues), []
        conts = bottoms[1].detach().to(inputs.dtype)[..., None]
        for input, cont in zip(inputs.unbind(), conts.unbind(), strict=True):
            gates = input + F.linear(_continued(states[0], cont), blobs[2 + self.has_static])
            states = self.step(gates, cont, states)
            outputs.append(states[0])
        if carries:
            self.carried = [state.detach() for state in states]
        last = [state[None] for state in states[: self.exposed]]
        return [self.output(torch.stack(outputs), blobs), *last]


def _continued(state: Tensor, cont: Tensor) -> Tensor:
    """A new sequence starts from zeros, even after one that ended in NaN."""
    return state.masked_fill(cont == 0, 0) * cont


class RNN(_Recurrent):
    output_blob_names = ("output_weight", "output_bias")

    def step(self, gates: Tensor, cont: Tensor, states: Tensors) -> list[Tensor]:
        return [gates.tanh()]

    def output(self, hidden: Tensor, blobs: Tensors) -> Tensor:
        return F.linear(hidden, blobs[-2], blobs[-1]).tanh()


class LSTM(_Recurrent):
    num_states, num_gates = 2, 4

    def step(self, gates: Tensor, cont: Tensor, states: Tensors) -> list[Tensor]:
        return _lstm_step(gates, cont, states[1])


class LSTMUnit(Layer, bottoms=3, tops=2):
    """One step, for nets unrolled in their text: from cell, gates and cont to cell and hidden."""

    def top_shapes(self, shapes: Shapes) -> list[Shape]:
        self.require_axes(shapes[0], 3, 3)
        _, streams, hidden = shapes[0]
        expected = [(1, streams, hidden), (1, streams, 4 * hidden), (1, streams)]
        self.require(list(shapes) == expected, f"needs shapes {expected}, got {list(shapes)}")
        return [shapes[0]] * 2

    def forward(self, bottoms: Tensors, blobs: Tensors, training: bool) -> Tensors:
        cell, gates, cont = bottoms
        return _lstm_step(gates, cont.detach().to(gates.dtype)[..., None], cell)[::-1]


def _lstm_step(gates: Tensor, cont: Tensor, cell: Tensor) -> list[Tensor]:
    """The next hidden state and cell."""
    admit, forget, emit, candidate = gates.chunk(4, -1)
    cell = forget.sigmoid() * _continued(cell, cont) + admit.sigmoid() * candidate.tanh()
    return [emit.sigmoid() * cell.tanh(), cell]
