"""Times the linear loss, forward and backward, and measures its peak memory, beside torch's.

The memory includes the gradients.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from resident import in_fresh_process, peak_resident_mib
from timing import describe, print_table, time_cpu
from torch import Tensor

import torchops

FEATURES, CLASSES = 768, 50257  # GPT-2's
ROWS, FEW_ROWS = 2048, 32
REPEATS = 3
HAS_BFLOAT16 = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def unfused(input: Tensor, weight: Tensor, target: Tensor, reduction: str) -> Tensor:
    return F.cross_entropy(F.linear(input, weight), target, reduction=reduction)


LOSSES: dict[str, Callable[..., Tensor]] = {
    "torchops": torchops.linear_cross_entropy,
    "Unfused": unfused,
}
if hasattr(torch.nn, "LinearCrossEntropyOptions"):
    CHUNKED = torch.nn.LinearCrossEntropyOptions()
    LOSSES["torch's chunked"] = partial(F.linear_cross_entropy, options=CHUNKED)


@dataclass(frozen=True)
class Case:
    dtype: torch.dtype = torch.float32
    reduction: str = "mean"
    rows: int = ROWS

    def __str__(self) -> str:
        name = f'{str(self.dtype).removeprefix("torch.")} "{self.reduction}"'
        return name if self.rows == ROWS else f"{name}, N = {self.rows}"

    def contenders(self) -> list[str]:
        """Without oneDNN's bfloat16, a step of torch's takes minutes unless there are few rows."""
        crawls = self.dtype == torch.bfloat16 and not HAS_BFLOAT16
        return ["torchops"] if crawls and self.rows > FEW_ROWS else list(LOSSES)

    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        torch.manual_seed(0)
        input = torch.randn(self.rows, FEATURES, dtype=self.dtype).requires_grad_()
        weight = torch.randn(CLASSES, FEATURES, dtype=self.dtype).mul_(0.05).requires_grad_()
        return input, weight, torch.randint(CLASSES, (self.rows,))

    def step(self, name: str, input: Tensor, weight: Tensor, target: Tensor) -> list[Tensor]:
        loss = LOSSES[name](input, weight, target, reduction=self.reduction).sum()
        return [loss.detach(), *torch.autograd.grad(loss, (input, weight))]


def verify(case: Case) -> None:
    """On the same numbers in float32; 1,000 rows are several chunks."""
    input, weight, target = replace(case, rows=1000).tensors()
    actual = case.step("torchops", input, weight, target)
    expected = case.step("Unfused", input.float(), weight.float(), target)
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours - theirs).norm() <= max(torch.finfo(case.dtype).eps, 1e-5) * theirs.norm()


def peak_mib(case: Case, name: str) -> float:
    case.step(name, *replace(case, rows=8).tensors())
    return peak_resident_mib(partial(case.step, name, *case.tensors()))


def comparison(case: Case) -> list[object]:
    verify(case)
    tensors, names = case.tensors(), case.contenders()
    times = time_cpu({name: partial(case.step, name, *tensors) for name in names}, REPEATS)
    memory = {name: in_fresh_process(peak_mib, case, name) for name in names}
    share = memory["torchops"] / memory["Unfused"] if "Unfused" in memory else ""
    return [case, *(figures.get(name, "") for figures in (times, memory) for name in LOSSES), share]


def growth() -> Iterator[list[object]]:
    for rows in (1024, 4096):
        peak = in_fresh_process(peak_mib, Case(rows=rows), "torchops")
        yield [rows, peak, peak - 4 * (rows + CLASSES) * FEATURES / 2**20]


def main() -> None:
    cases = [Case(reduction=reduction) for reduction in ("mean", "sum", "none")]
    cases += [Case(torch.bfloat16, reduction) for reduction in ("mean", "none")]
    if len(cases[-1].contenders()) == 1:
        cases.append(Case(torch.bfloat16, rows=FEW_ROWS))
    print(describe("cpu"))
    header = [f"{name}, {unit}" for unit in ("ms", "MiB") for name in LOSSES]
    header = ["", *header, "Our memory / unfused"]
    print_table("Linear cross-entropy", header, map(comparison, cases))
    print_table("Memory by rows", ["N", "Peak, MiB", "Less the gradients"], growth())


if __name__ == "__main__":
    main()
