import collections
import copy
import dataclasses
import math
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torchops
from torchops import ScaledCriterion

pytestmark = pytest.mark.unemulated


class Distance(nn.Module):
    """At the input 3, the loss is 4 and the gradients are 4 for the input and -4 for the centre."""

    def __init__(self):
        super().__init__()
        self.centre = nn.Parameter(torch.ones(()))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, input):
        self.calls += 1
        return (input - self.centre).square()


@pytest.fixture
def three(device):
    return torch.tensor(3.0, device=device, requires_grad=True)


def gradients(criterion, input, run=None):
    loss = (criterion if run is None else run)(input)
    assert loss == 4
    return [g.item() for g in torch.autograd.grad(loss, [input, *criterion.parameters()])]


@pytest.mark.parametrize(
    ("scales", "expected"),
    [((0.5, None), [2, -2]), ((0.5, 3), [2, -12]), ((0, 1), [0, -4]), ((1, 0), [4, 0])],
)
def test_inputs_and_parameters_have_their_own_scales(device, three, scales, expected):
    criterion = ScaledCriterion(Distance(), scales[0], param_grad_scale=scales[1]).to(device)
    assert gradients(criterion, three) == expected
    assert criterion.criterion.calls == 1
    assert isinstance(criterion.criterion.centre, nn.Parameter)


def test_other_uses_of_an_input_or_a_parameter_are_not_scaled(device, three):
    criterion = ScaledCriterion(Distance(), 0.5, param_grad_scale=2).to(device)
    (criterion(three) + 100 * (three + criterion.criterion.centre)).backward()
    assert (three.grad, criterion.criterion.centre.grad) == (102, 92)


def test_tied_parameters_are_scaled_once(device, three):
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = Distance(), Distance()
            self.second.centre = self.first.centre

        def forward(self, input):
            return (self.first(input) + self.second(input)) / 2

    assert gradients(ScaledCriterion(Twice(), 1, param_grad_scale=3).to(device), three) == [4, -12]


def test_a_zero_scale_stops_an_infinite_gradient(device):
    input = torch.zeros(1, device=device, requires_grad=True)
    ScaledCriterion(torch.sqrt, 0).to(device)(input).backward()
    assert input.grad == 0


def test_an_infinite_loss_and_a_huge_scale_leave_the_value_alone(three):
    assert ScaledCriterion(lambda x: x * math.inf, 2)(three) == math.inf
    assert ScaledCriterion(lambda x: x + 0.125, 1e30)(three) == 3.125


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Output:
    logits: torch.Tensor
    name: str


def test_inputs_and_results_of_any_structure(device):
    inputs = torch.ones(6, device=device, requires_grad=True)
    log = []

    def criterion(first, pair, output, *, nested, ordered, last, log):
        log.append(output.name)
        parts = first, pair.right, output.logits, nested["a"][0], ordered["b"], last
        return {"total": sum(parts), "parts": (parts[0], None)}

    a, b, c, d, e, f = inputs
    ordered = collections.OrderedDict(b=e)
    result = ScaledCriterion(criterion, 2)(
        a, Pair(1, b), Output(c, "seen"), nested={"a": [d]}, ordered=ordered, last=f, log=log
    )
    (result["total"] + result["parts"][0]).backward()
    assert inputs.grad.tolist() == [4, 2, 2, 2, 2, 2]
    assert log == ["seen"]
    assert ordered["b"] is e


def test_the_criterion_sees_the_inputs_own_memory(device):
    input = torch.randn(4, 6, device=device, requires_grad=True)[:, ::2]
    seen = ScaledCriterion(lambda x: (x.data_ptr(), x.stride()), 2)(input)
    assert seen == (input.data_ptr(), input.stride())


def test_a_leaf_is_safe_from_an_overwriting_loss(device):
    input = torch.randn(4, 6, device=device, requires_grad=True)
    before = input.detach().clone()
    criterion = ScaledCriterion(torchops.CrossEntropyLoss(inplace_backward=True), 2)
    criterion(input, input.argmax(1)).backward()
    assert torch.equal(input, before)


def test_accumulation_with_a_scale_that_changes_before_backward(device, three):
    criterion = ScaledCriterion(Distance(), 0.5).to(device)
    first = criterion(three)
    criterion.grad_scale = torch.tensor(2.0, device=device)
    second = criterion(three)
    criterion.grad_scale = 100
    first.backward()
    (second / 4).backward()
    assert (three.grad, criterion.criterion.centre.grad) == (4, -4)


def test_grad_scaler(device, three):
    criterion = ScaledCriterion(Distance(), 0.5, param_grad_scale=0.25).to(device)
    optimizer = torch.optim.SGD([three, *criterion.parameters()], lr=1)
    scaler = torch.amp.GradScaler(device, init_scale=2.0**127)
    for _ in range(3):  # the first two overflow, and must be skipped
        optimizer.zero_grad()
        scaler.scale(criterion(three)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (three, criterion.criterion.centre) == (1, 2)


def test_state_dict_pickle_and_copy(device, three):
    original = ScaledCriterion(Distance(), 0.5, param_grad_scale=3).to(device)
    assert list(original.state_dict())[:2] == ["grad_scale", "param_grad_scale"]
    loaded = ScaledCriterion(Distance(), param_grad_scale=1).to(device)
    loaded.load_state_dict(original.state_dict())
    others = loaded, pickle.loads(pickle.dumps(original)), copy.deepcopy(original)
    original.grad_scale = 9
    for other in others:
        assert gradients(other, three) == [2, -12]
    assert "grad_scale=0.5, param_grad_scale=3.0" in repr(loaded)


def test_the_parameter_scale_can_be_set_and_unset(device, three):
    criterion = ScaledCriterion(Distance(), 0.5).to(device)
    criterion.param_grad_scale = 2
    criterion.grad_scale *= 2
    assert gradients(criterion, three) == [4, -8]
    criterion.param_grad_scale = None
    assert gradients(criterion, three) == [4, -4]


def test_casting_the_module_does_not_round_the_scale(device):
    criterion = nn.Sequential(ScaledCriterion(Distance(), 0.3)).to(device, torch.bfloat16)[0]
    assert criterion.criterion.centre.dtype == torch.bfloat16
    assert criterion.grad_scale.device.type == device
    assert criterion.grad_scale.item() == 0.3


def test_a_module_on_the_meta_device_takes_a_state_dict():
    criterion = ScaledCriterion(Distance()).to("meta")
    criterion.load_state_dict(ScaledCriterion(Distance(), 0.5).state_dict(), assign=True)
    assert gradients(criterion, torch.tensor(3.0, requires_grad=True)) == [2, -2]


def test_data_parallel_refuses_what_it_would_leave_unscaled():
    assert ScaledCriterion(nn.MSELoss(), 2)._replicate_for_data_parallel().grad_scale == 2
    with pytest.raises(NotImplementedError, match="DataParallel"):
        ScaledCriterion(Distance(), 2)._replicate_for_data_parallel()


@pytest.mark.parametrize("name", ["grad_scale", "param_grad_scale"])
def test_a_scale_that_expects_to_learn_is_refused(name):
    parameter = nn.Parameter(torch.tensor(2.0))
    criterion = ScaledCriterion(Distance(), **{name: 3})
    for scale in (parameter, parameter.exp(), nn.Parameter(parameter.data, requires_grad=False)):
        with pytest.raises(TypeError, match=f"^{name} gets no gradient"):
            ScaledCriterion(Distance(), **{name: scale})
        with pytest.raises(TypeError, match=f"^{name} gets no gradient"):
            setattr(criterion, name, scale)
    assert getattr(criterion, name) == 3


@pytest.mark.parametrize("criterion", [torch.sum, nn.MSELoss(), nn.MSELoss().forward, "".join])
def test_a_parameter_scale_needs_parameters(criterion):
    with pytest.raises(ValueError, match="param_grad_scale has nothing to scale"):
        ScaledCriterion(criterion, param_grad_scale=0.5)
    wrapper = ScaledCriterion(criterion)
    with pytest.raises(ValueError, match="param_grad_scale has nothing to scale"):
        wrapper.param_grad_scale = 0.5
    assert wrapper.param_grad_scale is None


def test_a_state_dict_brings_its_parameter_scale(device, three):
    criterion = ScaledCriterion(Distance()).to(device)
    criterion.load_state_dict(ScaledCriterion(Distance(), 0.5, param_grad_scale=3).state_dict())
    assert gradients(criterion, three) == [2, -12]
    stored = {"grad_scale": torch.tensor(2.0), "param_grad_scale": torch.tensor(3.0)}
    without_parameters = ScaledCriterion(torch.sum)
    without_parameters.load_state_dict(stored)
    assert_close(without_parameters.state_dict(), stored, check_dtype=False)


def test_a_tensor_given_as_the_scale_is_not_modified():
    given = torch.tensor(2.0, dtype=torch.float64)
    ScaledCriterion(torch.sum, given).grad_scale = 5
    assert given == 2


@pytest.mark.compiles
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_changing_scale_does_not_recompile(device, three, backend):
    criterion = ScaledCriterion(Distance(), param_grad_scale=1).to(device)
    torch.compiler.reset()
    compiled = torch.compile(criterion, backend=backend, fullgraph=True)
    assert gradients(criterion, three, compiled) == [4, -4]
    with torch.compiler.set_stance("fail_on_recompile"):
        for step in range(4):
            compiled.grad_scale, criterion.param_grad_scale = step / 2, -step
            assert gradients(criterion, three, compiled) == [2 * step, 4 * step]


@pytest.mark.compiles
def test_export_keeps_the_scales_whatever_its_example_needs(device, three):
    criterion = ScaledCriterion(Distance(), 0.5, param_grad_scale=3).to(device)
    assert gradients(torch.export.export(criterion, (three.detach(),)).module(), three) == [2, -12]


def test_func_grad(device, three):
    criterion = ScaledCriterion(nn.MSELoss(), 0.5).to(device)
    assert_close(torch.func.grad(criterion)(three, three.new_ones(())), three.new_tensor(2))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((3,), TypeError, "criterion must be a Module instance or a function, got 3"),
        ((nn.MSELoss,), TypeError, "criterion must be a Module instance"),
        ((torch.sum, None), TypeError, "grad_scale must be a real number"),
        ((torch.sum, True), TypeError, "grad_scale must be a real number .* got bool"),
        ((torch.sum, torch.ones(2)), ValueError, "grad_scale must be a number or a 0-dim tensor"),
    ],
)
def test_mistakes(arguments, error, message):
    with pytest.raises(error, match=message):
        ScaledCriterion(*arguments)
