"""A Lattice's copy of its positions, which refuses a gradient that would go astray.

The checks are hooks on the copy. So they cost nothing in a filter, run only when the positions'
gradient is asked for, and reach compiled code that uses the lattice.
"""

from typing import NoReturn

import torch
from torch import Tensor

from torchops import _library

# These bound the cost of a build, however large a network made the positions. An optimizer's step
# changes the nearest parameters along with the rest.
_MAX_NODES = 64
_MAX_COPIES = 4
_SMALL_TENSOR = 2**16


def change_count(tensor: Tensor) -> int | None:
    """Autograd's count of the changes made in place, or None where it keeps none."""
    if torch.compiler.is_compiling() or _library.is_transformed() or tensor.is_inference():
        return None
    return tensor._version


def _nearest_leaves(tensor: Tensor) -> list[Tensor]:
    """The tensors that a gradient of `tensor` ends in."""
    if tensor.grad_fn is None:
        return [tensor]
    nodes = [tensor.grad_fn]
    seen = set(nodes)
    for node in nodes:
        if len(nodes) >= _MAX_NODES:
            break
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    return [node.variable for node in nodes if hasattr(node, "variable")]


def _has_values(leaf: Tensor, values: Tensor) -> bool:
    if leaf.shape != values.shape:
        return False
    # A masked position may be NaN.
    return torch.allclose(leaf.detach().to(values), values, rtol=0, atol=0, equal_nan=True)


class _RefuseOnceChanged:
    """The hook that notices a change to the learned tensors behind some positions."""

    def __init__(self, name: str, given: Tensor, snapshot: Tensor) -> None:
        self.name = name
        self.has_run = False
        self.leaves: list[tuple[Tensor, int | None, Tensor | None]] = []
        largest = max(4 * given.numel(), _SMALL_TENSOR)
        for index, leaf in enumerate(_nearest_leaves(given)):
            values = None
            if leaf is given:
                values = snapshot.detach()
            elif index < _MAX_COPIES and leaf.numel() <= largest and not leaf.is_sparse:
                values = leaf.detach().clone()
            self.leaves.append((leaf, None if leaf.is_inference() else leaf._version, values))

    def __call__(self, gradient: Tensor | None) -> None:
        if gradient is None:
            return
        # Fused optimizers and writes to `.data` go uncounted, so values are compared too. That
        # waits for the device, so only after an earlier backward pass, which a step would follow.
        compares = self.has_run and not (
            gradient.is_cuda and torch.cuda.is_current_stream_capturing()
        )
        self.has_run = True
        for leaf, count, values in self.leaves:
            changed = count is not None and leaf._version != count
            if values is not None and (changed or compares):
                changed = not _has_values(leaf, values)
            if changed:
                raise RuntimeError(
                    f"this Lattice's {self.name}, or a tensor that it was computed from, has "
                    "changed in place since the build, so its gradient would be that of the old "
                    "positions; build the Lattice again after each optimizer step"
                )


def snapshot_of(name: str, given: Tensor) -> Tensor:
    snapshot = given.clone()
    if snapshot.requires_grad and _library.is_concrete(snapshot):
        snapshot.register_hook(_RefuseOnceChanged(name, given, snapshot))
    return snapshot


def cut_off(name: str, values: Tensor) -> Tensor:
    """Stands for learned positions in a stored or deep copy, which has no way back to them."""

    def refuse(gradient: Tensor) -> NoReturn:
        raise RuntimeError(
            f"this Lattice is a pickled or deep copy, so no gradient can reach the {name} that it "
            f"was built from; build it again from {name}, or copy one built from {name}.detach()"
        )

    stand_in = values.detach().requires_grad_()
    stand_in.register_hook(refuse)
    return stand_in
