"""Whether a gain in score is more than chance."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torchops.crf._metrics import Scorer

# The best of many settings that do nothing still gains two or three standard errors.
_STANDARD_ERRORS = 3.5
# The points are dealt into groups, in blocks, as the errors of neighbours are alike.
_GROUPS = 32
_BLOCKS = 512
# A gain in n blocks is at most about sqrt(n) standard errors, so a small object needs small ones.
_FEWEST_CHANGED_BLOCKS = 48


def _numbered_blocks(examples: Sequence[Tensor], side: int) -> tuple[list[Tensor], int]:
    """The block of each point of each (B, *S) tensor, and how many there are."""
    numbered, count = [], 0
    for points in examples:
        shape = [len(points), *(math.ceil(size / side) for size in points.shape[1:])]
        blocks = torch.arange(count, count + math.prod(shape), device=points.device).view(shape)
        for axis, size in enumerate(points.shape[1:], start=1):
            blocks = blocks.index_select(axis, torch.arange(size, device=points.device) // side)
        numbered.append(blocks)
        count += math.prod(shape)
    return numbered, count


def _groups(changed: Sequence[Tensor]) -> list[Tensor]:
    """A group for each point; the same every time."""
    points = sum(mask.numel() for mask in changed)
    side = max(round((points / _BLOCKS) ** (1 / (changed[0].dim() - 1))), 1)
    while True:
        numbered, count = _numbered_blocks(changed, side)
        hit = torch.cat([blocks[mask] for blocks, mask in zip(numbered, changed, strict=True)])
        if side == 1 or len(hit.unique()) >= _FEWEST_CHANGED_BLOCKS:
            break
        side //= 2
    generator = torch.Generator().manual_seed(0)
    dealt = torch.randint(_GROUPS, (count,), generator=generator, device="cpu", dtype=torch.uint8)
    return [dealt.to(blocks.device)[blocks] for blocks in numbered]


def _beats(
    scorer: Scorer, refined: Sequence[Tensor], rival: Sequence[Tensor], labels: Sequence[Tensor]
) -> bool:
    """Finds the gain's standard error by undoing it in one group at a time."""

    def score(predictions: Sequence[Tensor]) -> float:
        # One stray point of an absent class would move the mean by a whole class's share.
        return scorer.score_all(predictions, labels, counts_absent=False)

    groups = _groups(list(map(torch.ne, refined, rival)))
    undone = [
        score(list(map(torch.where, [own == group for own in groups], rival, refined)))
        for group in range(_GROUPS)
    ]
    error = float(torch.tensor(undone, dtype=torch.float64).std()) * math.sqrt(_GROUPS)
    return score(refined) - score(rival) > _STANDARD_ERRORS * error


def gains_more_than_chance(
    scorer: Scorer, refined: Sequence[Tensor], plain: Sequence[Tensor], labels: Sequence[Tensor]
) -> bool:
    """Over the plain predictions, or one label everywhere if that is better.

    A CRF can flood an image with one label, which raises the Dice of noise from 1/2 to 2/3.
    """
    counts = torch.bincount(torch.cat([own[own != scorer.ignore_index] for own in labels]))
    commonest = counts.argsort(descending=True, stable=True)[:2].tolist()
    floods = [[torch.full_like(own, label) for own in labels] for label in commonest]
    rival = max([plain, *floods], key=lambda predictions: scorer.score_all(predictions, labels))
    return _beats(scorer, refined, rival, labels)
