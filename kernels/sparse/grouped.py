"""The steps of grouped sparse attention that our kernels and `reference` share: features, and thresholds."""

import math
from abc import ABC

import torch
from torch import Tensor

from ..attention.backend import Sample
from ..attention.blocks import BLOCK
from ..tensors import ceil_div
from .backend import SparseKV, Sparsity

FEATURES = 32


class GroupedKV(SparseKV, ABC):
    """Two keys are alike if queries give them like logits, and two queries if they give keys like logits.

    So a token's features are its logits with FEATURES directions of the other side, which span most of their variance.
    """

    terms: Tensor  # [key heads, blocks, the SummaryTerms of csrc/sparse_layout.cuh]

    def __init__(self, sample: Sample, keys: int, sparsity: Sparsity, scale: float) -> None:
        assert sample.q is not None
        self.keys, self.sparsity, self.scale = keys, sparsity, scale
        self.blocks, self.dense_blocks = ceil_div(keys, BLOCK), ceil_div(min(sparsity.dense, keys), BLOCK)
        k = sample.k[0].transpose(0, 1).float()
        q = sample.q[0].transpose(0, 1).reshape(len(k), -1, k.shape[2]).float() * (scale * math.log2(math.e))
        self.mean_query = q.mean(1)
        q, k = q - self.mean_query[:, None], k - k.mean(1, keepdim=True)
        probes = k.repeat(1, ceil_div(FEATURES, k.shape[1]), 1)
        for_keys = _directions(q, probes[:, :: probes.shape[1] // FEATURES][:, :FEATURES].mT)
        self.for_keys = for_keys.to(sample.k.dtype)
        for_queries = _directions(k, for_keys) * scale
        self.for_queries = for_queries.to(sample.k.dtype).repeat_interleave(sample.q.shape[2] // len(k), 0)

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


def _directions(sample: Tensor, probes: Tensor) -> Tensor:
    """Mixtures of the sample's tokens, along which distance is the deviation of their logits.

    It is one step of subspace iteration from the probes. Float64 keeps the Gram matrix positive definite.
    """
    logits = (sample @ probes).double()
    gram = logits.mT @ logits * sample.shape[1]
    diagonal = gram.diagonal(dim1=1, dim2=2)
    diagonal += diagonal.sum(1, keepdim=True) * 1e-8 + 1e-60
    factor = torch.linalg.cholesky_ex(gram).L
    return sample.mT @ torch.linalg.solve_triangular(factor.mT, logits, upper=True, left=False).float()
