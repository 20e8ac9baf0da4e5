"""Lets the ranks of a process group check a call together, so that all raise or none does."""

import hashlib
from collections.abc import Sequence
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor

_MESSAGE_BYTES = 1024
_MISTAKES = (TypeError, ValueError, IndexError, NotImplementedError)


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
        self.group = group
        self.rank = dist.get_rank(group)
        self.size = dist.get_world_size(group)
        self.device_types = [
            pair.split(":")[0] for pair in dist.get_backend_config(group).split(",")
        ]
        # The same type on every rank, whatever tensors each was given.
        self.device = torch.device("cpu" if "cpu" in self.device_types else self.device_types[0])
        bound = cast(dist.ProcessGroup, group or dist.group.WORLD).bound_device_id
        if isinstance(sample, Tensor) and sample.device.type == self.device.type:
            self.device = sample.device
        elif bound is not None and bound.type == self.device.type:
            self.device = bound  # The current device may be another rank's.

    def agree(
        self, mistake: Exception | None, description: str, numbers: Sequence[int]
    ) -> list[list[int]]:
        """Returns every rank's `numbers`, of which all must give equally many.

        If any rank has a `mistake`, or their descriptions differ, all raise instead.
        """
        kinds = [code for code, kind in enumerate(_MISTAKES) if isinstance(mistake, kind)]
        code = -1 if mistake is None else (kinds or [_MISTAKES.index(ValueError)])[0]
        digest = hashlib.blake2b(description.encode(), digest_size=7).digest()
        reports = self._gather([code, int.from_bytes(digest, "little"), *numbers], torch.int64)
        for rank, (code, *_) in enumerate(reports):
            if code >= 0:
                message = self._gather_text(str(mistake))[rank]
                raise _MISTAKES[code](f"on rank {rank}: {message}") from mistake
        for rank, report in enumerate(reports):
            if report[1] != reports[0][1]:
                descriptions = self._gather_text(description)
                raise ValueError(
                    f"every rank must make the same call, but rank 0 has {descriptions[0]}; "
                    f"and rank {rank} has {descriptions[rank]}"
                )
        return [report[2:] for report in reports]

    def _gather(self, values: Sequence[int], dtype: torch.dtype) -> list[list[int]]:
        own = torch.tensor(values, dtype=dtype, device=self.device)
        gathered = own.new_empty(self.size, len(values))
        dist.all_gather(list(gathered), own, self.group)
        return gathered.tolist()

    def _gather_text(self, text: str) -> list[str]:
        padded = text.encode()[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES)
        texts = self._gather(list(padded), torch.uint8)
        return [bytes(text).decode(errors="replace").rstrip() for text in texts]
