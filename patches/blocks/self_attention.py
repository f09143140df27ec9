"""Self-attention over a list of segments, each with weights and norms of its own, which all attend to each other."""

from typing import NamedTuple

from torch import Tensor, nn

from ...kernels.attention.backend import AttentionBackend
from ...kernels.attention.norm_rope import NO_NORM_ROPE, NormRope
from ...kernels.linear.operands import Weight
from ..settings import Module
from . import by_heads, by_tokens, by_windows, waves
from .context import BlockContext
from .host import WeightLease
from .kv_cache import KVCache
from .sequence import Sequence, Span
from .sublayer import Sublayer


class Projections(NamedTuple):
    inputs: list[Module]  # q, k and v, or one layer that gives all three
    norms: tuple[Module, Module]  # of Q and K; each is over a head, or over all heads
    output: Module


class Segment(NamedTuple):
    sublayer: Sublayer
    rope: Tensor | None = None  # [1, tokens, pairs, 2, 2]
    projections: int = 0  # which of the attention's
    valid: int | None = None  # tokens from here on are padding: they attend, and are not attended to


def segments_of_batch(sublayers: list[Sublayer], rope: Tensor | None) -> list[list[Segment]]:
    """Sequences of one segment each. `rope` is a host's [batch or 1, tokens, 1, pairs, 2, 2]."""
    return [
        [Segment(each, None if rope is None else rope[None, item if len(rope) > 1 else 0, : len(each.source), 0])]
        for item, each in enumerate(sublayers)
    ]


class SelfAttention:
    def __init__(
        self, module: Module, projections: list[Projections], heads: int, split_half: bool, context: BlockContext
    ) -> None:
        self.module, self.context, self.lease, layer = module, context, context.host.lessor(module), context.host.layer
        self.projections = [Projections([*map(layer, inputs)], norms, layer(out)) for inputs, norms, out in projections]
        inputs, _, output = projections[0]
        self.heads, self.head_size, self.split_half = heads, output.in_features // heads, split_half
        self.tilings = (waves.of_linear(inputs[0], 3 // len(inputs)), waves.of_linear(output))

    def stream(self, batch: list[list[Segment]], cache: KVCache | None = None) -> None:
        """Each sequence of the batch holds its K and V in turn."""
        like, tokens = batch[0][-1].sublayer.source, sum(len(each.sublayer.source) for each in batch[0])
        backend = self.backend(like, tokens, cache)
        with self.lease(like) as lease:
            leased = [self._leased(lease, projections) for projections in self.projections]
            for item, segments in enumerate(batch):
                spans, start = [], 0
                for sublayer, rope, projections, valid in segments:
                    weights, norms = leased[projections]
                    q_norm_rope, k_norm_rope = (NormRope(*norm, rope, self.split_half) for norm in norms)
                    keys = len(sublayer.source) if valid is None else valid
                    spans.append(Span(sublayer, start, keys, weights, q_norm_rope, k_norm_rope))
                    start += len(sublayer.source)
                sequence = Sequence(self.context, backend, self.heads, self.head_size, self.tilings, spans)
                sizes = tokens, sequence.keys, self.heads, self.heads, self.head_size
                sparse = self.context.sparse(like, *sizes, sequence.layout) if cache is None else None
                if item == 0 and (sampler := self.context.sampler(like)):
                    sequence.begin_sampling(sampler)
                if sparse is not None:
                    by_windows.attend(sequence, *sparse)
                elif cache is not None or backend.streams_tokens:
                    by_tokens.attend(sequence, cache, item)
                else:
                    by_heads.attend(sequence)
        if cache is not None:
            cache["end"] += tokens

    def backend(self, like: Tensor, tokens: int, cache: KVCache | None) -> AttentionBackend:
        """A cache keeps one backend's form, so that is chosen for the cache at its fullest."""
        return self.context.attention(like, self.heads, self.head_size, tokens, cache.capacity if cache else None)

    def _leased(
        self, lease: WeightLease, projections: Projections
    ) -> tuple[list[Weight], list[tuple[Tensor | None, float]]]:
        weights, inner = [lease.linear(layer) for layer in projections.inputs], self.heads * self.head_size
        if len(weights) == 1:
            weights = [weights[0].outputs(start, start + inner) for start in (0, inner, 2 * inner)]
        return [*weights, lease.linear(projections.output)], [self._norm(lease, norm) for norm in projections.norms]

    def _norm(self, lease: WeightLease, norm: Module) -> tuple[Tensor | None, float]:
        if isinstance(norm, nn.Identity):
            return NO_NORM_ROPE.weight, NO_NORM_ROPE.eps
        weight, _ = lease.norm(norm)
        return weight if len(weight) == self.head_size else weight.view(self.heads, self.head_size), norm.eps
