"""Tiny random models of transformers, and their losses and gradients."""

import torch
import transformers

SIZES = {
    "vocab_size": 97,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
FAMILIES = {
    "gpt2": {},  # tied, and with dropout
    "llama": {},
    "qwen2": {},
    "qwen3": {},
    "mistral": {},
    "gemma2": {"final_logit_softcapping": 3.0},
    "cohere": {},
    "granite": {"logits_scaling": 3.0},
    "phi": {},  # a head with a bias
    "mixtral": {"output_router_logits": True, "router_aux_loss_coef": 0.5, "num_local_experts": 3},
}


def tiny(family, **settings):
    torch.manual_seed(0)
    settings = SIZES | FAMILIES.get(family, {}) | settings
    config = transformers.AutoConfig.for_model(family, **settings)
    return with_large_logits(transformers.AutoModelForCausalLM.from_config(config))


def with_large_logits(model):
    """So that a missed cap, scale or bias shows."""
    with torch.no_grad():
        head = model.get_output_embeddings()
        for parameter in head.parameters() if isinstance(head, torch.nn.Module) else ():
            parameter.normal_()
    return model.train()


def batch(rows=3, length=11, classes=97, seed=0):
    tokens = torch.randint(
        3, classes, (rows, length), generator=torch.Generator().manual_seed(seed)
    )
    labels = tokens.clone()
    labels[0, :4] = -100
    return {"input_ids": tokens, "labels": labels}


def loss_and_gradients(model, inputs, call=None):
    model.zero_grad()
    torch.manual_seed(1)  # the same dropout
    loss = (model if call is None else call)(**inputs)[0]
    loss.backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"loss": loss.detach(), **gradients}


def assert_same(actual, expected, tolerance=2e-5):
    assert list(actual) == list(expected)
    largest = max(value.float().norm() for name, value in expected.items() if name != "loss")
    for name, value in expected.items():
        assert actual[name].dtype == value.dtype, name
        scale = value.float().norm() + (0 if name == "loss" else 0.05 * largest)
        assert (actual[name].float() - value.float()).norm() <= tolerance * scale, name
