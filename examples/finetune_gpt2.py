"""Fine-tunes distilgpt2 for a few steps with its own loss, then with linear_cross_entropy.

Needs `pip install transformers`, and downloads the model from Hugging Face. The text is your own
file, or else Python's language reference, which comes with Python. A model whose loss is more than
one linear layer and a cross-entropy is refused.
"""

import argparse
import multiprocessing
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

import torchops


def own_loss(model: nn.Module, tokens: Tensor) -> Tensor:
    return model(tokens, labels=tokens, use_cache=False).loss


def linear_loss(model: nn.Module, tokens: Tensor) -> Tensor:
    hidden = model.base_model(tokens, use_cache=False).last_hidden_state
    head = model.get_output_embeddings()  # its weight is tied to the embedding
    return torchops.linear_cross_entropy(
        hidden[:, :-1], head.weight, tokens[:, 1:], linear_bias=head.bias
    )


@torch.no_grad()
def refusal(model: nn.Module, tokens: Tensor) -> str | None:
    """Why `linear_loss` would not be this model's own loss, if it would not."""
    head = model.get_output_embeddings()
    if type(head) is not nn.Linear:
        return f"its output layer is a {type(head).__name__}, not a plain nn.Linear"
    torch.manual_seed(0)  # the same dropout in both runs
    own = model(tokens, labels=tokens, use_cache=False)
    torch.manual_seed(0)
    hidden = getattr(model.base_model(tokens, use_cache=False), "last_hidden_state", None)
    if hidden is None or hidden.shape[-1] != head.in_features:
        return "its output layer does not read the base model's last hidden state"
    logits = F.linear(hidden, head.weight, head.bias).float()
    # Exactly, since a cap hardly changes small logits, and they may grow in training.
    if not torch.equal(own.logits.float(), logits):
        return "its logits are not one product: it caps or scales them, or has more layers"
    plain = F.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())
    if not torch.isclose(own.loss.float(), plain, rtol=1e-5):
        return "its loss is not the plain cross-entropy of the next token"
    return None


class UnsupportedModel(Exception):
    pass


LOSSES = {"its own": own_loss, "torchops": linear_loss}


def peak_mib(device: str) -> float:
    if device == "cuda":
        return torch.cuda.max_memory_allocated() / 2**20
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)


def train(loss_name: str, model_name: str, batches: list) -> tuple[list[float], float, float]:
    """Returns the losses, the median seconds a step, and the process's peak memory."""
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(model_name).to(device).train()
    # A few tokens are enough, and add nothing to the peak memory.
    if reason := refusal(model, torch.tensor([batches[0][0][:16]], device=device)):
        raise UnsupportedModel(f"linear_cross_entropy would get {model_name} wrong: {reason}")
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    torch.manual_seed(0)  # the same dropout for both losses
    curve, seconds = [], []
    for batch in batches:
        start = time.perf_counter()
        loss = LOSSES[loss_name](model, torch.tensor(batch, device=device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        curve.append(loss.item())
        seconds.append(time.perf_counter() - start)
    return curve, statistics.median(seconds), peak_mib(device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--length", type=int, default=128)
    arguments = parser.parse_args()
    shape = (arguments.steps, arguments.batch, arguments.length)
    if min(shape) < 1 or arguments.length < 2:
        parser.error("--steps and --batch must be at least 1, and --length at least 2")
    try:
        text = arguments.text.read_text("utf-8-sig") if arguments.text else "".join(topics.values())
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {arguments.text}: {error}")
    tokens = AutoTokenizer.from_pretrained(arguments.model)(text, verbose=False).input_ids
    needed = torch.Size(shape).numel()
    if len(tokens) < needed:
        parser.error(f"the text has {len(tokens)} tokens, and these steps need {needed}")
    batches = torch.tensor(tokens[:needed]).view(shape).tolist()

    print(f"{'loss':10}{'s a step':>10}{'peak MiB':>10}   curve")
    for name in LOSSES:
        # A process each, so that each has its own peak.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            run = process.submit(train, name, arguments.model, batches)
            try:
                curve, seconds, peak = run.result()
            except UnsupportedModel as error:
                parser.error(str(error))
        print(f"{name:10}{seconds:10.2f}{peak:10.0f}  ", *(f"{loss:.4f}" for loss in curve))


if __name__ == "__main__":
    main()
