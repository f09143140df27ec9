"""Picks the chunk size that leaves the fewest of a card's multiprocessors idle.

A kernel runs its tiles in waves, one tile on each multiprocessor, and a last wave takes as long as a full one.
"""

import functools
import operator
from typing import Any

import torch

from ...kernels.cards import card_of
from ...kernels.tensors import ceil_div
from ..settings import Module

# Of one launch: the rows of a tile, how many tiles lie side by side, and the multiplications in each.
Tiling = tuple[int, int, int]

_LAUNCH = 1 << 26  # what a launch and its helpers cost, as multiplications on one multiprocessor


def of_linear(module: Module, parts: int = 1) -> Tiling:
    """For one of `parts` equal ranges of its outputs. Every GEMM here gives a multiprocessor about 256 x 128."""
    return 256, ceil_div(module.out_features // parts, 128), 256 * 128 * module.in_features


def of_attention(tile: int, heads: int, head_size: int, keys: int) -> Tiling:
    return tile, heads, 2 * tile * head_size * operator.index(keys)


def best_size(device: torch.device, tokens: int, most: int, step: int, tilings: tuple[Tiling, ...]) -> int:
    """A multiple of `step`, unless `most` is less. Under half of `most`, reading the weights again would cost more."""
    return _as_constant(device, operator.index(tokens), operator.index(most), step, tilings)  # neither symbolic


@torch.compiler.assume_constant_result
def _as_constant(device: torch.device, *facts: Any) -> int:
    return _best_size(card_of(device).multiprocessors, *facts)


@functools.lru_cache(maxsize=256)
def _best_size(multiprocessors: int, tokens: int, most: int, step: int, tilings: tuple[Tiling, ...]) -> int:
    def cost(rows: int) -> int:
        waves = (ceil_div(ceil_div(rows, tall) * across, multiprocessors) * work for tall, across, work in tilings)
        return sum(waves) + _LAUNCH * len(tilings) if rows else 0

    smallest_first = reversed(range(most // step * step, most // 2, -step))
    return min(smallest_first, key=lambda size: tokens // size * cost(size) + cost(tokens % size), default=most)
