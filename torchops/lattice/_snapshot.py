"""A Lattice's copy of its positions, which refuses a gradient that would go astray.

The checks are hooks on the copy. So they cost nothing in a filter, run only when the positions'
gradient is asked for, and reach compiled code that uses the lattice.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor

from torchops._harness import modes, private

# A larger parameter is compared at this many places. An optimizer's step changes nearly all.
_SAMPLES = 2**12
_LEAVES = "torchops leaves"


def _leaves_of(tensor: Tensor) -> list[Tensor]:
    """The tensors that a gradient of `tensor` ends in."""
    root: Any = tensor.grad_fn
    if root is None:
        return [tensor]
    nodes, seen, leaves = [root], {root, None}, {}
    for node in nodes:
        if hasattr(node, "variable"):
            leaves[id(node.variable)] = node.variable
        elif _LEAVES in node.metadata:  # In a loop, each build would walk all the earlier steps.
            leaves.update(node.metadata[_LEAVES])
        else:
            earlier = {source for source, _ in node.next_functions} - seen
            seen |= earlier
            nodes += earlier
    root.metadata[_LEAVES] = leaves
    return list(leaves.values())


def _is_readable(leaf: Tensor) -> bool:
    """FSDP frees a parameter's memory between its uses."""
    is_plain = type(leaf) in (Tensor, torch.nn.Parameter) and leaf.layout == torch.strided
    return is_plain and leaf.untyped_storage().nbytes() > 0


def _sample(leaf: Tensor) -> Tensor:
    values = leaf.detach()
    # An odd step, so that it does not stay in one column of a matrix.
    return values if leaf.numel() <= _SAMPLES else values.flatten()[:: leaf.numel() // _SAMPLES | 1]


def _are_equal(current: Tensor, values: Tensor) -> bool:
    if current.shape != values.shape:
        return False
    current = current.to(values)
    # A masked position may be NaN.
    return current.equal(values) or current.allclose(values, rtol=0, atol=0, equal_nan=True)


class _RefuseOnceChanged:
    """The hook that notices a change to the learned tensors behind some positions."""

    def __init__(self, name: str, given: Tensor, snapshot: Tensor) -> None:
        self.name = name
        self.leaves: list[tuple[Tensor, int | None, Tensor | None]] = []
        for leaf in _leaves_of(given):
            values = None
            if leaf is given:
                values = snapshot.detach()
            elif _is_readable(leaf):
                values = _sample(leaf).clone()
            self.leaves.append((leaf, private.change_count(leaf), values))

    def __call__(self, gradient: Tensor | None) -> None:
        if gradient is None:
            return
        can_wait = not (gradient.is_cuda and torch.cuda.is_current_stream_capturing())
        for leaf, count, values in self.leaves:
            changed = private.change_count(leaf) != count
            # Fused optimizers and writes to `.data` go uncounted, so values are the better witness.
            if values is not None and can_wait and _is_readable(leaf):
                if values.shape == leaf.shape:
                    changed = not _are_equal(leaf.detach(), values)
                else:
                    changed = changed or not _are_equal(_sample(leaf), values)
            if changed:
                raise RuntimeError(
                    f"this Lattice's {self.name}, or a tensor that it was computed from, has "
                    "changed in place since the build, so its gradient would be that of the old "
                    "positions; build the Lattice again after each optimizer step"
                )


def snapshot_of(name: str, given: Tensor | None) -> Tensor | None:
    if given is None:
        return None
    snapshot = given.clone()
    if snapshot.requires_grad and modes.is_concrete(snapshot):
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
