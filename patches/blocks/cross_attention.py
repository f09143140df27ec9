"""Cross-attention, a chunk of queries at a time. Its linears are INT8, and its softmax is exact."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from ...kernels.attention import EXACT, cudnn
from ...kernels.attention.norm_rope import NormRope
from ...kernels.attention.peer import normed
from ...kernels.linear.operands import HeadGates, Rows, Weight
from ..settings import Module
from . import waves
from .chunks import CROSS_ROWS, fastest_split
from .context import BlockContext
from .host import WeightLease
from .layout import Layout
from .sublayer import Sublayer, of_item

Memory = tuple[Tensor, Tensor]  # K and V, each [batch, tokens, width]. Each has its own softmax, and the results add
Source = tuple[Module, Module, Module]  # k, v and K's norm, which turn a prompt or an image into a memory
Normalizer = Callable[[Tensor], Tensor]


class Rope(NamedTuple):
    table: Tensor  # [batch or 1, tokens, heads, pairs, 2, 2]
    split_half: bool

    def turn(self, x: Tensor, item: int, part: slice | Tensor, context: BlockContext) -> Tensor:
        """For some tokens of one sequence, [1, tokens, width]."""
        table = of_item(self.table, item)[None, part]
        heads, rope = x.unflatten(2, (table.shape[2], -1)), NormRope(rope=table, split_half=self.split_half)
        # Any other backend has passed a trial that checks this kernel too.
        return (rope.apply(heads) if context.dense_backend is EXACT else normed(heads, rope)).flatten(2)


class CrossAttention:
    def __init__(
        self,
        module: Module,
        q: Module,
        q_norm: Module,
        sources: list[Source],
        output: Module,
        heads: int,
        context: BlockContext,
        gates: Module | None = None,
    ) -> None:
        self.lease, layer = context.host.lessor(module), context.host.layer
        self.q, self.q_norm, self.output, self.heads, self.context = layer(q), q_norm, layer(output), heads, context
        self.sources, self.gates = [(layer(k), layer(v), norm) for k, v, norm in sources], gates and layer(gates)
        self.width, self.tilings = q.out_features, (waves.of_linear(q), waves.of_linear(output))

    def to_prompt(self, sublayers: list[Sublayer], prompt: Tensor, mask: Tensor | None) -> None:
        with self.lease(sublayers[0].source) as lease:
            self.stream(lease, sublayers, [self.projection(lease, 0)(prompt)], mask=mask)

    def to_residual(self, sublayers: list[Sublayer], rope: Rope, others: list[Sublayer], their_rope: Rope) -> None:
        """The `others` are only read."""
        with self.lease(sublayers[0].source) as lease:
            self.stream(lease, sublayers, [self._memory_of(lease, others, their_rope)], rope)

    def projection(self, lease: WeightLease, source: int) -> Callable[[Tensor], Memory]:
        """For a prompt, which is short."""
        k, v, norm = self.sources[source]
        weights, normalize = (lease.linear(k), lease.linear(v)), _normalizer(lease, norm)

        def project(x: Tensor) -> Memory:
            rows = Rows(x.reshape(-1, x.shape[2]))
            if x.shape[1] and (sampler := self.context.sampler(x)):
                sampled = sampler.tokens(Layout.plain(x.shape[1]))
                sampled.linear(Rows(x[0, sampled.index]), *weights)
            keys, values = (self.context.project(rows, weight).unflatten(0, x.shape[:2]) for weight in weights)
            return normalize(keys), values

        return project

    def _memory_of(self, lease: WeightLease, sublayers: list[Sublayer], rope: Rope) -> Memory:
        """From a residual, a chunk at a time."""
        (k, v, norm), like = self.sources[0], sublayers[0].source
        weights, normalize = (lease.linear(k), lease.linear(v)), _normalizer(lease, norm)
        keys, values = like.new_empty(2, len(sublayers), len(like), self.width)
        if sampler := self.context.sampler(like):
            sampled = sampler.tokens(Layout.plain(len(like)))
            sampled.linear(sublayers[0].read(sampled.index), *weights)
        for item, each in enumerate(sublayers):
            for part in self._chunks(each.source):
                rows = each.read(part)
                normalized = normalize(self.context.project(rows, weights[0])[None])
                keys[item, None, part] = rope.turn(normalized, item, part, self.context)
                self.context.project(rows, weights[1], values[item, part])
        return keys, values

    def stream(
        self,
        lease: WeightLease,
        sublayers: list[Sublayer],
        memories: list[Memory],
        rope: Rope | None = None,
        mask: Tensor | None = None,
    ) -> None:
        """`mask` is [batch or 1, 1, 1, keys]."""
        q, output, normalize = lease.linear(self.q), lease.linear(self.output), _normalizer(lease, self.q_norm)
        gates = None if self.gates is None else lease.linear(self.gates)
        for item, each in enumerate(sublayers):
            own = [(k, v) if len(k) == 1 else (k[item, None], v[item, None]) for k, v in memories]
            attend = partial(self._attend, each, item, (q, gates), normalize, own, rope, mask)
            if item == 0 and (sampler := self.context.sampler(each.source)):
                sampled = sampler.tokens(self.context.layout(len(each.source)))
                sampled.linear(each.read(sampled.index), q)
                sampled.linear(attend(sampled.index), output)
            for part in self._chunks(each.source):
                each.write(part, attend(part), output, self.context)

    def _chunks(self, source: Tensor) -> list[slice]:
        """Where the attention is narrower than the residual, more rows take the same memory."""
        return fastest_split(source, CROSS_ROWS * max(source.shape[1] // self.width, 1), self.tilings)

    def _attend(
        self,
        sublayer: Sublayer,
        item: int,
        weights: tuple[Weight, Weight | None],
        normalize: Normalizer,
        memories: list[Memory],
        rope: Rope | None,
        mask: Tensor | None,
        part: slice | Tensor,
    ) -> Rows:
        rows = sublayer.read(part)
        q = normalize(self.context.project(rows, weights[0])[None])
        q = q if rope is None else rope.turn(q, item, part, self.context)
        mask = None if mask is None else of_item(mask, item)[None]
        first, *rest = [self._softmax(q, k, v, mask) for k, v in memories]
        gates = None if weights[1] is None else HeadGates(self.context.project(rows, weights[1]))
        return Rows(sum(rest, first)[0], modulation=gates)

    def _softmax(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        config, out = self.context.config, None
        if mask is None and config.may_use_cudnn:
            out = cudnn.attend_if_faster(*(x.unflatten(2, (self.heads, -1)) for x in (q, k, v)))
        return config.exact_attention(q, k, v, self.heads, mask) if out is None else out.flatten(2)


def _normalizer(lease: WeightLease, norm: Module) -> Normalizer:
    if isinstance(norm, nn.Identity):
        return norm
    weight, _ = lease.norm(norm)
    return lambda x: F.rms_norm(x, weight.shape, weight, norm.eps)
