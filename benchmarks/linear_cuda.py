"""The losses for large vocabularies on a GPU, forward and backward, beside torch and Liger.

Liger-Kernel is timed where it is installed. The sharded loss runs on one rank, over NCCL.
"""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from gpu import DEVICE, IS_REHEARSAL, peak_mib, print_profile, sized, wall_times
from logits_inputs import Input, verify_cross_entropy
from timing import describe, print_table
from torch import Tensor

import torchops

Loss = Callable[..., Tensor]


def unfused(input: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(input, weight), target)


def linear_losses() -> dict[str, Loss]:
    losses: dict[str, Loss] = {"torchops": torchops.linear_cross_entropy, "Unfused": unfused}
    if importlib.util.find_spec("liger_kernel"):
        from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

        losses["Liger"] = liger_fused_linear_cross_entropy
    return losses


@dataclass(frozen=True)
class Head:
    name: str
    features: int
    classes: int
    rows: int = 8192

    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        rows, features = sized(self.rows, 8), sized(self.features, 16)
        classes = sized(self.classes, 64 + self.classes % 64)
        like = {"device": DEVICE, "dtype": torch.bfloat16}
        input = torch.randn(rows, features, **like).requires_grad_()
        weight = torch.randn(classes, features, **like).div_(features**0.5).requires_grad_()
        return input, weight, torch.randint(classes, (rows,), device=DEVICE)


HEADS = [Head("GPT-2", 768, 50257), Head("Llama 3.2 1B", 2048, 128256)]
HEADS += [Head("Llama 3 8B", 4096, 128256)]


def step(loss: Loss, *tensors: Tensor) -> list[Tensor]:
    value = loss(*tensors)
    return [value.detach(), *torch.autograd.grad(value, tensors[:-1])]


def linear_row(head: Head) -> list[object]:
    input, weight, target = head.tensors()
    steps = {
        name: partial(step, loss, input, weight, target) for name, loss in linear_losses().items()
    }
    expected = step(unfused, input.float(), weight.float(), target)
    for ours, exact in zip(steps["torchops"](), expected, strict=True):
        assert (ours - exact).norm() <= torch.finfo(input.dtype).eps * exact.norm()
    times = wall_times(steps, repeats=7)
    return [head.name, head.features, head.classes, *times.values(), *map(peak_mib, steps.values())]


def sharded_steps() -> dict[str, Callable[[], list[Tensor]]]:
    """On one of eight shards of Llama 3's vocabulary."""
    input = Input((sized(8192, 8), sized(16032, 40)), torch.bfloat16)
    logits, labels = input.logits(DEVICE), input.labels(DEVICE)
    verify_cross_entropy(torchops.vocab_parallel_cross_entropy, logits, labels)
    losses = {
        "`vocab_parallel_cross_entropy`": torchops.vocab_parallel_cross_entropy,
        "`cross_entropy`": torchops.cross_entropy,
        "`F.cross_entropy`": F.cross_entropy,
    }
    return {name: partial(step, loss, logits, labels) for name, loss in losses.items()}


def main() -> None:
    torch.manual_seed(0)
    print(describe(DEVICE))
    columns = [f"{name}, {unit}" for unit in ("ms", "MiB") for name in linear_losses()]
    print_table("Linear cross-entropy", ["Head", "H", "V", *columns], map(linear_row, HEADS))
    for head in HEADS[:2]:
        call = partial(step, torchops.linear_cross_entropy, *head.tensors())
        print_profile(f"`linear_cross_entropy`, {head.name}", call)

    backend = "gloo" if IS_REHEARSAL else "nccl"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    steps = sharded_steps()
    print_table("One shard of a vocabulary", ["Loss", "ms"], wall_times(steps, repeats=30).items())
    print_profile("one shard", steps["`vocab_parallel_cross_entropy`"])
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
