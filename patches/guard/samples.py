"""Holds a watched forward's comparisons on the card, and turns them into errors by segment and head."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_ROOM, _INDEX_ROOM = 1 << 20, 1 << 14  # floats, and positions
_QUIETEST_HEAD = 0.05  # of its segment's; the error of a head with less output than that cannot matter


class Error(NamedTuple):
    """Relative L2, over one segment's sampled tokens."""

    block: str
    kind: str
    segment: str
    by_head: list[float]  # a linear has one


class Kept(NamedTuple):
    """Of a block whose attention was sparse."""

    counts: Tensor  # as Sparsity has them
    shares_by_head: bool

    def shares(self) -> list[float]:
        return list((self.counts[0] / self.counts[1].clamp(min=1)).tolist())


@dataclass
class _Comparison:
    block: str
    labels: Sequence[tuple[str, str]]  # each token's kind of finding, and segment
    parts: list[tuple[int, int]] = field(default_factory=list)  # for each group of heads: its place, and its heads

    def within(self, floats: np.ndarray) -> np.ndarray:
        """[2, tokens, heads]: of the differences, and of what was expected."""
        size = 2 * len(self.labels)
        return np.concatenate([floats[at : at + size * heads].reshape(2, -1, heads) for at, heads in self.parts], 2)


class ErrorSamples:
    """Its memory is taken beforehand, as the host's allocation recorder lets nothing outlive its block."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._floats, self._used = device, torch.empty(_ROOM, device=device), 0
        self.comparisons: list[_Comparison] = []
        self.kept: dict[str, Kept] = {}
        self._indices: dict[tuple[int, ...], Tensor] = {}
        self._index_room = torch.empty(_INDEX_ROOM, dtype=torch.int64, device=device)
        self.most_bytes = 0
        self._gauged_block: str | None = None

    def note_memory(self, block: str) -> None:
        """Asking is slow, and the first block to run speaks for the others."""
        self._gauged_block = self._gauged_block or block
        if block == self._gauged_block and self._floats.is_cuda:
            counters = torch.cuda.memory_stats_as_nested_dict(self.device)  # memory_allocated is slower still
            self.most_bytes = max(self.most_bytes, counters["allocated_bytes"]["all"]["current"])

    def take(self, *shape: int) -> Tensor | None:
        """None once a forward has asked for more than any model that is known."""
        start, self._used = self._used, self._used + math.prod(shape)
        return self._floats[start : self._used].view(shape) if self._used <= _ROOM else None

    def on_card(self, positions: tuple[int, ...]) -> Tensor:
        """As an index. All blocks ask for the same few."""
        if positions not in self._indices:
            room, self._index_room = self._index_room[: len(positions)], self._index_room[len(positions) :]
            index = torch.tensor(positions, dtype=torch.int64, pin_memory=room.is_cuda)
            if len(room) < len(index):
                return index.to(self.device, non_blocking=True)
            self._indices[positions] = room.copy_(index, non_blocking=True)
        return self._indices[positions]

    def add(self, block: str, labels: Sequence[tuple[str, str]], both: Tensor, more_heads: bool = False) -> None:
        """Of [error | expected, tokens, heads, width]. `more_heads` continues the last comparison."""
        place = self._used
        if (norms := self.take(*both.shape[:3])) is not None:
            torch.linalg.vector_norm(both, dim=3, dtype=torch.float32, out=norms)
            if not more_heads:
                self.comparisons.append(_Comparison(block, labels))
            self.comparisons[-1].parts.append((place, both.shape[2]))

    def read(self) -> list[Error]:
        """Waits for the card, and makes room for the next forward."""
        squares = self._floats[: self._used].cpu().double().square().numpy()
        comparisons, self.comparisons, self._used = self.comparisons, [], 0
        alike: dict[object, list[_Comparison]] = {}  # taken together, as the card idles meanwhile
        for each in comparisons:
            alike.setdefault((*each.labels, *(heads for _, heads in each.parts)), []).append(each)
        errors: dict[str, list[Error]] = {each.block: [] for each in comparisons}
        for group in alike.values():
            labels, both = group[0].labels, np.stack([each.within(squares) for each in group])
            for label in dict.fromkeys(labels):
                own = [at for at, found in enumerate(labels) if found == label]
                relative = _relative(*both[:, :, own].sum(2).swapaxes(0, 1), tokens=len(own))
                for each, by_head in zip(group, relative, strict=True):
                    errors[each.block].append(Error(each.block, *label, by_head))
        return [error for own_errors in errors.values() for error in own_errors]


def _relative(differences: np.ndarray, sizes: np.ndarray, *, tokens: int) -> list[list[float]]:
    """From sums of squares by head. Zeros have no relative error, and what is not finite stops the run elsewhere."""
    with np.errstate(all="ignore"):
        errors = np.sqrt(differences / np.maximum(sizes, _QUIETEST_HEAD**2 * sizes.mean(1, keepdims=True)))
    # Among thousands of heads, some are unlucky in a segment of very few tokens.
    allowance = 1 + 0.5 / tokens if tokens < 8 else 1
    return list(np.nan_to_num(errors / allowance, posinf=0).tolist())
