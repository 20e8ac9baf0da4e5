"""Every differentiable operator under every way that torch has to differentiate or trace it."""

import importlib
from pathlib import Path

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

CASES = [
    case
    for path in sorted(Path(__file__).parent.glob("*/cases.py"))
    for case in importlib.import_module(f"tests.{path.parent.name}.cases").CASES
]


@pytest.fixture(params=CASES, ids=lambda case: case.name)
def case(request):
    return request.param


@pytest.fixture
def inputs(case, device):
    return tuple(tensor.to(device).requires_grad_() for tensor in case.make_inputs())


def value_and_gradients(function, inputs):
    output = function(*inputs)
    cotangent = torch.linspace(-1, 2, output.numel()).view(output.shape).to(output)
    return output, torch.autograd.grad(output, inputs, cotangent)


def scalar_loss(function):
    return lambda *inputs: function(*inputs).sin().sum()


def test_gradcheck(case, inputs):
    assert gradcheck(case.function, inputs, check_batched_grad=True)


def test_each_input_alone_gets_the_same_gradient(case, inputs):
    _, expected = value_and_gradients(case.function, inputs)
    for index, tensor in enumerate(inputs):

        def of_one(one, index=index):
            return case.function(*(one if i == index else t.detach() for i, t in enumerate(inputs)))

        assert_close(value_and_gradients(of_one, [tensor])[1][0], expected[index])


def test_forward_mode(case, inputs):
    assert gradcheck(
        case.function, inputs, check_forward_ad=True, check_backward_ad=False, fast_mode=True
    )


def test_gradgradcheck(case, inputs):
    assert gradgradcheck(case.function, inputs, check_fwd_over_rev=True, fast_mode=True)


def test_func_grad(case, inputs):
    loss = scalar_loss(case.function)
    actual = torch.func.grad(loss, argnums=tuple(range(len(inputs))))(*inputs)
    assert_close(actual, torch.autograd.grad(loss(*inputs), inputs))


def test_func_jvp(case, inputs):
    tangents = tuple(torch.randn_like(tensor) for tensor in inputs)
    _, expected = torch.autograd.functional.jvp(case.function, inputs, tangents)
    assert_close(torch.func.jvp(case.function, inputs, tangents)[1], expected)


def test_func_hessian(case, inputs):
    directions = [torch.randn(2, *tensor.shape).to(tensor) for tensor in inputs]

    def loss_in_a_plane(steps):
        moved = [t + torch.tensordot(steps, d, 1) for t, d in zip(inputs, directions, strict=True)]
        return scalar_loss(case.function)(*moved)

    origin = inputs[0].new_zeros(2)
    expected = torch.autograd.functional.hessian(loss_in_a_plane, origin)
    assert_close(torch.func.hessian(loss_in_a_plane)(origin), expected)


def test_nested_forward_mode_raises(case, inputs):
    def derivative(*primals):
        return torch.func.jvp(case.function, primals, inputs)[1]

    with pytest.raises(NotImplementedError, match="forward mode"):
        torch.func.jvp(derivative, inputs, inputs)


def test_func_vmap(case, inputs):
    for index in range(len(inputs)) if case.vmap_inputs is None else case.vmap_inputs:

        def of_one(one, index=index):
            return case.function(*inputs[:index], one, *inputs[index + 1 :])

        stack = torch.stack([inputs[index] * scale for scale in (1.0, 0.9, 1.2)], dim=-1)
        for function in (of_one, torch.func.grad(scalar_loss(of_one))):
            expected = torch.stack([function(one) for one in stack.unbind(-1)])
            assert_close(torch.func.vmap(function, in_dims=-1)(stack), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(case, inputs, reentrant):
    expected = torch.autograd.grad(scalar_loss(case.function)(*inputs), inputs)
    checkpoint(scalar_loss(case.function), *inputs, use_reentrant=reentrant).backward()
    assert_close(tuple(tensor.grad for tensor in inputs), expected)


def test_autocast(case, inputs, device):
    halves = [tensor.detach().bfloat16().requires_grad_() for tensor in inputs]
    exact = [tensor.detach().double().requires_grad_() for tensor in halves]
    with torch.autocast(device, dtype=torch.bfloat16):
        output, gradients = value_and_gradients(case.function, halves)
    expected_output, expected_gradients = value_and_gradients(case.function, exact)
    dtype = case.autocast_dtype
    assert output.dtype == ((dtype[device] if isinstance(dtype, dict) else dtype) or torch.bfloat16)
    pairs = zip((output, *gradients), (expected_output, *expected_gradients), strict=True)
    for actual, expected in pairs:
        assert (actual - expected).norm() <= 0.03 * expected.norm()


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("backend", "dynamic"),
    [
        ("aot_eager", False),
        pytest.param("aot_eager", True, marks=pytest.mark.slow),
        pytest.param("inductor", False, marks=pytest.mark.slow),
    ],
)
def test_compile_fullgraph(case, inputs, backend, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(case.function, fullgraph=True, backend=backend, dynamic=dynamic)
    assert_close(value_and_gradients(compiled, inputs), value_and_gradients(case.function, inputs))


@pytest.mark.compiles
def test_export(case, inputs):
    class Wrapper(torch.nn.Module):
        def forward(self, *tensors):
            return case.function(*tensors)

    exported = torch.export.export(Wrapper(), inputs).module()
    others = tuple((tensor.detach() * 1.1).requires_grad_() for tensor in inputs)
    assert_close(value_and_gradients(exported, others), value_and_gradients(case.function, others))


class OperatorRecorder(TorchDispatchMode):
    """Keeps the first call of each torchops operator."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "torchops":
            self.calls.setdefault(operator, (args, kwargs))
        return operator(*args, **(kwargs or {}))


@pytest.mark.compiles
def test_opcheck(case, inputs):
    with OperatorRecorder() as recorder:
        value_and_gradients(case.function, inputs)
        forward_and_backward = set(recorder.calls)
        output = scalar_loss(case.function)(*inputs)
        torch.autograd.grad(output, inputs, create_graph=True)
    assert forward_and_backward
    for operator, (args, kwargs) in recorder.calls.items():
        has_autograd = operator.has_kernel_for_dispatch_key(torch.DispatchKey.Autograd)
        arguments = [
            arg.detach().requires_grad_(arg.requires_grad and has_autograd)
            if isinstance(arg, torch.Tensor)
            else arg
            for arg in args
        ]
        torch.library.opcheck(operator, tuple(arguments), kwargs)


def test_autograd_sees_through_a_finished_vjp(case, inputs):
    """What `vjp` saved is then held in wrappers that do not show that it needs a gradient."""
    first, *others = inputs
    loss, direction = scalar_loss(case.function), torch.randn_like(first)
    _, pull_back = torch.func.vjp(torch.func.grad(lambda x: loss(x, *others)), first)
    (slope,) = torch.autograd.grad(loss(*inputs), first, create_graph=True)
    (curvature,) = torch.autograd.grad(slope, first, direction, create_graph=True)
    actual, expected = (
        torch.autograd.grad(result.sum(), inputs, materialize_grads=True)
        for result in (pull_back(direction)[0], curvature)
    )
    assert_close(actual, expected)
