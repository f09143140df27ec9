"""One sequence on its way through self-attention: what the ways by tokens, by heads and by windows share."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.attention.backend import AttentionBackend, Sample, sample_positions
from ...kernels.attention.exact_rows import ExactRows
from ...kernels.attention.masks import KeyBias, bias_of_queries
from ...kernels.attention.norm_rope import NormRope
from ...kernels.attention.peer import normed
from ...kernels.linear.operands import HeadGates, Rows, Weight
from ..guard.sampler import ErrorSampler, SampledTokens
from .context import BlockContext
from .layout import Layout
from .sublayer import Sublayer
from .waves import Tiling

Q, K, V, OUTPUT, GATES = range(5)
_LEAST_SHARE = 16  # a segment is sampled unless another has so many times its keys
_UNSEEN = -1e30


class QueryRange(NamedTuple):
    """Queries of a segment that attend otherwise than to all of the sequence's keys alike."""

    queries: slice
    bias: KeyBias | None = None
    more: tuple[Tensor, Tensor] | None = None  # a finished K and V, [1, tokens, heads, head size]; never with a bias


@dataclass(frozen=True)
class Span:
    """A segment, with its weights on the card."""

    sublayer: Sublayer
    start: int  # in the sequence
    keys: int  # how many of its tokens are attended to
    weights: list[Weight]
    q_norm_rope: NormRope
    k_norm_rope: NormRope
    ranges: tuple[QueryRange, ...] = ()  # none, or they cover all its queries
    value_gains: Tensor | None = None  # [tokens, 1, 1]

    def gained(self, v: Tensor, part: slice) -> Tensor:
        return v if self.value_gains is None else v.mul_(self.value_gains[part])

    def in_sequence(self, part: slice | None = None) -> slice:
        start, stop = (0, len(self.sublayer.source)) if part is None else (part.start, part.stop)
        return slice(self.start + start, self.start + stop)


@dataclass
class Sequence:
    context: BlockContext
    backend: AttentionBackend
    heads: int
    head_size: int
    tilings: tuple[Tiling, Tiling]  # of one of Q, K and V, and of the output
    spans: list[Span]
    sampled: SampledTokens | None = None
    sampled_q: Tensor | None = None  # [tokens, heads, head size], where the sampler checks attention
    whole: tuple[Tensor, Tensor] | None = None  # the finished K and V, where the caller keeps them
    _ahead: dict[tuple[int, int], Tensor] = field(default_factory=dict)

    @property
    def keys(self) -> int:
        return sum(span.keys for span in self.spans)

    @property
    def precision(self) -> str:
        biased = any(each.bias is not None for span in self.spans for each in span.ranges)
        return "accurate" if biased else self.context.precision

    @property
    def layout(self) -> Layout:
        parts = [span.in_sequence() for span in self.spans]
        if len(parts) == 1:
            return self.context.layout(parts[0].stop)
        return Layout.ending_in_video(tuple((f"segment {at}", part.start, part.stop) for at, part in enumerate(parts)))

    def query_ranges(self) -> Iterator[tuple[Span, QueryRange]]:
        for span in self.spans:
            for each in span.ranges or (QueryRange(slice(0, len(span.sublayer.source))),):
                yield span, each

    def project(self, rows: Rows, weight: Weight) -> Tensor:
        return self.context.project(rows, weight).view(1, -1, self.heads, self.head_size)

    def write(self, span: Span, part: slice, attended: Tensor, rows: Rows | None = None) -> None:
        """`rows` are the input's, if they are still at hand."""
        gates = None
        if len(span.weights) > GATES:
            gates = HeadGates(self.context.project(rows or span.sublayer.read(part), span.weights[GATES]))
        span.sublayer.write(part, Rows(attended, modulation=gates), span.weights[OUTPUT], self.context)

    def keys_and_values(self, k: Tensor, v: Tensor) -> None:
        """Fills both, [1, keys, heads, head size], in 16 bits."""
        # A chunk holds x's codes and K, and gets half of the usual room.
        row_bytes, filled = 2 * (self.spans[-1].sublayer.source.shape[1] + k[0, 0].numel() * k.element_size()), 0
        for span in (span for span in self.spans if span.keys):
            source = span.sublayer.source[: span.keys]
            for part in self.context.config.chunks.chunks_beside_keys(source, row_bytes, self.tilings[:1] * 2):
                rows, place = span.sublayer.read(part), slice(filled + part.start, filled + part.stop)
                normed(self.project(rows, span.weights[K]), span.k_norm_rope.at(part), k[:, place])
                self.context.project(rows, span.weights[V], v[0, place].flatten(1))
                span.gained(v[:, place], part)
                del rows
            filled += span.keys

    def projected(self, span: Span, which: int, rows: Rows, part: slice) -> Tensor:
        """Q, K or V, before any norm."""
        if (found := self._ahead.pop((span.start, which), None)) is not None:
            return found
        found = self.project(rows, span.weights[which])
        return span.gained(found, part) if which == V else found

    def sample(self, whole: Mapping[int, Rows]) -> Sample:
        """The tokens that the backend takes its statistics from. A short segment would hardly move them.

        `whole` has the segments that are one chunk, by their starts. Those are projected now, and only once.
        """
        every, samples = sample_positions(self.keys), []
        fewest = max(every.start, *(span.keys // _LEAST_SHARE for span in self.spans))
        for span in (span for span in self.spans if span.keys > fewest):
            part = slice(every.start, span.keys, every.step)
            if rows := whole.get(span.start):
                ahead = {(span.start, which): self.projected(span, which, rows, slice(None)) for which in (Q, K, V)}
                q, k, v = (x[:, part] for x in ahead.values())
                self._ahead |= ahead
            else:
                rows = span.sublayer.read(part)
                q, k, v = (self.projected(span, which, rows, part) for which in (Q, K, V))
            normed_q = self.backend.apply_norm_rope(q, span.q_norm_rope.at(part))
            samples.append(Sample(self.backend.apply_norm_rope(k, span.k_norm_rope.at(part)), v, normed_q))
        return samples[0] if len(samples) == 1 else Sample(*(torch.cat(each, 1) for each in zip(*samples, strict=True)))

    def begin_sampling(self, sampler: ErrorSampler) -> None:
        self.sampled, queries = sampler.tokens(self.layout), []
        checks = sampler.checks_attention and (sampler.is_sparse or self.backend.name != "exact")
        for span in self.spans:
            among, index = self.sampled.within(span.in_sequence())
            rows, (q, k, v, *_) = span.sublayer.read(index), span.weights
            self.sampled.linear(rows, v, q, k, among=among)
            if len(index) and checks:
                queries.append(self.backend.apply_norm_rope(self.project(rows, q), span.q_norm_rope.at(index))[0])
        self.sampled_q = torch.cat(queries) if queries else None

    def sampled_bias(self) -> Tensor | None:
        """[sampled tokens, keys]"""
        assert self.sampled is not None
        ranges = [(span.in_sequence(each.queries), each.bias) for span, each in self.query_ranges()]
        return bias_of_queries(ranges, self.sampled.positions)

    def add_more_keys(self, exact: ExactRows, heads: slice = slice(None)) -> None:
        """Each range's, for the sampled tokens in it."""
        assert self.sampled is not None
        for span, (queries, _, more) in self.query_ranges():
            among, index = self.sampled.within(span.in_sequence(queries))
            if more is not None and len(index):
                bias = exact.q.new_full((len(self.sampled.positions), more[0].shape[1]), _UNSEEN, dtype=torch.float32)
                bias[among] = 0
                exact.add(more[0][0, :, heads], more[1][0, :, heads], bias)

    def sample_outputs(self, attended: Tensor, expected: Tensor | None) -> None:
        """`attended` holds only the sampled tokens."""
        assert self.sampled is not None
        for span in self.spans:
            among, _ = self.sampled.within(span.in_sequence())
            self.sampled.linear(Rows(attended[among]), span.weights[OUTPUT], among=among)
        if expected is not None:
            self.sampled.attention(attended.unflatten(1, (self.heads, -1)), expected)
