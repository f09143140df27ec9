"""One sequence on its way through self-attention: what the ways by tokens and by heads share."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...kernels.attention.backend import AttentionBackend
from ...kernels.attention.norm_rope import NormRope
from ...kernels.linear.operands import Rows, Weight
from ..guard.sampler import ErrorSampler, SampledTokens
from .context import BlockContext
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

    def project(self, rows: Rows, weight: Weight) -> Tensor:
        return self.context.project(rows, weight).view(1, -1, self.heads, self.head_size)

    def begin_sampling(self, sampler: ErrorSampler) -> None:
        self.sampled, queries = sampler.tokens(self.spans[-1].in_sequence().stop), []
        for span in self.spans:
            _, index = self.sampled.within(span.in_sequence())
            rows, (q, k, v, _) = span.sublayer.read(index), span.weights
            sampler.linear(rows, v, q, k)
            if len(index) and sampler.checks_attention and self.backend.name != "exact":
                queries.append(self.backend.apply_norm_rope(self.project(rows, q), span.q_norm_rope.at(index))[0])
        self.sampled_q = torch.cat(queries) if queries else None

    def sample_outputs(self, sampled: SampledTokens, attended: Tensor) -> None:
        """`attended` holds only the sampled tokens."""
        for span in self.spans:
            sampled.sampler.linear(Rows(attended[sampled.within(span.in_sequence())[0]]), span.weights[OUTPUT])
