"""Lets the ranks of a process group check a call together, so that all raise or none does.

Each call opens with an exchange of reports, which a kernel compares. The host reads them only in a
group's first call, and to explain an error.
"""

import contextlib
import hashlib
import weakref
from collections.abc import Iterator
from typing import NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor

from torchops import _native
from torchops.logits import _shard_operators as operators
from torchops.logits._conventions import bad_label
from torchops.logits._loss_operator import CrossEntropy, Problem
from torchops.logits._options import REDUCTIONS, LossOptions

_MISTAKES = (TypeError, ValueError, IndexError, NotImplementedError)
# Where the reports of each group travel, once its ranks have agreed on a call.
_agreed_devices: "weakref.WeakKeyDictionary[dist.ProcessGroup, torch.device]" = (
    weakref.WeakKeyDictionary()
)


class Shard(NamedTuple):
    """One rank's view of a call on which all agree."""

    target: Tensor
    weight: Tensor | None
    options: LossOptions
    all_classes: Tensor
    group: "dist.ProcessGroup"

    def loss(self, problem: Problem) -> CrossEntropy.Outputs:
        """That of the whole rows, of which `problem` has this rank's classes."""
        if problem.input.shape[1] == 0:
            sums = operators.sums_of_no_classes(problem.input)
        else:
            sums = operators.sum_shard(problem, self.all_classes)
        has_labels = not problem.target.is_floating_point()
        merged = operators.merge_shards(_gather(sums, self.group), problem.options, has_labels)
        return cast(CrossEntropy.Outputs, merged)

    def total(self, own: Tensor) -> Tensor:
        """Sums it over the ranks, in place."""
        dist.all_reduce(own, group=self.group)
        return own


class Ranks:
    def __init__(self, group: "dist.ProcessGroup | None", sample: object) -> None:
        """`sample` is a tensor on the device that the group should use, if the caller gave one."""
        if not (dist.is_available() and dist.is_initialized()):
            raise ValueError(
                "there is no process group: call torch.distributed.init_process_group first"
            )
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                f"group must be None or a ProcessGroup that includes this process, got {group!r}"
            )
        self.group = cast(dist.ProcessGroup, group or dist.group.WORLD)
        backends = dist.get_backend_config(group).split(",")
        self._device_types = [pair.split(":")[0] for pair in backends]
        # The same type on every rank, whatever tensors each was given.
        first = torch.device("cpu" if "cpu" in self._device_types else self._device_types[0])
        self._device, bound = _agreed_devices.get(self.group, first), self.group.bound_device_id
        if isinstance(sample, Tensor) and sample.device.type == self._device.type:
            self._device = sample.device
        elif bound is not None and bound.type == self._device.type:
            self._device = bound  # The current device may be another rank's.

    @contextlib.contextmanager
    def sharing_mistakes(self) -> Iterator[None]:
        """For checks that come before `agree`: the other ranks hear of their errors there."""
        try:
            yield
        except Exception as error:
            kinds = [code for code, kind in enumerate(_MISTAKES) if isinstance(error, kind)]
            code = (kinds or [_MISTAKES.index(ValueError)])[0]
            text = str(error).encode(errors="replace").decode()
            reports = self._exchange(None, 0, code, 0, 0, operators.NO_WEIGHT, text)
            raise _disagreement(reports, 0) or error from error

    def check_device(self, input: Tensor) -> None:
        if input.device.type not in self._device_types:
            served = " or ".join(self._device_types)
            raise ValueError(
                f"input must be on {served}, which the group serves, got {input.device}"
            )

    def agree(
        self, facts: str, classes: int, target: Tensor, weight: Tensor | None, options: LossOptions
    ) -> Shard:
        """`facts` says what else must be the same on every rank. `target` has one axis of rows."""
        labels, ignored = None if target.is_floating_point() else target, options.ignore_index
        text = _describe(facts, target, weight, options)
        digest = int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest(), "little")
        weights = operators.NO_WEIGHT if weight is None else len(weight)
        own = (labels, ignored, operators.NO_MISTAKE, digest, classes, weights, text)
        reports = self._exchange(*own).to(target.device)
        host_checks = self.group not in _agreed_devices or not _native.serves(target.device)
        if host_checks and (error := _disagreement(reports, ignored)):
            raise error
        _agreed_devices.setdefault(self.group, target.device)
        try:
            rank = self.group.rank()
            placed = operators.place_shard(reports, rank, labels, ignored, weight, classes)
        except ValueError as unexplained:
            raise _disagreement(reports, ignored) or unexplained from None
        return Shard(
            target if labels is None else placed.labels,
            None if weight is None else placed.weight,
            options._replace(ignore_index=operators.IGNORED),
            placed.all_classes,
            self.group,
        )

    def _exchange(self, labels: Tensor | None, *fields: int | str) -> Tensor:
        if labels is None:
            labels = torch.empty(0, dtype=torch.int64, device=self._device)
        return _gather(operators.write_report(labels.to(self._device), *fields), self.group)


def _gather(own: Tensor, group: "dist.ProcessGroup") -> Tensor:
    """Joins every rank's along the first axis, whose size is 1."""
    gathered = own.new_empty(group.size(), *own.shape[1:])
    # torch 2.13 has renamed it, and warns of the old name.
    gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
    gather(gathered, own, group)
    return gathered


def _describe(facts: str, target: Tensor, weight: Tensor | None, options: LossOptions) -> str:
    named = options._asdict()
    named |= {"reduction": REDUCTIONS[options.reduction], "softcap": options.softcap or None}
    parts = [
        f"{facts} on {target.device.type}",
        "probabilities" if target.is_floating_point() else "class indices",
        "no weight" if weight is None else "a weight",
        *(f"{name}={value!r}" for name, value in named.items()),
    ]
    return ", ".join(parts)


def _disagreement(gathered: Tensor, ignore_index: int) -> Exception | None:
    """What `Placing::locate` in csrc/logits/shards.h finds, in words."""
    reports = operators.read_reports(gathered)
    first, classes = reports[0], sum(report.classes for report in reports)
    for rank, report in enumerate(reports):
        if report.mistake != operators.NO_MISTAKE:
            return _MISTAKES[report.mistake](f"on rank {rank}: {report.text}")
    for rank, report in enumerate(reports):
        if report.digest != first.digest:
            return ValueError(
                f"every rank must make the same call, but rank 0 has {first.text}; "
                f"and rank {rank} has {report.text}"
            )
    if classes == 0:
        return ValueError("there must be at least one class on some rank, got none")
    for rank, report in enumerate(reports):
        if report.weights not in (operators.NO_WEIGHT, report.classes, classes):
            return ValueError(
                f"on rank {rank}: weight must have shape ({classes},) for all classes or "
                f"({report.classes},) for that rank's, got ({report.weights},)"
            )
        if report.lowest_label < 0 or report.highest_label >= classes:
            return bad_label(report.lowest_label or report.highest_label, classes, ignore_index)
    for rank, report in enumerate(reports):
        if report.checksum != first.checksum:
            return ValueError(f"target must be the same on every rank, but 0 and {rank} differ")
    return None
