"""What `patch` finds out about a model, at first and in each later call."""

import copy

import pytest
import torch
from torch import nn

import torchops
from torchops.compat.transformers import patch

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

from tests.language_models.test_patch import check, pair  # noqa: E402
from tests.language_models.tiny import (  # noqa: E402
    batch,
    tiny,
)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning:peft")]


def changing(change):
    """A family that nobody has seen."""

    class Unseen(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels=None, **options):
            logits = self.lm_head(self.model(input_ids).last_hidden_state)

            def loss(logits=logits, labels=labels):
                return self.loss_function(logits, labels, self.vocab_size, **options)

            return transformers.modeling_outputs.CausalLMOutput(
                change(loss, logits, labels), logits
            )

    return Unseen(tiny("llama").config)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda loss, z, y: loss(z.clamp(-50, 50)), "more to its logits"),
        (lambda loss, z, y: loss(z + (torch.arange(97) == 60) * 1e-3), "more to its logits"),
        (lambda loss, z, y: loss(z.roll(1, -1)), "more to its logits"),
        (lambda loss, z, y: loss(z - 1e-7 * z**3), "more to its logits"),
        (lambda loss, z, y: loss(z[:, 1:].contiguous(), y[:, 1:]), "leaves out"),
        (lambda loss, z, y: loss(labels=y.flip(1)), "changes its labels"),
        (lambda loss, z, y: 1e-9 * z.logsumexp(-1).mean() + loss(), "another term"),
        (lambda loss, z, y: loss(0.25 * z + 0.75 * z.detach()), "changes the gradient"),
        (lambda loss, z, y: loss(z * torch.ones((), requires_grad=True)), "it learns a change"),
        (lambda loss, z, y: loss() + loss(), "not one call"),
        (lambda loss, z, y: z.mean(), "not one call"),
    ],
)
def test_it_refuses_what_it_would_get_wrong(change, reason):
    model = changing(change)
    with pytest.raises(ValueError, match=f"cannot fuse the loss of Unseen: .*{reason}"):
        patch(model)
    assert model(**batch()).logits.shape == (3, 11, 97)


def test_it_finds_the_formula_of_an_unseen_family():
    own = changing(lambda loss, z, y: 2 * loss(0.1 * torch.tanh(z * -7)) + 1)
    check(patch(copy.deepcopy(own)), own)


def test_it_refuses_a_head_that_mixes_tokens():
    model = tiny("llama")
    model.lm_head = nn.Sequential(nn.Softmax(1), model.lm_head)
    with pytest.raises(ValueError, match=r"the fused loss is .* and its own"):
        patch(model)


def test_a_later_change_raises():
    patched, own = pair("gemma2")
    patched.config.final_logit_softcapping = own.config.final_logit_softcapping = 3.01
    with pytest.raises(RuntimeError, match=r"call patch\(model\) again"):
        patched(**batch())
    check(patch(patched), own)
    patched.loss_function = lambda logits, *_, **__: logits.mean()
    with pytest.raises(ValueError, match="its loss_function is not"):
        patched(**batch())

    def with_z_loss(loss, z, y):
        return loss() + (z.logsumexp(-1).mean() if torch.is_grad_enabled() else 0)

    with pytest.raises(RuntimeError, match="no longer its own"):
        patch(changing(with_z_loss))(**batch())
    scale = torch.ones(())
    patched = patch(changing(lambda loss, z, y: loss(z * scale)))
    scale.requires_grad_()
    with pytest.raises(ValueError, match="learns a change"):
        patched(**batch())


@pytest.mark.parametrize(
    "hook",
    [
        lambda logits: torchops.scale_grad(logits, 0.9),
        lambda logits: logits.register_hook(lambda gradient: gradient.clamp(-1, 1)) and None,
    ],
)
def test_a_hook_that_changes_the_gradient_raises(hook):
    patched, _ = pair("gemma2")
    patched.lm_head.register_forward_hook(lambda module, args, logits: hook(logits))
    with pytest.raises(RuntimeError, match="their gradient"):
        patched(**batch()).loss.backward()


@pytest.mark.parametrize("family", ["gemma2", "granite"])
def test_a_hook_may_round_the_logits(family):
    own = tiny(family)
    own.lm_head.register_forward_hook(lambda module, args, logits: logits.bfloat16())
    check(patch(copy.deepcopy(own)), own, tolerance=0.02)


def test_mistakes_leave_the_model_usable():
    patched, own = pair("llama")
    with pytest.raises(IndexError, match="target 97 is out of range"):
        patched(**batch() | {"labels": torch.full((3, 11), 97)})
    with pytest.raises(ValueError, match="each of the 33 tokens"):
        patched(**batch() | {"labels": torch.zeros(3, 10).long()})
    check(patched, own)
    with pytest.raises(TypeError, match="must be a PreTrainedModel"):
        patch(nn.Linear(2, 2))
    with pytest.raises(ValueError, match="takes no labels"):
        patch(own.model)
