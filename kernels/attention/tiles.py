"""The compile-time choices of the two attention families."""

import functools
from typing import NamedTuple

import torch

from ..jit import Variant
from .blocks import BLOCK


class Tiling(NamedTuple):
    variant: Variant
    queries: int  # that a block takes
    cluster: int = 1  # blocks that run together
    resident: int = 1  # blocks on a multiprocessor at once


HOPPER = dict(groups=3, stages=3, cluster=2, turns=1, overlap=0, window=16)
MMA = dict(warps=4, row_tiles=2, resident=2)


def _hopper(dtype: torch.dtype, dim: int, fp8: bool, groups: int, stages: int, cluster: int, **rest: int) -> Tiling:
    threads, queries = 128 * groups, 64 * groups
    shared_bytes = stages * (2 * BLOCK * dim + fp8 * 8 * BLOCK) + queries * dim + fp8 * threads * (2 * dim + 16) + 1024
    variant = Variant.of(
        "attention_hopper", dtype, threads, shared_bytes, head_dim=dim, fp8=fp8, stages=stages, cluster=cluster, **rest
    )
    return Tiling(variant, queries, cluster)


def _mma(dtype: torch.dtype, dim: int, warps: int, row_tiles: int, resident: int) -> Tiling:
    queries = 16 * row_tiles * warps
    shared_bytes = 2 * BLOCK * dim + queries * (dim + 4)
    variant = Variant.of(
        "attention_mma", dtype, 32 * warps, shared_bytes, head_dim=dim, row_tiles=row_tiles, resident_blocks=resident
    )
    return Tiling(variant, queries, resident=resident)


@functools.cache
def tiling(hopper: bool, dtype: torch.dtype, dim: int, fp8: bool) -> Tiling:
    return _hopper(dtype, dim, fp8, **HOPPER) if hopper else _mma(dtype, dim, **MMA)
