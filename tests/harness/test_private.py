"""What each private name of torch's means, and that they and the modes stay in the harness."""

import ast
import re

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.modules import module as modules

import torchops
from tests.processes import ROOT, run_python
from torchops._harness import private
from torchops._harness.operator import LIBRARY

pytestmark = pytest.mark.unemulated
SOURCES = {
    path.relative_to(ROOT / "torchops").as_posix(): path.read_text("utf-8")
    for path in (ROOT / "torchops").rglob("*.py")
}


def test_transforms():
    seen = []

    def record(x):
        seen.append(private.transforms())
        return x.sum()

    record(torch.ones(1))
    torch.func.jvp(torch.vmap(torch.func.grad(record)), (torch.ones(1),), (torch.ones(1),))
    assert seen == [[], ["Jvp", "Vmap", "Grad"]]


def test_in_forward_mode():
    with forward_ad.dual_level():
        assert private.in_forward_mode()
    assert not private.in_forward_mode()


def test_below_autograd():
    LIBRARY.define("which_kernel(Tensor input) -> int")
    LIBRARY.impl("which_kernel", lambda _: 1, "Autograd")
    LIBRARY.impl("which_kernel", lambda _: 2, "CPU")
    with private.below_autograd():
        assert torch.ops.torchops.which_kernel(torch.ones(1)) == 2
    assert torch.ops.torchops.which_kernel(torch.ones(1)) == 1


def test_keeps_graph():
    seen, leaf = [], torch.ones((), requires_grad=True)
    leaf.register_hook(lambda _: seen.append(private.keeps_graph()))
    for retain_graph in (True, False):
        leaf.sin().backward(retain_graph=retain_graph)
    assert seen == [True, False]


def test_a_wrong_keeps_graph_gives_no_wrong_gradient(monkeypatch):
    monkeypatch.setattr(private, "keeps_graph", lambda: False)
    input = torch.randn(2, 3, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(torch.detach, torch.detach):  # no version check
        loss = torchops.linear_cross_entropy(input, torch.randn(4, 3), torch.tensor([0, 1]))
    loss.backward(retain_graph=True)
    with pytest.raises(TypeError):
        loss.backward()


@pytest.mark.parametrize("has_started", [False, True])
def test_when_cuda_starts(monkeypatch, has_started):
    calls, queue = [], []
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_initialized", lambda: has_started)
        patch.setattr(torch.cuda, "_queued_calls", queue)
        private.when_cuda_starts(lambda: calls.append(None))
    assert (len(calls), len(queue)) == (has_started, not has_started)


def test_holders_and_base():
    tensor = torch.ones(4)
    assert (private.holders(tensor.untyped_storage()), private.base_of(tensor)) == (1, None)
    view, alias = tensor[1:][1:], tensor.unsafe_chunk(2)[0]
    assert private.holders(tensor.untyped_storage()) == 3
    assert private.base_of(view) is tensor
    assert private.base_of(alias) is None


def test_change_count():
    tensor = torch.ones(4)
    before = private.change_count(tensor)
    tensor.sin()
    assert private.change_count(tensor) == before
    tensor[1:].detach().zero_()
    assert private.change_count(tensor) != before


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
@pytest.mark.parametrize("is_global", [False, True])
def test_hooks(kind, is_global):
    module = nn.Identity()
    owner, prefix = (modules, "register_module") if is_global else (module, "register")
    with getattr(owner, f"{prefix}_{kind}_hook")(lambda *_: None):
        assert not private.calls_only_forward([nn.Identity(), module])
    assert private.calls_only_forward([module])


def test_assert_on_device():
    private.assert_on_device(torch.tensor(True), "unseen")
    with pytest.raises(RuntimeError, match="the reason"):
        private.assert_on_device(torch.tensor(False), "the reason")


def test_the_parameter_table():
    module, substitute = nn.Linear(1, 1, bias=False), torch.ones(1, 1)
    assert private.parameter_table(module)["weight"] is module.weight
    private.set_parameter_table(module, {"weight": substitute})
    assert module.weight is substitute


@pytest.mark.parametrize(
    ("change", "check"),
    [
        ("torch._C._functorch.get_interpreter_stack = lambda: None", "transforms"),
        ("forward_ad.enter_dual_level = forward_ad.exit_dual_level = lambda: None", "forward_mode"),
        ("torch.nn.Module.register_forward_hook = lambda *_: None", "hooks"),
    ],
)
def test_a_change_of_meaning_stops_the_import(change, check):
    script = f"import torch; from torch.autograd import forward_ad; {change}; import torchops"
    assert f"_sees_{check} failed" in run_python("-c", script, check=False).stdout


def test_no_other_file_uses_a_private_name():
    # Methods that a Module's subclass overrides, and a NamedTuple's, are not counted.
    allowed = {"_apply", "_load_from_state_dict", "_save_to_state_dict"}
    allowed |= {"_replicate_for_data_parallel", "_replace", "_fields", "_asdict"}
    owners = [torch, torch.Tensor, torch.UntypedStorage, nn.Module(), forward_ad, modules]
    of_torch = {name for owner in owners for name in dir(owner) if re.match("_[^_]", name)}
    found = set()
    for name, source in SOURCES.items():
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Attribute) and node.attr in of_torch - allowed:
                found.add(name)
        if re.search(r"(from|import) torch(\.\w+)*(\.| import )_|sys\.meta_path", source):
            found.add(name)
    assert found == {"_harness/private.py"}


def test_only_the_harness_asks_torch_for_its_mode():
    questions = r"is_(dynamo_)?compiling|is_exporting|is_tracing|is_in_onnx_export|is_grad_enabled"
    asking = [name for name, source in SOURCES.items() if re.search(rf"\.({questions})\b", source)]
    assert asking == ["_harness/modes.py"]
