"""Our own sparse attention: the dense kernels' main loops, each tile on a route through grouped blocks."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ..attention import norm_rope_kernel
from ..attention.backend import ACCURATE, GROUPED, Sample, precision_of
from ..attention.blocks import BLOCK, empty_notes, empty_tiles
from ..attention.norm_rope import NO_NORM_ROPE
from ..attention.thyme import THYME_BACKENDS, ThymeAttention, ThymeKV, write_values
from ..attention.tiles import TILES, variant
from ..backend import Call
from ..cards import Card
from ..jit import Variant, load
from . import launchers
from .backend import MORE_QUERIES, SparseBackend, SparseKV, Sparsity
from .grouped import GroupedKV, features


class ThymeSparseKV(GroupedKV):
    def __init__(
        self, held: list[Tensor], sample: Sample, sparsity: Sparsity, scale: float, tile: str, fp8: bool
    ) -> None:
        v, k = held.pop(), held.pop()
        super().__init__(k.shape[1], sparsity, scale)
        mean_query, for_keys, self.for_queries = launchers.directions(sample, scale)
        x = features(k, for_keys)
        self.tile, self.kv = TILES[tile].queries, ThymeKV(sample, 0, tile, fp8)
        order = launchers.group(x, self.dense_blocks * BLOCK, BLOCK, self.kv.dim)
        keys, values, self.terms = launchers.summarise(k, v, x, order, mean_query)
        del x

        start, statistics = self.blocks * BLOCK, self.kv.blocks.statistics
        stop = start + self.blocks
        blocks = self.kv.blocks._replace(keys=empty_tiles(statistics, stop), notes=empty_notes(statistics, stop))
        norm_rope_kernel.write_keys(k, NO_NORM_ROPE, blocks, 0, self.keys, order)
        norm_rope_kernel.write_keys(keys, NO_NORM_ROPE, blocks, start, stop)
        del k
        blocks = blocks._replace(values=empty_tiles(statistics, stop))
        write_values(v, *blocks, 0, self.keys, fp8, order)
        write_values(values, *blocks, start, stop, fp8, None)
        self.kv.blocks, self.kv.length = blocks, self.keys
        self.force(blocks.have_outlier_keys()[0, :, : self.blocks])

    def attend(self, q: Tensor, start: int, out: Tensor | None = None) -> Tensor:
        router = partial(self._route, q) if start >= self.sparsity.dense else None
        return self.kv.attend(q, self.scale, router=router, out=out)

    def _route(self, q: Tensor, codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        order = launchers.group(features(q, self.for_queries), 0, self.tile, self.kv.dim)
        ranks = launchers.rank(codes, scales, order, self.kv.blocks, self.keys, self.terms, self.tile, q.dtype)
        routes, biases = launchers.route(ranks, self.thresholds(ranks), self.terms, self.keys, q.dtype, self.kv.dim)
        self.count_kept(routes[..., 0])
        return order, routes, biases


class ThymeSparse(SparseBackend):
    def __init__(self, dense: ThymeAttention) -> None:
        self.dense, self.name, self.query_tile = dense, dense.name, dense.query_tile
        self.support = replace(dense.support, features=(GROUPED, ACCURATE, MORE_QUERIES))

    def unavailable(self, card: Card) -> str | None:
        return self.dense.unavailable(card)

    def load(self, call: Call) -> None:
        for kernel in self.variants(call.dtype, call.width, precision_of(call)):
            load(kernel, call.device)

    def variants(self, dtype: torch.dtype, dim: int, precision: str) -> list[Variant]:
        fp8 = self.dense.uses_fp8(precision)
        helpers = (launchers.variant(name, dtype, dim) for name in launchers.THREADS)
        return [variant(self.name, dtype, dim, fp8, True), *self.dense.variants(dtype, dim, precision), *helpers]

    def prepare(self, held: list[Tensor], sample: Sample, sparsity: Sparsity, scale: float, precision: str) -> SparseKV:
        return ThymeSparseKV(held, sample, sparsity, scale, self.name, self.dense.uses_fp8(precision))


# Tiles of 64 queries would be bound by the cache.
THYME_SPARSE_BACKENDS = tuple(ThymeSparse(dense) for dense in THYME_BACKENDS if dense.query_tile >= BLOCK)
