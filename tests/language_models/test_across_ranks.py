"""Patched models under DDP and FSDP2, against one unpatched process that sees every batch."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from torchops.compat.transformers import patch

pytest.importorskip("transformers")
pytest.importorskip("peft")

from tests.language_models.test_patch import with_adapter
from tests.language_models.tiny import assert_same, batch, tiny

pytestmark = pytest.mark.slow


def made(kind):
    model = tiny("gemma2", tie_word_embeddings=kind == "tied")
    return with_adapter(model, target_modules=["q_proj", "lm_head"]) if kind == "adapter" else model


def wrapped(model, how):
    if how == "ddp":
        return DistributedDataParallel(model)
    inner = model.get_base_model() if hasattr(model, "peft_config") else model
    body, mesh = inner.model, init_device_mesh("cpu", (2,))
    if how == "columns":
        plan = {"lm_head": ColwiseParallel(output_layouts=Replicate())}
        return parallelize_module(model, mesh, plan)
    heads = {"fsdp": [], "fsdp head": [inner.lm_head], "fsdp group": [[body.norm, inner.lm_head]]}
    for part in (*body.layers, *heads[how], model):
        fully_shard(part, mesh=mesh)
    return model


def trained(model, seeds):
    """What two steps, of two batches each, add to the parameters."""
    parameters = [p for p in model.parameters() if p.requires_grad]
    before, optimizer = whole(parameters), torch.optim.SGD(parameters, 0.02)
    for step in range(4):
        outputs = [model(**batch(seed=10 * step + seed)) for seed in seeds]
        (sum(output.loss for output in outputs) / len(seeds)).backward()
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()
    changes = {str(i): new - before[i] for i, new in enumerate(whole(parameters))}
    return changes, outputs[0].logits is None


def whole(tensors):
    return [(t.full_tensor() if isinstance(t, DTensor) else t).detach().clone() for t in tensors]


def on_a_rank(rank, kind, how, patched_first):
    model = wrapped(patch(made(kind)), how) if patched_first else patch(wrapped(made(kind), how))
    return trained(model, [0, 1] if how == "columns" else [rank])


@pytest.mark.parametrize("patched_first", [False, True])
@pytest.mark.parametrize(
    ("kind", "how"),
    [
        ("tied", "ddp"),
        ("adapter", "ddp"),
        ("tied", "fsdp"),
        ("adapter", "fsdp"),
        ("untied", "fsdp head"),
        ("adapter", "fsdp head"),
        ("untied", "fsdp group"),
        ("untied", "columns"),
    ],
)
def test_it_trains_as_one_process_does(ranks_of_size, kind, how, patched_first):
    expected, _ = trained(made(kind), [0, 1])
    for changes, is_fused in ranks_of_size(2).run(on_a_rank, kind, how, patched_first):
        assert is_fused
        assert_same(changes, expected, 1e-3)


def under_autocast(rank):
    model = patch(wrapped(made("tied"), "fsdp"))
    with torch.autocast("cpu"):
        loss = model(**batch()).loss
    loss.backward()
    return dict(enumerate(whole(parameter.grad for parameter in model.parameters())))


def test_the_first_calls_trial_leaves_autocast_no_stale_weights(ranks_of_size):
    own = made("tied")
    with torch.autocast("cpu"):
        loss = own(**batch()).loss
    expected = dict(enumerate(torch.autograd.grad(loss, list(own.parameters()))))
    for gradients in ranks_of_size(2).run(under_autocast):
        assert_same(gradients, expected, 0.05)
