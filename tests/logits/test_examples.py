import re
import runpy
import socket

import pytest
import torch

from tests.processes import ROOT, run_python

pytestmark = pytest.mark.slow


def sharded_curve(ranks):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", f"--master-port={port}"]
    output = run_python(*launcher, "examples/shard_classes.py", "--steps=30").stdout
    return [float(loss) for loss in re.findall(r"loss (\d+\.\d+)", output)]


def test_sharded_classes_train_as_on_one_rank():
    alone = sharded_curve(1)
    assert alone[-1] < 0.9 * alone[0]
    assert sharded_curve(3) == pytest.approx(alone, abs=2e-3)


def test_gpt2_has_the_same_curve_with_either_loss():
    pytest.importorskip("transformers")
    sizes = ["--steps=3", "--batch=2", "--length=64"]
    lines = run_python("examples/finetune_gpt2.py", *sizes).stdout.splitlines()
    own, ours = (
        [float(word) for word in line.split()[-3:]]
        for line in lines
        if line.startswith(("its own", "torchops "))
    )
    assert max(own) < 6  # a model with random weights would be at 10.8
    assert ours == pytest.approx(own, abs=1e-3)


@pytest.mark.parametrize(
    ("kind", "settings", "reason"),
    [
        ("gpt2", {}, None),
        ("llama", {}, None),
        ("gemma2", {}, "caps or scales"),
        ("cohere", {}, "caps or scales"),
        ("roberta", {"is_decoder": True}, "more layers"),
        ("mixtral", {"output_router_logits": True}, "not the plain cross-entropy"),
    ],
)
def test_the_gpt2_recipe_refuses_models_that_it_would_get_wrong(kind, settings, reason):
    transformers = pytest.importorskip("transformers")
    example = runpy.run_path(str(ROOT / "examples" / "finetune_gpt2.py"))
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes, **heads, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).train()
    found = example["refusal"](model, torch.randint(3, 50, (1, 16)))
    assert found is None if reason is None else reason in found
