"""What our kernels and `reference` share of grouped sparse attention: how the blocks are shared out."""

from abc import ABC

import torch
from torch import Tensor

from ..attention.blocks import BLOCK
from ..tensors import ceil_div
from .backend import SparseKV, Sparsity

FEATURES = 32


class GroupedKV(SparseKV, ABC):
    terms: Tensor  # [key heads, blocks, the SummaryTerms of csrc/sparse_layout.cuh]

    def __init__(self, keys: int, sparsity: Sparsity, scale: float) -> None:
        self.keys, self.sparsity, self.scale = keys, sparsity, scale
        self.blocks, self.dense_blocks = ceil_div(keys, BLOCK), ceil_div(min(sparsity.dense, keys), BLOCK)

    def force(self, with_outlier_keys: Tensor) -> None:
        """Every tile visits the dense blocks, and those whose outlier keys it will be corrected for."""
        self.terms[..., 1].masked_fill_(with_outlier_keys, 0)
        self.terms[..., 2].masked_fill_(with_outlier_keys, torch.inf)
        self.terms[:, : self.dense_blocks, 2] = torch.inf

    def thresholds(self, ranks: Tensor) -> Tensor:
        """Each head's, from [heads, tiles, blocks]. The heads share one budget, which goes where the error is."""
        keep, _, least, _ = self.sparsity
        free = ranks[:, :, self.dense_blocks :].flatten(1)
        if not free.numel():
            return ranks.new_zeros(len(ranks))
        shared = free.flatten().sort().values[min(round((1 - keep) * free.numel()), free.numel() - 1)].repeat(len(free))
        if least is None:
            return shared
        skipped = ((1 - least) * free.shape[1]).long().clamp(0, free.shape[1] - 1)
        return shared.minimum(free.sort().values.gather(1, skipped[:, None])[:, 0])

    def count_kept(self, visited_keys: Tensor) -> None:
        """From [heads, tiles]. Dense keys count on neither side."""
        if (kept := self.sparsity.kept) is not None:
            dense = min(self.dense_blocks * BLOCK, self.keys) * visited_keys.shape[1]
            kept[0] += visited_keys.sum(1) - dense
            kept[1] += self.keys * visited_keys.shape[1] - dense


def features(x: Tensor, directions: Tensor) -> Tensor:
    """[heads, tokens, FEATURES]"""
    return torch.bmm(x[0].transpose(0, 1), directions)
