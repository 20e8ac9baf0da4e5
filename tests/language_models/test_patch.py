"""A patched model against an unpatched copy of itself."""

import copy
import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from tests.logits.test_linear import peak_bytes
from torchops.compat.transformers import patch

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

from tests.language_models.tiny import (  # noqa: E402
    FAMILIES,
    assert_same,
    batch,
    loss_and_gradients,
    tiny,
)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning:peft")]


def pair(family, **settings):
    own = tiny(family, **settings)
    return patch(copy.deepcopy(own)), own


def check(patched, own, inputs=None, tolerance=2e-5, call=None):
    inputs = inputs or batch()
    actual = loss_and_gradients(patched, inputs, call)
    assert_same(actual, loss_and_gradients(own, inputs), tolerance)
    assert (patched if call is None else call)(**inputs).logits is None


@pytest.mark.parametrize("family", FAMILIES)
def test_the_loss_and_gradients_are_the_models_own(family):
    patched, own = pair(family)
    shifted = batch(seed=1)["labels"]
    for options in (
        {},
        {"num_items_in_batch": 50},
        {"num_items_in_batch": torch.tensor(50), "shift_labels": shifted},
        {"labels": shifted.clamp(min=5), "ignore_index": 5},
        {"logits_to_keep": 4, "shift_labels": shifted[:, -4:].contiguous()},
    ):
        check(patched, own, batch() | options)


def test_without_labels_nothing_changes():
    patched, own = (model.eval() for model in pair("gemma2"))
    tokens = batch()["input_ids"]
    assert_close(patched(tokens).logits, own(tokens).logits, rtol=0, atol=0)
    assert torch.equal(*(model.generate(tokens, max_new_tokens=4) for model in (patched, own)))
    assert inspect.signature(patched.forward) == inspect.signature(own.forward)


def test_only_that_model_changes():
    model, other = tiny("gpt2"), tiny("gpt2")
    model.transformer.drop.eval()
    modules = [type(model), nn.Linear, inspect.getmodule(type(model)), transformers.loss.loss_utils]
    before = [dict(vars(module)) for module in modules], torch.get_rng_state()
    assert patch(model) is model
    assert [dict(vars(module)) for module in modules] == before[0]
    assert torch.equal(torch.get_rng_state(), before[1])
    assert (type(model), model.training, model.transformer.drop.training) == (type(other), 1, 0)
    assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)
    assert other(**batch()).logits is not None


def test_positional_labels_tuples_and_other_outputs():
    patched, own = pair("llama")
    names, inputs = list(inspect.signature(own.forward).parameters), batch()
    arguments = [inputs.get(name) for name in names[: names.index("labels") + 1]]
    options = {"return_dict": False, "output_hidden_states": True}
    actual, expected = (model(*arguments, **options) for model in (patched, own))
    assert (len(actual), actual[1]) == (len(expected), None)
    assert_close((actual[0], actual[-1]), (expected[0], expected[-1]))


def with_adapter(model, **settings):
    torch.manual_seed(2)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False, **settings)
    return peft.get_peft_model(model, config)


ADAPTERS = {
    "body": {"target_modules": ["q_proj"]},
    "head": {"target_modules": ["q_proj", "lm_head"], "lora_dropout": 0.2},
    "dora": {"target_modules": ["lm_head"], "use_dora": True},
    "saved head": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
}


@pytest.mark.parametrize("patched_first", [False, True])
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_peft(adapter, patched_first):
    own, model = with_adapter(tiny("gemma2"), **ADAPTERS[adapter]), tiny("gemma2")
    model = with_adapter(patch(model) if patched_first else model, **ADAPTERS[adapter])
    patched = model if patched_first else patch(model)
    check(patched, own)
    with patched.disable_adapter(), own.disable_adapter():
        assert_close(patched(**batch()).loss, own(**batch()).loss)
    check(*(model.merge_and_unload().requires_grad_() for model in (patched, own)))


def test_prompt_tuning():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    own = peft.get_peft_model(tiny("llama"), config)
    check(patch(copy.deepcopy(own)), own)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.elements = max(self.elements, result.numel() if torch.is_tensor(result) else 0)
        return result


@pytest.mark.parametrize("adapter", [None, "head"])
def test_the_logits_are_never_held(adapter):
    own, inputs = tiny("gemma2", vocab_size=16000), batch(32, 64, 16000)
    own = with_adapter(own, target_modules=["lm_head"]) if adapter else own
    patched, logits = patch(copy.deepcopy(own)), 32 * 64 * 16000
    with LargestTensor() as largest:
        actual = loss_and_gradients(patched, inputs)
    assert_same(actual, loss_and_gradients(own, inputs), 1e-4)
    assert largest.elements < logits / 8
    assert peak_bytes(lambda: loss_and_gradients(patched, inputs)) < 4 * logits / 2


@pytest.mark.parametrize("family", ["gpt2", "granite"])
def test_half_precision(family):
    patched, own = pair(family)
    with torch.autocast("cpu"):
        check(patched, own, tolerance=0.04)
    check(patch(copy.deepcopy(own).bfloat16()), own.bfloat16(), tolerance=0.04)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    models = pair("cohere")
    for model in models:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    check(*models)


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("backend", "adapter"), [("aot_eager", None), ("aot_eager", "dora"), ("inductor", None)]
)
def test_it_compiles_to_one_graph(backend, adapter):
    own = tiny("gemma2", num_hidden_layers=1)
    own = with_adapter(own, target_modules=["lm_head"]) if adapter else own
    patched = patch(copy.deepcopy(own))
    torch.compiler.reset()
    compiled = torch.compile(patched, backend=backend, fullgraph=torch.__version__ >= "2.13")
    for length in (11, 11, 7, 9)[: 4 if backend == "aot_eager" else 1]:
        check(patched, own, batch(length=length), call=compiled)
    assert "forward" not in vars(patched.get_output_embeddings())


@pytest.mark.compiles
def test_it_compiles_around_a_graph_break():
    patched, own = pair("granite", num_hidden_layers=1)
    patched.model.norm.register_forward_hook(lambda *_: torch._dynamo.graph_break())
    torch.compiler.reset()
    check(patched, own, call=torch.compile(patched, backend="aot_eager"))


@pytest.mark.parametrize("how", ["deepcopy", "replica"])
def test_a_copy_runs_on_its_own_weights(how):
    patched, own = pair("granite")
    if how == "replica":
        duplicate = patched._replicate_for_data_parallel()
        duplicate.lm_head = copy.deepcopy(patched.lm_head)
    else:
        duplicate = copy.deepcopy(patched)
    with torch.no_grad():
        patched.lm_head.weight.zero_()
    output = duplicate(**batch())
    assert_close((output.loss, output.logits), (own(**batch()).loss, None))


def test_it_saves_an_ordinary_model(tmp_path):
    patched, own = pair("gemma2")
    patched.save_pretrained(tmp_path / "patched")
    own.save_pretrained(tmp_path / "own")
    for file in (tmp_path / "own").iterdir():
        assert (tmp_path / "patched" / file.name).read_bytes() == file.read_bytes()
    assert b"torchops." not in pickle.dumps(patched)
    loaded = pickle.loads(pickle.dumps(patched))
    assert_close(loaded(**batch()).logits, own(**batch()).logits)
    check(patch(loaded), own)


@pytest.mark.parametrize("patched_first", [False, True])
def test_accelerate_wraps_and_unwraps_its_forward(patched_first):
    accelerate = pytest.importorskip("accelerate")
    accelerate.state.AcceleratorState._reset_state(True)
    accelerator, own = accelerate.Accelerator(cpu=True, mixed_precision="bf16"), tiny("granite")
    model = copy.deepcopy(own)
    model = patch(accelerator.prepare(patch(model) if patched_first else model))
    with torch.autocast("cpu"):
        expected = loss_and_gradients(own, batch())
    assert_same(loss_and_gradients(model, batch()), expected, 0.04)
    assert model(**batch()).logits is None
    model = accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    assert_close(model(**batch()).loss, own(**batch()).loss)
    check(patch(model), own)
    accelerate.state.AcceleratorState._reset_state(True)


def test_the_head_may_be_resized_pruned_or_made_later():
    with torch.device("meta"):
        patched = patch(transformers.AutoModelForCausalLM.from_config(tiny("gpt2").config))
    own = tiny("gpt2")
    patched.to_empty(device="cpu").tie_weights()
    patched.load_state_dict(own.state_dict())
    check(patched, own)
    for model in (patched, own):
        torch.manual_seed(0)
        model.resize_token_embeddings(120, mean_resizing=False)
        prune.l1_unstructured(model.lm_head, "weight", 0.5)
    check(patched, own, batch(classes=120))


def test_other_threads_get_their_own_results():
    patched, own = (model.eval() for model in pair("granite"))
    calls = [batch(seed=seed) | ({"labels": None} if seed % 2 else {}) for seed in range(60)]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda inputs: patched(**inputs)[0], calls))
    assert_close(results, [own(**inputs)[0] for inputs in calls])


def test_trainer_accumulates_and_evaluates_alike(tmp_path):
    data = [{k: v[0] for k, v in batch(seed=seed).items()} for seed in range(16)]
    for place, item in enumerate(data):
        item["labels"][: place % 9] = -100  # so that batches weigh differently
    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=3,
        learning_rate=0.01,
        logging_steps=1,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        save_strategy="no",
        report_to=[],
        use_cpu=True,
    )

    def figures(model, **options):
        trainer = transformers.Trainer(model, arguments, train_dataset=data, **options)
        trainer.train()
        steps = [(log["loss"], log["grad_norm"]) for log in trainer.state.log_history[:3]]
        scores = trainer.evaluate(data)
        return [*sum(steps, ()), scores["eval_loss"], scores.get("eval_mean", 0)]

    patched, own = pair("gemma2")
    assert figures(patched) == pytest.approx(figures(own), rel=1e-4)
    metrics = {"compute_metrics": lambda seen: {"mean": abs(seen.predictions).mean()}}
    patch(patched, keep_logits_in_eval=True)
    assert figures(patched, **metrics) == pytest.approx(figures(own, **metrics), rel=1e-3)


def test_the_head_may_move_its_input_to_another_device():
    model = patch(tiny("llama"))
    head = model.lm_head.to("meta")
    head.forward = lambda hidden: nn.Linear.forward(head, hidden.to("meta"))
    assert model(**batch()).loss.is_meta


@pytest.mark.parametrize("count", [None, 0, torch.tensor(0)])
def test_a_batch_without_labels_adds_nothing(count):
    inputs = batch() | {"labels": torch.full((3, 11), -100), "num_items_in_batch": count}
    assert not any(value.any() for value in loss_and_gradients(pair("llama")[0], inputs).values())


def test_patching_under_autocast_leaves_no_stale_weights():
    with torch.autocast("cpu"):
        check(*pair("llama"), tolerance=0.04)
