"""The memory of prepared K and V, as csrc/attention_layout.cuh lays it out."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..jit.launcher import Field
from ..tensors import ceil_div
from .backend import grown

BLOCK = 128
HEAD_DIMS = (64, 128)


class Blocks(NamedTuple):
    keys: Tensor  # bytes [batch, heads, blocks, BLOCK * dim]
    values: Tensor  # the same
    notes: Tensor  # float32 [batch, heads, blocks, 88 + dim]: 72 of scales, and then outlier keys
    statistics: Tensor

    @classmethod
    def empty(cls, statistics: Tensor, tokens: int) -> "Blocks":
        batch, heads, _, dim = statistics.shape
        shape = batch, heads, ceil_div(tokens, BLOCK)
        keys, values = (statistics.new_empty(*shape, BLOCK * dim, dtype=torch.uint8) for _ in range(2))
        return cls(keys, values, statistics.new_empty(*shape, 88 + dim), statistics)

    def holding(self, tokens: int) -> "Blocks":
        count = ceil_div(tokens, BLOCK)
        return Blocks(grown(self.keys, count), grown(self.values, count), grown(self.notes, count), self.statistics)

    def fields(self, length: int) -> tuple[Field, ...]:
        return (*self, self.keys.shape[1], self.keys.shape[2], length)
