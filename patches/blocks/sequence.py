"""One sequence on its way through self-attention: what the ways by tokens, by heads and by windows share."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...kernels.attention.backend import AttentionBackend, Sample, sample_positions
from ...kernels.attention.norm_rope import NormRope
from ...kernels.linear.operands import Rows, Weight
from ..guard.sampler import ErrorSampler, SampledTokens
from .context import BlockContext
from .layout import Layout
from .sublayer import Sublayer
from .waves import Tiling

Q, K, V, OUTPUT = range(4)


@dataclass(frozen=True)
class Span:
    """A segment, with its weights on the card."""

    sublayer: Sublayer
    start: int  # in the sequence
    keys: int  # how many of its tokens are attended to
    weights: list[Weight]
    q_norm_rope: NormRope
    k_norm_rope: NormRope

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

    @property
    def keys(self) -> int:
        return sum(span.keys for span in self.spans)

    @property
    def layout(self) -> Layout:
        parts = [span.in_sequence() for span in self.spans]
        if len(parts) == 1:
            return self.context.layout(parts[0].stop)
        return Layout.ending_in_video(tuple((f"segment {at}", part.start, part.stop) for at, part in enumerate(parts)))

    def project(self, rows: Rows, weight: Weight) -> Tensor:
        return self.context.project(rows, weight).view(1, -1, self.heads, self.head_size)

    def sample(self) -> Sample:
        """The tokens that the backend takes its statistics from."""
        every, samples = sample_positions(self.keys), []
        for span in (span for span in self.spans if span.keys > every.start):
            part = slice(every.start, span.keys, every.step)
            rows = span.sublayer.read(part)
            k = self.backend.apply_norm_rope(self.project(rows, span.weights[K]), span.k_norm_rope.at(part))
            q = self.backend.apply_norm_rope(self.project(rows, span.weights[Q]), span.q_norm_rope.at(part))
            samples.append(Sample(k, self.project(rows, span.weights[V]), q))
        return samples[0] if len(samples) == 1 else Sample(*(torch.cat(each, 1) for each in zip(*samples, strict=True)))

    def begin_sampling(self, sampler: ErrorSampler) -> None:
        self.sampled, queries = sampler.tokens(self.layout), []
        checks = sampler.checks_attention and (sampler.is_sparse or self.backend.name != "exact")
        for span in self.spans:
            among, index = self.sampled.within(span.in_sequence())
            rows, (q, k, v, _) = span.sublayer.read(index), span.weights
            self.sampled.linear(rows, v, q, k, among=among)
            if len(index) and checks:
                queries.append(self.backend.apply_norm_rope(self.project(rows, q), span.q_norm_rope.at(index))[0])
        self.sampled_q = torch.cat(queries) if queries else None

    def sample_outputs(self, attended: Tensor, expected: Tensor | None) -> None:
        """`attended` holds only the sampled tokens."""
        assert self.sampled is not None
        for span in self.spans:
            among, _ = self.sampled.within(span.in_sequence())
            self.sampled.linear(Rows(attended[among]), span.weights[OUTPUT], among=among)
        if expected is not None:
            self.sampled.attention(attended.unflatten(1, (self.heads, -1)), expected)
