"""Fine-tunes distilgpt2 through Trainer for a few steps: as it is, and then with the fused loss.

Needs `pip install transformers accelerate`, and downloads the model from Hugging Face. The text is
your own file, or else Python's language reference, which comes with Python.
"""

import argparse
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from torchops.compat.transformers import patch


class Log(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.losses: list[float] = []
        self.times: list[float] = []

    def on_train_begin(self, *_: object, **__: object) -> None:
        self.times.append(time.perf_counter())

    def on_log(self, *_: object, logs: dict[str, float], **__: object) -> None:
        if "loss" in logs:
            self.losses.append(logs["loss"])
            self.times.append(time.perf_counter())


def peak_mib(device: str) -> float:
    if device == "cuda":
        return torch.cuda.max_memory_allocated() / 2**20
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)


def train(
    fused: bool, model_name: str, texts: list[list[int]], batch: int
) -> tuple[list[float], float, float]:
    """Returns the losses, the median seconds a step, and the process's peak memory."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = AutoModelForCausalLM.from_pretrained(model_name)
    if fused:
        patch(model)  # the only difference between the two runs

    data, log = [{"input_ids": tokens, "labels": tokens} for tokens in texts], Log()
    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(
            folder,
            num_train_epochs=1,
            per_device_train_batch_size=batch,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            dataloader_pin_memory=False,
        )
        trainer = Trainer(model, settings, train_dataset=data, callbacks=[log])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    seconds = statistics.median(end - start for start, end in pairwise(log.times))
    return log.losses, seconds, peak_mib(model.device.type)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--length", type=int, default=256)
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
    texts = torch.tensor(tokens[:needed]).view(-1, arguments.length).tolist()

    print(f"{'loss':10}{'s a step':>10}{'peak MiB':>10}   curve")
    for name, fused in (("its own", False), ("torchops", True)):
        # A process each, so that each has its own peak.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            run = process.submit(train, fused, arguments.model, texts, arguments.batch)
            try:
                curve, seconds, peak = run.result()
            except ValueError as error:  # as from a model that `patch` refuses
                parser.error(str(error))
        print(f"{name:10}{seconds:10.2f}{peak:10.0f}  ", *(f"{loss:.4f}" for loss in curve))


if __name__ == "__main__":
    main()
