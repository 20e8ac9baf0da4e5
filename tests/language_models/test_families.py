"""Every causal family of the installed transformers is refused, or gets its own loss."""

import copy
import re

import pytest
import torch

from tests.processes import ROOT
from torchops.compat.transformers import patch

transformers = pytest.importorskip("transformers")

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES  # noqa: E402

from tests.language_models.tiny import (  # noqa: E402
    assert_same,
    batch,
    loss_and_gradients,
    with_large_logits,
)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
FAMILIES_IN_THE_DOCS = (ROOT / "docs/transformers.md").read_text("utf-8").split("## Families")[1]

# The families' many names for their sizes, as patterns; the first match counts.
SMALL = {
    r"vocab_size.*|.*_vocab_size|hash_vocab.*": 97,
    r"hidden_size|d_model|n_embd|dim|emb(ed)?_dim|.*embedding_(size|dim)|word_embed_proj_dim": 64,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size|d_inner|dff|d_ff|lru_width|mamba_d_ssm).*": 128,
    r"(num_(attention_|key_value_|kv_)?|n_|(en|de)coder_attention_)heads?": 4,
    r"head_dim|.*v_head_dim|d_head|kv_channels|rotary_dim|.*_lora_rank|global_head_dim": 16,
    r"qk_(rope|nope)_head_dim": 8,
    r"(num_|n_)(local_|routed_)?experts|moe_num_experts|zero_expert_num": 4,
    r"num_experts_per_tok.*|moe_(top_?)?k": 2,
    r"n_group|topk_group|(mamba_)?n_groups|first_k_dense_replace": 1,
    r"(mamba_)?(d_state|state_size|chunk_size)|ssm_state_size": 16,
    r"(pad|bos|eos|decoder_start|sep|cls)_token_id": 1,
}
LAYERS = r"num_(hidden_)?layers|n_layers?|(en|de)coder_layers|num_blocks"
MOST_PARAMETERS = 20_000_000
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "num_key_value_heads": 4}
EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
TWO_LAYERS = {"num_hidden_layers": 2}
# Reformer seeds torch anew in training.
NO_CHANCE = {"hash_seed": 0, "hidden_dropout_prob": 0.0, "local_attention_probs_dropout_prob": 0.0}
# What the patterns and the defaults leave out.
EXTRAS = {
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 97},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 64},
    },
    "deepseek_v2": EXPERTS,
    "dots1": EXPERTS,
    "gemma3n_text": {"intermediate_size": 64, "hidden_size_per_layer_input": 8},
    "granitemoehybrid": MAMBA | TWO_LAYERS | {"layer_types": ["mamba", "attention"]},
    "lfm2_moe": TWO_LAYERS | {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "reformer": {"axial_pos_embds_dim": [32, 32], "axial_pos_shape": [4, 4]} | NO_CHANCE,
    "xlstm": {"qk_dim_factor": 1.0},
    "xmod": {"default_language": "en_XX"},
}


def shrunk(settings, layers):
    small = {}
    for name, value in settings.items():
        sizes = [size for pattern, size in SMALL.items() if re.fullmatch(pattern, name)]
        if isinstance(value, dict) and "model_type" in value:
            small[name] = shrunk(value, layers) | {"model_type": value["model_type"]}
        elif type(value) is int and re.fullmatch(LAYERS, name):
            small[name] = min(value, layers)
        elif type(value) is int and sizes:
            small[name] = min(value, sizes[0])
        elif name in ("is_decoder", "output_router_logits"):
            small[name] = True
    return small


def attempts(family):
    settings = transformers.AutoConfig.for_model(family).to_dict()
    for layers in (2, 4, 100):  # Some have a pattern of layers that needs more.
        small = shrunk(settings, layers) | EXTRAS.get(family, {})
        yield small
        yield small | {"head_dim": 8}
        yield small | {"head_dim": 16, "num_key_value_heads": 4, "num_heads": 8}
        yield small | MAMBA


def built(family):
    """A small model that trains, and its loss and gradients."""
    for settings in attempts(family):
        try:
            config = transformers.AutoConfig.for_model(family, **copy.deepcopy(settings))
            with torch.device("meta"):
                size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
            if size > MOST_PARAMETERS:
                continue
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
            twin = copy.deepcopy(with_large_logits(model))
            expected = loss_and_gradients(twin, batch(length=16))
        except Exception:
            continue
        if all(value.isfinite().all() for value in expected.values()):
            return model, expected
    raise ValueError


@pytest.mark.parametrize("family", sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
def test_it_is_fused_exactly_or_refused_as_the_docs_say(family):
    try:
        model, expected = built(family)
    except Exception:
        pytest.skip("it does not train at a small size")
    is_listed = f"`{family}`" in FAMILIES_IN_THE_DOCS
    try:
        patch(model)
    except ValueError:
        assert is_listed or f"transformers {transformers.__version__}" not in FAMILIES_IN_THE_DOCS
        return
    assert not is_listed
    assert_same(loss_and_gradients(model, batch(length=16)), expected, 2e-4)
    assert model(**batch(length=16)).logits is None


def test_a_z_loss_in_the_config_is_refused():
    model, _ = built("bamba")
    model.z_loss_coefficient = 1e-6
    with pytest.raises(ValueError, match="another term that reads its logits"):
        patch(model)
