import collections
import collections.abc
import dataclasses
import gc
import sys
import types
import weakref

import pytest
import torch

from tests.criterion.test_parameter_routes import Recomputing
from tests.criterion.test_scaled_criterion import Pair
from torchops import ScaledCriterion


class Batch(collections.abc.MutableMapping):
    def __init__(self, first, name):
        self.entries, self.name = {0: first}, name

    def __getitem__(self, key):
        return self.entries[key]

    def __setitem__(self, key, value):
        self.entries[key] = value

    def __delitem__(self, key):
        del self.entries[key]

    def __iter__(self):
        return iter(self.entries)

    def __len__(self):
        return len(self.entries)


class Computed(collections.abc.Mapping):
    def __init__(self, compute):
        self.compute = compute

    def __getitem__(self, key):
        return self.compute()

    def __iter__(self):
        return iter([0])

    def __len__(self):
        return 1


class ReadOnlyDict(dict):
    def __setitem__(self, key, value):
        raise TypeError("read-only")


class Slotted(collections.abc.Mapping):
    __slots__ = ("__entries",)

    def __init__(self, entries):
        self.__entries = entries

    def __getitem__(self, key):
        return self.__entries[key]

    def __iter__(self):
        return iter(self.__entries)

    def __len__(self):
        return len(self.__entries)

    def first(self):
        return self.__entries[0]


class Lazy(collections.abc.Mapping):
    def __init__(self, load):
        self.load, self.reads = load, 0

    def __getitem__(self, key):
        self.reads += 1
        return [self.load()]

    def __iter__(self):
        return iter(range(10))

    def __len__(self):
        return 10

    def first(self):
        return self[0][0]


class AttrDict(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


class MirroredDict(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__.update(items)


# Those that keep their class.
CONTAINERS = {
    "UserDict": lambda x: collections.UserDict({0: x}),
    "UserList": lambda x: collections.UserList([x]),
    "deque": lambda x: collections.deque([x], maxlen=4),
    "ChainMap": lambda x: collections.ChainMap({}, {0: x}),
    "defaultdict": lambda x: collections.defaultdict(list, {0: x}),
    "own Mapping": lambda x: Batch(x, "train"),
}
BECOME_DICTS = {
    "MappingProxyType": lambda x: types.MappingProxyType({0: x}),
    "computed Mapping": lambda x: Computed(lambda: x),
    "read-only dict": lambda x: ReadOnlyDict({0: x}),
}


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.compiles)])
@pytest.mark.parametrize("name", CONTAINERS | BECOME_DICTS)
def test_tensors_are_found_in_other_containers(name, compiled):
    input = torch.ones((), requires_grad=True)
    container = (CONTAINERS | BECOME_DICTS)[name](input)
    criterion = ScaledCriterion(lambda given: (3 * given[0], type(given)), 0.5)
    if compiled:
        torch.compiler.reset()
        criterion = torch.compile(criterion, backend="aot_eager")
    loss, kind = criterion(container)
    loss.backward()
    assert input.grad == 1.5
    assert container[0] is input
    if name == "computed Mapping":
        assert issubclass(kind, (Computed, dict) if compiled else Computed)
    else:
        assert kind is (type(container) if name in CONTAINERS else dict)


# How each is made, and read.
READ_OTHERWISE = {
    "slots": (lambda x: Slotted({0: x}), lambda given: given.first()),
    "lazy": (lambda x: Lazy(lambda: x), lambda given: given.first()),
    "weak": (lambda x: weakref.WeakValueDictionary({0: x}), lambda given: given.get(0)),
    "AttrDict": (lambda x: AttrDict(a=x), lambda given: given.a),
    "mirrored dict": (lambda x: MirroredDict(a=x), lambda given: given.a),
    "values": (lambda x: {0: x}.values(), sum),
    "keys": (lambda x: {x: 0}.keys(), sum),
    "items": (lambda x: collections.OrderedDict(a=x).items(), lambda given: dict(given)["a"]),
    "a Mapping's values": (lambda x: Batch(x, "train").values(), sum),
    "ParameterDict": (lambda x: torch.nn.ParameterDict({"a": x}), lambda given: given["a"]),
    "ParameterList": (lambda x: torch.nn.ParameterList([x]), sum),
}


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.compiles)])
@pytest.mark.parametrize("name", READ_OTHERWISE)
def test_a_container_keeps_its_ways_of_being_read(name, compiled):
    make, read = READ_OTHERWISE[name]
    input = torch.nn.Parameter(torch.ones(()))
    container, criterion = make(input), ScaledCriterion(lambda given: 3 * read(given), 0.5)
    if compiled:
        torch.compiler.reset()
        criterion = torch.compile(criterion, backend="aot_eager")
    criterion(container).backward()
    assert input.grad == 1.5
    (3 * read(container)).backward()
    assert input.grad == 4.5


def test_only_the_criterion_reads_a_lazy_mapping():
    lazy = Lazy(lambda: torch.ones(()))
    assert ScaledCriterion(lambda given: given[7][0], 0.5)(lazy) == 1
    assert lazy.reads == 1


def test_tensors_are_found_in_a_set():
    input = torch.ones((), requires_grad=True)
    ScaledCriterion(sum, 0.5)({input}).backward()
    assert input.grad == 0.5


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.compiles)])
def test_containers_that_hold_themselves(compiled):
    input = torch.ones((), requires_grad=True)
    batch, settings = {"x": input}, {}
    batch["again"], settings["again"] = ([batch],), settings

    def loss(given, given_settings):
        assert given["again"][0][0] is given
        assert given_settings is settings
        return given["again"][0][0]["x"] * 3

    criterion = ScaledCriterion(loss, 0.5)
    if compiled:
        torch.compiler.reset()
        criterion = torch.compile(criterion, backend="aot_eager")
    criterion(batch, settings).backward()
    assert input.grad == 1.5
    assert batch["x"] is input


@pytest.mark.parametrize("options", [{}, {"frozen": True, "slots": True}], ids=["plain", "slots"])
def test_a_dataclass_with_an_unset_field(options):
    @dataclasses.dataclass(**options)
    class Output:
        logits: torch.Tensor
        later: int = dataclasses.field(init=False)

    input = torch.ones((), requires_grad=True)
    ScaledCriterion(lambda output: 3 * output.logits, 0.5)(Output(input)).backward()
    assert input.grad == 1.5


def test_the_copies_do_not_wait_for_the_cycle_collector():
    criterion = ScaledCriterion(lambda given: weakref.ref(given["x"][0]), 0.5)
    gc.disable()
    try:
        assert criterion({"x": [torch.ones((), requires_grad=True)]})() is None
    finally:
        gc.enable()


def lines_run(function):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += event == "line"
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(previous)
    return count


def in_a_list(count):
    tensors = [torch.ones((), requires_grad=True) for _ in range(count)]
    return lambda: ScaledCriterion(len, 0.5)(tensors)


def nested(count):
    value = torch.ones((), requires_grad=True)
    for _ in range(count):
        value = [value]
    return lambda: ScaledCriterion(len, 0.5)(value)


def reading_a_growing_graph(count, is_wrapped_anew=False):
    layer = torch.nn.Linear(1, 1)
    states = [torch.ones(1, requires_grad=True)]
    layer.register_forward_hook(lambda _, args, result: result * states[-1])
    criterion = ScaledCriterion(layer, 0.5)

    def run():
        for _ in range(count):
            states.append(states[-1].sin())
            (ScaledCriterion(layer, 0.5) if is_wrapped_anew else criterion)(torch.ones(1))

    return run


def with_a_new_wrapper_each_step(count):
    return reading_a_growing_graph(count, is_wrapped_anew=True)


def recomputing_each_block(count):
    class Block(torch.nn.Linear):
        def forward(self, x):
            return Recomputing.apply(super().forward, x)

    criterion = ScaledCriterion(torch.nn.Sequential(*[Block(1, 1) for _ in range(count)]), 0.5)
    return lambda: criterion(torch.ones(1, requires_grad=True)).backward()


@pytest.mark.parametrize(
    "job",
    [
        in_a_list,
        nested,
        reading_a_growing_graph,
        with_a_new_wrapper_each_step,
        recomputing_each_block,
    ],
)
def test_the_work_grows_as_the_job_does(job):
    assert lines_run(job(1000)) < 11 * lines_run(job(100))


@pytest.mark.compiles
def test_usual_containers_stay_in_one_compiled_graph():
    def loss(pair, listed, *, nested):
        return {"total": pair.right + listed[0] + nested["a"][0]}

    torch.compiler.reset()
    criterion = torch.compile(ScaledCriterion(loss, 2), backend="aot_eager", fullgraph=True)
    a, b, c = inputs = [torch.ones((), requires_grad=True) for _ in range(3)]
    criterion(Pair(1, a), [b, "name"], nested={"a": [c]})["total"].backward()
    assert [input.grad for input in inputs] == [2, 2, 2]


def test_a_sparse_input():
    input = torch.eye(2, requires_grad=True)
    ScaledCriterion(torch.sparse.sum, 0.5)(input.to_sparse()).backward()
    assert input.grad.tolist() == [[0.5, 0], [0, 0.5]]


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.compiles)])
def test_a_tensor_given_twice_stays_one_tensor(compiled):
    criterion = ScaledCriterion(lambda a, b: a * b if a is b else a + 0, 0.5)
    if compiled:
        criterion = torch.compile(criterion, backend="aot_eager", fullgraph=True)
    input = torch.tensor(3.0, requires_grad=True)
    loss = criterion(input, b=input)
    loss.backward()
    assert (loss, input.grad) == (9, 3)


def test_scales_set_in_inference_mode_can_be_set_again():
    slope = torch.nn.PReLU()
    with torch.inference_mode():
        criterion = ScaledCriterion(slope, 2.0, param_grad_scale=1.0)
    criterion.grad_scale = criterion.param_grad_scale = 0.25
    input = torch.ones((), requires_grad=True)
    criterion(-input).backward()
    assert (input.grad, slope.weight.grad) == (-0.25 / 4, -0.25)
