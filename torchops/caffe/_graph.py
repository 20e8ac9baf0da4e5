"""A net's wiring, and the steps that lead from the blobs given to the blobs wanted."""

from collections.abc import Sequence
from typing import NamedTuple

from torchops.caffe._errors import brief
from torchops.caffe._fields import suggestion

# A layer's key, bottoms, tops and loss weights. Silence, which never runs, has the key "".
Wire = tuple[str, list[str], list[str], list[float]]


class Step(NamedTuple):
    key: str
    bottoms: list[int]
    tops: list[int]
    # The slots that no later step reads.
    spent: list[int]
    # The next step's key, if its one bottom is this one's one top, and nothing else needs that.
    reader: str


class Plan(NamedTuple):
    given: list[int]
    steps: list[Step]
    wanted: dict[str, int]


class Graph:
    """Every top has a slot of its own, so a layer that works in place only takes over a name."""

    def __init__(
        self, inputs: Sequence[str], wiring: Sequence[Wire], outputs: Sequence[str]
    ) -> None:
        self.slots = {name: slot for slot, name in enumerate(inputs)}
        self.first_slots = dict(self.slots)
        self.names = list(inputs)
        self.nodes: list[tuple[str, list[int], list[int]]] = []
        unread, losses = set(inputs), []
        self.silenced: list[str] = []
        for key, bottoms, tops, weights in wiring:
            read = [self.slots[name] for name in bottoms]
            written = list(range(len(self.names), len(self.names) + len(tops)))
            self.names += tops
            self.slots.update(zip(tops, written, strict=True))
            if not bottoms:
                self.first_slots.update(zip(tops, written, strict=True))
            unread.difference_update(bottoms)
            unread.update(tops)
            losses += [(slot, key, w) for slot, w in zip(written, weights, strict=False) if w]
            if key:
                self.nodes.append((key, read, written))
            else:
                self.silenced += bottoms

        self.loss_weights: dict[str, float] = {}
        for slot, key, weight in losses:
            name = self.names[slot]
            if self.slots[name] != slot:  # a later layer works in place on it
                name = f"{name}_{key}"
                self.slots[name] = slot
            if not outputs or name in outputs:
                self.loss_weights[name] = weight
        self.outputs = list(outputs) or sorted(unread | set(self.loss_weights))
        # One more takes the tops that the caller has given instead.
        self.num_slots = len(self.names) + 1
        self.inputs = tuple(inputs)
        self.whole = self.plan(inputs, None) if self.outputs else None

    def slot(self, name: str, argument: str) -> int:
        if name not in self.slots:
            cause = f"{argument} names {name!r}, which is not a blob of the net"
            raise ValueError(brief(cause + suggestion(str(name), self.slots)))
        return self.slots[name]

    def plan(self, inputs: Sequence[str], outputs: Sequence[str] | None) -> Plan:
        given = [self.first_slots.get(name, self.slot(name, "inputs")) for name in inputs]
        known, wanted = set(given), {}
        for name in self.outputs if outputs is None else outputs:
            slot = self.slot(name, "outputs")
            # An input that no layer reads is an output to Caffe, but need not be given.
            if outputs is not None or slot >= len(self.inputs) or slot in known:
                wanted[name] = slot

        needed = set(wanted.values())
        steps: list[Step] = []
        for key, bottoms, tops in reversed(self.nodes):
            made = [self.num_slots - 1 if slot in known else slot for slot in tops]
            if any(slot in needed for slot in made) or (outputs is None and not tops):
                spent = [slot for slot in bottoms + made if slot not in needed]
                feeds = steps and steps[-1].bottoms == made == steps[-1].spent[:1] != []
                steps.append(Step(key, bottoms, made, spent, steps[-1].key if feeds else ""))
                needed.update(bottoms)
        missing = [name for s, name in enumerate(self.inputs) if s in needed and s not in known]
        if missing:
            cause = f"the net needs the input(s) {missing} too, got only {list(inputs)}"
            advice = "run(inputs, outputs) needs only those that its outputs depend on"
            raise ValueError(brief(f"{cause}; {advice}"))
        if outputs is None and self.silenced and not (wanted or steps):
            advice = f"ask for blobs by name, as in net.run(inputs, {self.silenced})"
            raise ValueError(brief(f"the net has no outputs, as it ends in Silence; {advice}"))
        return Plan(given, steps[::-1], wanted)
