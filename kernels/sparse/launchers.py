"""Launches the kernels that group tokens, summarise blocks and choose among them; see csrc/sparse_layout.cuh."""

import functools
import math

import torch
from torch import Tensor

from ..attention.backend import SAMPLE_TOKENS, Sample
from ..attention.blocks import BLOCK, Blocks
from ..jit import Variant, launch, launch_op
from ..jit.launcher import Field
from ..tensors import ceil_div, vectorizable
from .grouped import FEATURES

THREADS = {"directions": SAMPLE_TOKENS, "split": 512, "summarise": 256, "rank": 64, "route": 128}


@functools.cache
def variant(name: str, dtype: torch.dtype, dim: int) -> Variant:
    return Variant.of(name, dtype, THREADS[name], (60 << 10) * (name == "directions"), head_dim=dim)


def directions(sample: Sample, scale: float) -> tuple[Tensor, Tensor, Tensor]:
    """As `reference.directions`."""
    assert sample.q is not None
    k, q = sample.k[:, :SAMPLE_TOKENS], sample.q[:, :SAMPLE_TOKENS]
    mean_query = k.new_empty(k.shape[2:], dtype=torch.float32)
    for_keys, for_queries = (k.new_empty(*x.shape[2:], FEATURES) for x in (k, q))
    _directions(k, q, scale * math.log2(math.e), mean_query, for_keys, for_queries)
    return mean_query, for_keys, for_queries


def group(features: Tensor, first: int, unit: int, dim: int) -> Tensor:
    """As `reference.group`, but int32."""
    heads, tokens, _ = features.shape
    orders = torch.arange(tokens, dtype=torch.int32, device=features.device).repeat(2, heads, 1)
    levels = max(ceil_div(tokens - first, unit) - 1, 0).bit_length()
    _split(features, orders, torch.empty_like(orders[0], dtype=torch.uint8), first, unit, levels, dim)
    return orders[levels % 2]


def summarise(
    k: Tensor, v: Tensor, features: Tensor, order: Tensor, mean_query: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Each block's key and value, NHD, and its terms."""
    (_, _, heads, dim), blocks = k.shape, ceil_div(k.shape[1], BLOCK)
    keys, values = (k.new_empty(1, blocks, heads, dim) for _ in range(2))
    terms = mean_query.new_empty(heads, blocks, 4)
    _summarise(k, v, features, order, mean_query, keys, values, terms)
    return keys, values, terms


def rank(
    codes: Tensor,
    scales: Tensor,
    order: Tensor,
    blocks: Blocks,
    keys: int,
    terms: Tensor,
    tile: int,
    dtype: torch.dtype,
) -> Tensor:
    ranks = scales.new_empty(len(order), ceil_div(order.shape[1], tile), terms.shape[1])
    _rank(codes, scales, order, *blocks, keys, terms, tile, ranks, dtype)
    return ranks


def route(
    ranks: Tensor, thresholds: Tensor, terms: Tensor, keys: int, dtype: torch.dtype, dim: int
) -> tuple[Tensor, Tensor]:
    heads, tiles, blocks = ranks.shape
    summary_blocks = ceil_div(blocks, BLOCK)
    routes = ranks.new_empty(heads, tiles, 1 + summary_blocks + blocks, dtype=torch.int32)
    biases = ranks.new_empty(heads, tiles, summary_blocks * BLOCK, dtype=torch.float16)
    _route(ranks, thresholds, terms, keys, routes, biases, dtype, dim)
    return routes, biases


@launch_op("mean_query", "for_keys", "for_queries")
def _directions(k: Tensor, q: Tensor, scale: float, mean_query: Tensor, for_keys: Tensor, for_queries: Tensor) -> None:
    fields: list[Field] = []
    for x in map(vectorizable, (k, q)):
        fields += x, x.stride(1), x.stride(2), x.shape[1], x.shape[2] // k.shape[2]
    fields += float(scale), mean_query, for_keys, for_queries
    launch(variant("directions", k.dtype, k.shape[3]), k.device, (k.shape[2],), fields)


@launch_op("orders", "buckets")
def _split(features: Tensor, orders: Tensor, buckets: Tensor, first: int, unit: int, levels: int, dim: int) -> None:
    heads, tokens, _ = features.shape
    for level in range(levels):
        # A node's sample is twice its threads, which so depend on its size alone.
        threads = min(max(1 << ((tokens - first >> level) // 16).bit_length(), 128), THREADS["split"])
        fields = (features, orders[level % 2], orders[1 - level % 2], buckets, tokens, first, unit, level)
        launch(variant("split", features.dtype, dim), features.device, (1 << level, heads), fields, threads=threads)


@launch_op("keys", "values", "terms")
def _summarise(
    k: Tensor,
    v: Tensor,
    features: Tensor,
    order: Tensor,
    mean_query: Tensor,
    keys: Tensor,
    values: Tensor,
    terms: Tensor,
) -> None:
    rows = (vectorizable(k)[0], vectorizable(v)[0], features.transpose(0, 1))
    fields: list[Field] = [field for x in rows for field in (x, x.stride(0), x.stride(1))]
    fields += order, mean_query, keys, values, terms, k.shape[1]
    launch(variant("summarise", k.dtype, k.shape[3]), k.device, (terms.shape[1], len(terms)), fields)


@launch_op("ranks")
def _rank(
    codes: Tensor,
    scales: Tensor,
    order: Tensor,
    keys: Tensor,
    values: Tensor,
    notes: Tensor,
    statistics: Tensor,
    length: int,
    terms: Tensor,
    tile: int,
    ranks: Tensor,
    dtype: torch.dtype,
) -> None:
    (_, queries, heads, dim), tiles = codes.shape, ranks.shape[1]
    kv = Blocks(keys, values, notes, statistics).fields(length)
    fields = (*kv, codes, scales, order, terms, ranks, queries, heads, tile, tiles)
    launch(variant("rank", dtype, dim), codes.device, (ceil_div(tiles, THREADS["rank"] // 32), heads), fields)


@launch_op("routes", "biases")
def _route(
    ranks: Tensor,
    thresholds: Tensor,
    terms: Tensor,
    keys: int,
    routes: Tensor,
    biases: Tensor,
    dtype: torch.dtype,
    dim: int,
) -> None:
    heads, tiles, _ = ranks.shape
    fields = (ranks, thresholds, terms, routes, biases, keys, tiles, heads // len(terms))
    launch(variant("route", dtype, dim), ranks.device, (ceil_div(tiles, THREADS["route"] // 32), heads), fields)
