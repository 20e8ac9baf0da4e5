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


def _is_readable(leaf: Tensor) -> bool:
    """FSDP frees a parameter's memory between its uses."""
    is_plain = type(leaf) in (Tensor, torch.nn.Parameter) and leaf.layout == torch.strided
    return is_plain and leaf.untyped_storage().nbytes() > 0


def _has_values(leaf: Tensor, values: Tensor) -> bool:
    if leaf.shape != values.shape:
        return False
    current = leaf.detach().to(values)
    # A masked position may be NaN.
    return current.equal(values) or current.allclose(values, rtol=0, atol=0, equal_nan=True)


class _RefuseOnceChanged:
    """The hook that notices a change to the learned tensors behind some positions."""

    def __init__(self, name: str, given: Tensor, snapshot: Tensor) -> None:
        self.name = name
        self.leaves: list[tuple[Tensor, int | None, Tensor | None]] = []
        largest = max(4 * given.numel(), _SMALL_TENSOR)
        for index, leaf in enumerate(_nearest_leaves(given)):
            values = None
            if leaf is given:
                values = snapshot.detach()
            elif index < _MAX_COPIES and leaf.numel() <= largest and _is_readable(leaf):
                values = leaf.detach().clone()
            self.leaves.append((leaf, _library.change_count(leaf), values))

    def __call__(self, gradient: Tensor | None) -> None:
        if gradient is None:
            return
        can_wait = not (gradient.is_cuda and torch.cuda.is_current_stream_capturing())
        for leaf, count, values in self.leaves:
            # Fused optimizers and writes to `.data` go uncounted, so values are the better witness.
            if values is not None and can_wait and _is_readable(leaf):
                changed = not _has_values(leaf, values)
            else:
                changed = _library.change_count(leaf) != count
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
