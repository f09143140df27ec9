"""What a sparse attention backend provides. All tensors are one sequence's NHD, after their norm and RoPE."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor

from ..attention.backend import Sample
from ..backend import Backend
from ..tensors import ceil_div

KEEP = 0.2
MORE_QUERIES = "more queries than keys"
# Queries are grouped, and share their blocks out, within windows that depend on the length alone.
_LONGEST_WINDOW = 8448


class Sparsity(NamedTuple):
    keep: float = KEEP  # the mean share of key blocks that are attended to exactly
    dense: int = 0  # so many first tokens stay exact, as keys and as queries
    least: Tensor | None = None  # float32 [heads]: shares that these heads get whatever the mean
    kept: Tensor | None = None  # float32 [2, heads], which the visited keys and all keys are added to


class SparseKV(ABC):
    @abstractmethod
    def attend(self, q: Tensor, start: int, out: Tensor | None = None) -> Tensor:
        """For one of the backend's windows, which begins at `start`. `out` is contiguous."""


class SparseBackend(Backend, ABC):
    query_tile = 128
    shares_by_head = True  # whether it heeds `least`

    @abstractmethod
    def prepare(self, held: list[Tensor], sample: Sample, sparsity: Sparsity, scale: float, precision: str) -> SparseKV:
        """Takes K and V out of `held`, so that each is freed once it is quantised. The sample has its queries."""

    def windows(self, queries: int, dense: int) -> list[slice]:
        """Any dense queries, and then equal windows of the rest."""
        tile = self.query_tile
        first = min(ceil_div(dense, tile) * tile, queries)
        tiles = ceil_div(queries - first, tile)
        size = tile * ceil_div(tiles, ceil_div(tiles, _LONGEST_WINDOW // tile)) if tiles else 1
        return [slice(0, first)] * bool(first) + [
            slice(at, min(at + size, queries)) for at in range(first, queries, size)
        ]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, sparsity: Sparsity, scale: float, precision: str) -> Tensor:
        """For a batch of whole tensors."""
        out = q.new_empty(q.shape)
        for item in (slice(at, at + 1) for at in range(len(q))):
            kv = self.prepare([k[item], v[item]], Sample.of(k[item], v[item], q[item]), sparsity, scale, precision)
            for window in self.windows(q.shape[1], sparsity.dense):
                kv.attend(q[item, window], window.start, out[item, window])
            del kv
        return out
