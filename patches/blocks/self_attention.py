"""Streamed self-attention: over chunks of tokens where the backend can, and else over groups of heads."""

from dataclasses import dataclass

import comfy.ops
import torch
from torch import Tensor, nn

from ...kernels.attention.backend import AttentionBackend, Sample, sample_positions
from ...kernels.attention.exact_rows import ExactRows
from ...kernels.attention.norm_rope import NO_NORM_ROPE, NormRope
from ...kernels.attention.prepared import PreparedKV
from ...kernels.linear.operands import Rows, Weight
from ..guard.sampler import ErrorSampler
from ..hosts.comfy.lease import Group, WeightLease
from ..settings import Module
from . import waves
from .chunks import KEY_BLOCK
from .context import BlockContext
from .kv_cache import KVCache
from .sublayer import Sublayer

# What a backend holds for each channel of a head group: K, V and the output, their normed copies, and the codes.
_GROUP_TENSORS = 6


class SelfAttention:
    """`projections` are q, k and v, or one layer that gives all three. Each norm is over a head, or over all heads."""

    def __init__(
        self,
        module: Module,
        projections: list[Module],
        norms: tuple[Module, Module],
        output: Module,
        heads: int,
        split_half: bool,
        run: BlockContext,
    ) -> None:
        self.run, self.group = run, Group(module)
        self.projections, self.output = [run.layer(layer) for layer in projections], run.layer(output)
        self.norms = [None if isinstance(norm, nn.Identity) else norm for norm in norms]
        self.heads, self.head_size, self.split_half = heads, output.in_features // heads, split_half
        self.tilings = (waves.of_linear(projections[0], 3 // len(projections)), waves.of_linear(output))

    def stream(self, branches: list[Sublayer], rope: Tensor | None, cache: KVCache | None = None) -> None:
        """`rope` is the host's [batch or 1, tokens, 1, pairs, 2, 2]. Each sequence holds its K and V in turn."""
        like = branches[0].source
        backend = self.backend(like, cache)
        with self.run.hold(self.group, like) as held:
            weights = [held.linear(layer) for layer in self.projections]
            if len(weights) == 1:
                inner = self.heads * self.head_size
                weights = [weights[0].outputs(start, start + inner) for start in (0, inner, 2 * inner)]
            q, k, v = weights
            output = held.linear(self.output)
            norms = [self._weight_and_eps(held, norm) for norm in self.norms]
            for item, branch in enumerate(branches):
                turns = None if rope is None else rope[None, item if len(rope) > 1 else 0, : len(like), 0]
                q_norm_rope, k_norm_rope = (NormRope(*norm, turns, self.split_half) for norm in norms)
                sequence = _Sequence(self, backend, branch, q, k, v, output, q_norm_rope, k_norm_rope)
                if item == 0 and (watch := self.run.watch(like)):
                    sequence.begin_watch(watch)
                if cache is not None:
                    sequence.over_tokens(cache, item)
                elif backend.streams_tokens:
                    sequence.over_tokens()
                else:
                    sequence.over_heads()
        if cache is not None:
            cache["end"] += like.shape[0]

    def backend(self, stream: Tensor, cache: KVCache | None) -> AttentionBackend:
        """A cache keeps one backend's form, so that is chosen for the cache at its fullest."""
        return self.run.attention(stream, self.heads, self.head_size, None if cache is None else cache.capacity)

    def _weight_and_eps(self, held: WeightLease, norm: Module | None) -> tuple[Tensor | None, float]:
        if norm is None:
            return NO_NORM_ROPE.weight, NO_NORM_ROPE.eps
        weight, _ = held.norm(norm)
        return weight if len(weight) == self.head_size else weight.view(self.heads, self.head_size), norm.eps


@dataclass
class _Sequence:
    attention: SelfAttention
    backend: AttentionBackend
    branch: Sublayer
    q: Weight
    k: Weight
    v: Weight
    output: Weight
    q_norm_rope: NormRope
    k_norm_rope: NormRope
    watch: ErrorSampler | None = None
    watched_q: Tensor | None = None  # [tokens, heads, head size], where the watch checks attention

    def begin_watch(self, watch: ErrorSampler) -> None:
        self.watch, part = watch, watch.tokens(len(self.branch.source))
        rows = self.branch.read(part)
        watch.linear(rows, self.v, self.q, self.k)
        if watch.checks_attention and self.backend.name != "exact":
            self.watched_q = self.backend.apply_norm_rope(self._heads(rows, self.q), self.q_norm_rope.at(part))[0]

    def over_tokens(self, cache: KVCache | None = None, item: int = 0) -> None:
        run, source, heads = self.attention.run, self.branch.source, self.attention.heads
        cached = 0 if cache is None else cache["end"]
        if cache is None:
            kv = self._allocate(len(source))
        elif cached:
            kv = cache.prepared[item]
            kv.truncate(cached)
        else:
            cache.prepared.pop(item, None)  # the first frames set the statistics again at each of their steps
            kv = cache.prepared[item] = self._allocate(cache.capacity)

        # At its fullest a chunk holds x's codes, Q, Q's codes and the output.
        row_bytes = source.shape[1] + heads * self.attention.head_size * (2 * source.element_size() + 1)
        projection, _ = self.attention.tilings
        key_parts = run.budget.chunks_beside_keys(source, row_bytes, (projection, projection), early=cached % KEY_BLOCK)
        # Cached keys are no longer there to attend to exactly.
        exact = None if self.watched_q is None or cached else ExactRows(self.watched_q, kv.dim**-0.5)
        rows = self.branch.read(key_parts[0]) if len(key_parts) == 1 else None  # then it is quantised only once
        for part in key_parts:
            self._fill(kv, rows or self.branch.read(part), part, cached, exact)
        found = []
        for part in key_parts if rows else self._query_parts(kv, row_bytes):
            attended = self._attend(kv, rows or self.branch.read(part), part)
            if self.watch is not None:
                found.append(self.watch.among(attended, part, len(source)))
            self.branch.write(part, Rows(attended), self.output, run)
            del attended  # before the next chunk's is made
        if self.watch is not None:
            sampled = torch.cat(found)
            self.watch.linear(Rows(sampled), self.output)
            if exact is not None:
                self.watch.attention(sampled.unflatten(1, (heads, -1)), exact)

    def _query_parts(self, kv: PreparedKV, row_bytes: int) -> list[slice]:
        (projection, output), tile = self.attention.tilings, self.backend.query_tile
        tilings = projection, waves.of_attention(tile, self.attention.heads, kv.dim, kv.length), output
        return self.attention.run.budget.chunks_beside_keys(self.branch.source, row_bytes, tilings, tile)

    def _allocate(self, capacity: int) -> PreparedKV:
        part = sample_positions(len(self.branch.source))
        rows = self.branch.read(part)
        k = self.backend.apply_norm_rope(self._heads(rows, self.k), self.k_norm_rope.at(part))
        q = self.backend.apply_norm_rope(self._heads(rows, self.q), self.q_norm_rope.at(part))
        assert self.attention.run.precision is not None
        return self.backend.allocate(Sample(k, self._heads(rows, self.v), q), capacity, self.attention.run.precision)

    def _fill(self, kv: PreparedKV, rows: Rows, part: slice, cached: int, exact: ExactRows | None) -> None:
        k, norm_rope = self._heads(rows, self.k), self.k_norm_rope.at(part)
        if exact is not None:  # before V exists, so that the peak stays as it is; the codes come out the same
            k, norm_rope = self.backend.apply_norm_rope(k, norm_rope), NO_NORM_ROPE
        v = self._heads(rows, self.v)
        kv.fill(k, v, cached + part.start, norm_rope)
        if exact is not None:
            exact.add(k[0], v[0])

    def _attend(self, kv: PreparedKV, rows: Rows, part: slice) -> Tensor:
        attended = kv.attend(self._heads(rows, self.q), kv.dim**-0.5, self.q_norm_rope.at(part))
        return attended.view(attended.shape[1], -1)

    def _heads(self, rows: Rows, weight: Weight) -> Tensor:
        return self.attention.run.project(rows, weight).view(1, -1, self.attention.heads, self.attention.head_size)

    def over_heads(self) -> None:
        run, source = self.attention.run, self.branch.source
        row_bytes = 4 * source.element_size() * self.attention.heads * self.attention.head_size
        parts = run.budget.chunks(source, row_bytes, self.attention.tilings)
        attended = self._attend_in_groups(parts).flatten(2)[0]
        if self.watch is not None:
            self.watch.linear(Rows(attended[self.watch.tokens(len(source))]), self.output)
        for part in parts:
            self.branch.write(part, Rows(attended[part]), self.output, run)

    def _attend_in_groups(self, parts: list[slice]) -> Tensor:
        """Each group's output takes the place of its queries."""
        source, every_head = self.branch.source, slice(0, self.attention.heads)
        inputs = [(part, self.branch.read(part)) for part in parts]
        q = self._project(inputs, self.q, every_head)
        q_norm_rope = _with_mean_square(self.q_norm_rope, q)
        # A norm over all heads needs all of K first. Keeping it is faster than projecting it twice.
        k = self._project(inputs, self.k, every_head) if _spans_heads(self.k_norm_rope) else None
        k_norm_rope = _with_mean_square(self.k_norm_rope, k)
        head_bytes = _GROUP_TENSORS * len(source) * self.attention.head_size * source.element_size()
        for group in self.attention.run.budget.head_groups(source, self.attention.heads, head_bytes):
            comfy.ops.run_every_op()
            q[:, :, group] = self._attend_group(
                q[:, :, group],
                self._project(inputs, self.k, group) if k is None else k[:, :, group],
                self._project(inputs, self.v, group),
                _for_heads(q_norm_rope, group),
                _for_heads(k_norm_rope, group),
                group,
            )
        return q

    def _project(self, inputs: list[tuple[slice, Rows]], weight: Weight, heads: slice) -> Tensor:
        source, size = self.branch.source, self.attention.head_size
        weight = weight.outputs(heads.start * size, heads.stop * size)
        projected = source.new_empty(len(source), (heads.stop - heads.start) * size)
        for part, rows in inputs:
            self.attention.run.project(rows, weight, projected[part])
        return projected.view(1, len(source), -1, size)

    def _attend_group(
        self, q: Tensor, k: Tensor, v: Tensor, q_norm_rope: NormRope, k_norm_rope: NormRope, heads: slice
    ) -> Tensor:
        precision = self.attention.run.precision
        assert precision is not None
        if self.backend.name == "exact":
            flat = [
                x.flatten(2)
                for x in (self.backend.apply_norm_rope(q, q_norm_rope), self.backend.apply_norm_rope(k, k_norm_rope), v)
            ]
            return self.attention.run.host_attention(*flat, q.shape[2]).unflatten(2, q.shape[2:])
        scale = q.shape[3] ** -0.5
        out = self.backend.attend_with_norm_rope(q, k, v, q_norm_rope, k_norm_rope, scale, precision)
        if self.watch is not None and self.watched_q is not None:
            found, keys = out[0, self.watch.tokens(q.shape[1])], self.backend.apply_norm_rope(k, k_norm_rope)[0]
            self.watch.whole_attention(self.watched_q[:, heads], keys, v[0], scale, found)
        return out


def _with_mean_square(norm_rope: NormRope, x: Tensor | None) -> NormRope:
    if x is None or not _spans_heads(norm_rope):
        return norm_rope
    lengths = torch.linalg.vector_norm(x.flatten(2), dim=2, dtype=torch.float32)
    return norm_rope._replace(mean_square=lengths.square() / (x.shape[2] * x.shape[3]))


def _spans_heads(norm_rope: NormRope) -> bool:
    return norm_rope.weight is not None and norm_rope.weight.ndim == 2


def _for_heads(norm_rope: NormRope, heads: slice) -> NormRope:
    return (
        norm_rope
        if norm_rope.weight is None or norm_rope.weight.ndim == 1
        else norm_rope._replace(weight=norm_rope.weight[heads])
    )
