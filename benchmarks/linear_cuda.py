"""The losses for large vocabularies on a GPU, forward and backward, beside torch and Liger.

Liger-Kernel is timed where it is installed. The sharded losses run on one rank, over NCCL.
"""

import contextlib
import importlib.util
from collections.abc import Callable, Iterator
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


def scored(input: Tensor, weight: Tensor, target: Tensor, **options: int) -> Tensor:
    """A policy's loss with a bonus for entropy."""
    scores = torchops.linear_token_scores(input, weight, target, **options)
    return -(scores.log_prob + 0.1 * scores.entropy).mean()


def unfused_scored(input: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    log_p = F.linear(input, weight).log_softmax(1)
    return F.nll_loss(log_p, target) + 0.1 * (log_p.exp() * log_p).sum(1).mean()


def teacher_of(input: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The same layer, on other tokens."""
    return input.detach().roll(1, 0), weight.detach()


def distilled(input: Tensor, weight: Tensor, target: Tensor, **options: int) -> Tensor:
    return torchops.linear_kl_div(input, weight, *teacher_of(input, weight), **options)


def unfused_distilled(input: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    layers = (input, weight), teacher_of(input, weight)
    student, teacher = (F.linear(*layer).log_softmax(1) for layer in layers)
    return F.kl_div(student, teacher, reduction="batchmean", log_target=True)


def in_a_group(input: Tensor, weight: Tensor, target: Tensor, **options: int) -> Tensor:
    return torchops.linear_cross_entropy(input, weight, target, group=dist.group.WORLD, **options)


OTHER_LOSSES: dict[str, dict[str, Loss]] = {
    "`linear_token_scores`": {"torchops": scored, "Unfused": unfused_scored},
    "`linear_kl_div`": {"torchops": distilled, "Unfused": unfused_distilled},
    "`linear_cross_entropy` in a group": {"torchops": in_a_group, "Unfused": unfused},
}


@contextlib.contextmanager
def only_rank() -> Iterator[None]:
    backend = "gloo" if IS_REHEARSAL else "nccl"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@dataclass(frozen=True)
class Head:
    name: str
    features: int
    classes: int
    rows: int = 8192

    def tensors(
        self, rehearsed: tuple[int, int, int] = (8, 16, 64)
    ) -> tuple[Tensor, Tensor, Tensor]:
        """A rehearsal has so many rows, features and classes, and keeps the classes' remainder."""
        rows, features = sized(self.rows, rehearsed[0]), sized(self.features, rehearsed[1])
        classes = sized(self.classes, rehearsed[2] + self.classes % 64)
        like = {"device": DEVICE, "dtype": torch.bfloat16}
        input = torch.randn(rows, features, **like).requires_grad_()
        weight = torch.randn(classes, features, **like).div_(features**0.5).requires_grad_()
        return input, weight, torch.randint(classes, (rows,), device=DEVICE)


HEADS = [Head("GPT-2", 768, 50257), Head("Llama 3.2 1B", 2048, 128256)]
HEADS += [Head("Llama 3 8B", 4096, 128256)]


def step(loss: Loss, *tensors: Tensor) -> list[Tensor]:
    value = loss(*tensors)
    return [value.detach(), *torch.autograd.grad(value, tensors[:-1])]


def linear_row(head: Head, losses: dict[str, Loss]) -> list[object]:
    input, weight, target = head.tensors()
    steps = {name: partial(step, loss, input, weight, target) for name, loss in losses.items()}
    expected = step(losses["Unfused"], input.float(), weight.float(), target)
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


def print_linear(title: str, heads: list[Head], losses: dict[str, Loss]) -> None:
    columns = [f"{name}, {unit}" for unit in ("ms", "MiB") for name in losses]
    print_table(title, ["Head", "H", "V", *columns], (linear_row(head, losses) for head in heads))


def main() -> None:
    torch.manual_seed(0)
    print(describe(DEVICE))
    print_linear("Linear cross-entropy", HEADS, linear_losses())
    for head in HEADS[:2]:
        call = partial(step, torchops.linear_cross_entropy, *head.tensors())
        print_profile(f"`linear_cross_entropy`, {head.name}", call)

    with only_rank():
        for title, losses in OTHER_LOSSES.items():
            print_linear(title, HEADS[:2], losses)
        steps = sharded_steps()
        print_table("One shard of a vocabulary", ["Loss", "ms"], wall_times(steps, 30).items())
        print_profile("one shard", steps["`vocab_parallel_cross_entropy`"])


if __name__ == "__main__":
    main()
