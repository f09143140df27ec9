"""The memory of prepared K and V, as csrc/attention_layout.cuh lays it out."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..jit.launcher import Field
from ..tensors import ceil_div
from .backend import grown

BLOCK = 128
HEAD_DIMS = (64, 128)
_SCALE_WORDS = 72


def empty_tiles(statistics: Tensor, tokens: int) -> Tensor:
    batch, heads, _, dim = statistics.shape
    return statistics.new_empty(batch, heads, ceil_div(tokens, BLOCK), BLOCK * dim, dtype=torch.uint8)


def empty_notes(statistics: Tensor, tokens: int) -> Tensor:
    batch, heads, _, dim = statistics.shape
    return statistics.new_empty(batch, heads, ceil_div(tokens, BLOCK), _SCALE_WORDS + 16 + dim)


class Blocks(NamedTuple):
    keys: Tensor  # bytes [batch, heads, blocks, BLOCK * dim]
    values: Tensor  # the same
    notes: Tensor  # float32 [batch, heads, blocks, words]: scales, and then four outlier keys
    statistics: Tensor

    @classmethod
    def empty(cls, statistics: Tensor, tokens: int) -> "Blocks":
        keys, values = (empty_tiles(statistics, tokens) for _ in range(2))
        return cls(keys, values, empty_notes(statistics, tokens), statistics)

    def have_outlier_keys(self) -> Tensor:
        """[batch, heads, blocks]"""
        return (self.notes[..., _SCALE_WORDS:].view(torch.int32).unflatten(3, (4, -1))[..., 0] >= 0).any(3)

    def holding(self, tokens: int) -> "Blocks":
        count = ceil_div(tokens, BLOCK)
        return Blocks(grown(self.keys, count), grown(self.values, count), grown(self.notes, count), self.statistics)

    def fields(self, length: int) -> tuple[Field, ...]:
        return (*self, self.keys.shape[1], self.keys.shape[2], length)
