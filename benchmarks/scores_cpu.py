"""Times token scores and distillation, forward and backward, and measures their peak memory."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from linear_cpu import REPEATS, Case
from resident import in_fresh_process, peak_resident_mib
from timing import describe, print_table, time_cpu
from torch import Tensor

import torchops


def fused_scores(input: Tensor, weight: Tensor, target: Tensor, *_: Tensor) -> Tensor:
    return torch.stack(torchops.linear_token_scores(input, weight, target))


def unfused_scores(input: Tensor, weight: Tensor, target: Tensor, *_: Tensor) -> Tensor:
    logits = F.linear(input, weight)
    log_p = logits.log_softmax(1)
    log_prob, entropy = log_p.gather(1, target[:, None])[:, 0], -(log_p.exp() * log_p).sum(1)
    return torch.stack([log_prob, entropy, logits.logsumexp(1), logits.argmax(1)])


def losses_of_rows(input: Tensor, weight: Tensor, target: Tensor, *_: Tensor) -> Tensor:
    return torchops.linear_cross_entropy(input, weight, target, reduction="none")


def fused_divergence(input: Tensor, weight: Tensor, _: Tensor, *teacher: Tensor) -> Tensor:
    return torchops.linear_kl_div(input, weight, *teacher)


def unfused_divergence(input: Tensor, weight: Tensor, _: Tensor, *teacher: Tensor) -> Tensor:
    student, taught = (F.linear(*layer).log_softmax(1) for layer in ((input, weight), teacher))
    return F.kl_div(student, taught, reduction="batchmean", log_target=True)


Contenders = dict[str, Callable[..., Tensor]]
# Ours comes first, and the unfused one, which it is checked against, last.
SCORES: Contenders = {
    "`linear_token_scores`": fused_scores,
    '`linear_cross_entropy`, `"none"`': losses_of_rows,
    "unfused torch": unfused_scores,
}
DIVERGENCES: Contenders = {"`linear_kl_div`": fused_divergence, "unfused torch": unfused_divergence}


def tensors(case: Case) -> list[Tensor]:
    input, weight, target = case.tensors()
    return [input, weight, target, input.detach().flip(1), weight.detach().clone()]


def step(function: Callable[..., Tensor], given: list[Tensor]) -> list[Tensor]:
    result = function(*given)
    return [result.detach(), *torch.autograd.grad(result.sum(), given[:2])]


def peak_mib(function: Callable[..., Tensor]) -> float:
    step(function, tensors(Case(rows=8)))
    return peak_resident_mib(partial(step, function, tensors(Case())))


def comparison(contenders: Contenders) -> Iterator[list[object]]:
    ours, *_, unfused = contenders.values()
    given = tensors(Case(rows=500))
    for actual, expected in zip(step(ours, given), step(unfused, given), strict=True):
        assert (actual - expected).norm() <= 1e-4 * expected.norm()
    given = tensors(Case())
    times = time_cpu({name: partial(step, f, given) for name, f in contenders.items()}, REPEATS)
    peaks = {name: in_fresh_process(peak_mib, function) for name, function in contenders.items()}
    own, *others = contenders
    yield [own, f"{times[own]:.0f} ms", f"{peaks[own]:.0f} MiB"]
    for name in others:
        yield [f"Ratio to {name}", times[own] / times[name], peaks[own] / peaks[name]]


if __name__ == "__main__":
    print(describe("cpu"))
    print_table("Token scores", ["", "Time", "Memory"], comparison(SCORES))
    print_table("Distillation", ["", "Time", "Memory"], comparison(DIVERGENCES))
