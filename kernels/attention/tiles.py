"""The tiles of the two attention families, and how a call's queries are dealt out to blocks."""

import functools
from typing import NamedTuple

import torch

from ..jit import Variant
from ..tensors import ceil_div
from .blocks import BLOCK


class Tile(NamedTuple):
    kernel: str
    threads: int
    queries: int  # the most that a block takes
    step: int  # it can take fewer, by this many at a time
    stages: int

    @property
    def hopper(self) -> bool:
        return self.kernel == "attention_hopper"


# By the name of the backend that runs it.
TILES = {
    "thyme": Tile("attention_hopper", threads=512, queries=192, step=64, stages=3),
    "thyme-mma": Tile("attention_mma", threads=256, queries=128, step=128, stages=3),
    "thyme-mma-small": Tile("attention_mma", threads=128, queries=64, step=64, stages=3),
}


@functools.cache
def variant(
    name: str, dtype: torch.dtype, dim: int, fp8: bool, sparse: bool = False, key_biases: bool = False
) -> Variant:
    tile = TILES[name]
    shared_bytes = tile.stages * 2 * BLOCK * dim
    if tile.hopper:  # the bias and the queries, with a little for scales and barriers
        shared_bytes += 1024 + tile.queries * dim + 1024
    if fp8:  # the ones, and the float32 totals
        shared_bytes += tile.stages * 8 * BLOCK + tile.queries * (4 * dim + 32)
    elif tile.hopper:  # Q's scales
        shared_bytes += tile.queries * 16
    shape = {"head_dim": dim, "queries": tile.queries, "stages": tile.stages}
    return Variant.of(
        tile.kernel, dtype, tile.threads, shared_bytes, fp8=fp8, sparse=sparse, key_biases=key_biases, **shape
    )


@functools.lru_cache(maxsize=256)
def launches(name: str, queries: int, heads: int, multiprocessors: int) -> list[tuple[int, int, int]]:
    """Each launch's first query, queries a block, and blocks a head.

    A last wave that leaves multiprocessors idle ends sooner as smaller blocks, so it gets a launch of its own.
    """
    tile = TILES[name]
    blocks = ceil_div(queries, tile.queries)
    in_whole_waves = blocks * heads // multiprocessors * multiprocessors // heads
    start = min(in_whole_waves * tile.queries, queries)
    for each in range(tile.step, tile.queries, tile.step):
        rest = ceil_div(queries - start, each)
        if rest * heads <= multiprocessors:
            return [(0, tile.queries, in_whole_waves), (start, each, rest)]
    return [(0, tile.queries, blocks)]
