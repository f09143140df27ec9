"""Self-attention over a list of segments, each with weights and norms of its own, which all attend to each other."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn

from ...kernels.attention import EXACT
from ...kernels.attention.backend import AttentionBackend
from ...kernels.attention.norm_rope import NO_NORM_ROPE, NormRope
from ...kernels.linear.operands import Weight
from ..settings import Module
from . import by_heads, by_tokens, by_windows, waves
from .context import BlockContext
from .host import WeightLease, eps_of
from .kv_cache import KVCache
from .sequence import QueryRange, Sequence, Span
from .sublayer import Sublayer, of_item


class Projections(NamedTuple):
    inputs: list[Module]  # q, k and v, or one layer that gives all three
    norms: tuple[Module, Module]  # of Q and K; each is over a head, or over all heads
    output: Module
    gates: Module | None = None  # gives each head's output a gate


class Segment(NamedTuple):
    sublayer: Sublayer
    rope: Tensor | None = None  # as NormRope has it, for one sequence
    projections: int = 0  # which of the attention's
    valid: int | None = None  # tokens from here on are padding: they attend, and are not attended to
    ranges: tuple[QueryRange, ...] = ()
    value_gains: Tensor | None = None  # [tokens, 1, 1]
    split_half: bool | None = None  # where the table says so, and not the model


def segments_of_batch(sublayers: list[Sublayer], rope: Tensor | None) -> list[list[Segment]]:
    """Sequences of one segment each. `rope` is a host's [batch or 1, tokens, 1 or heads, pairs, 2, 2]."""
    rope = rope if rope is None or rope.shape[2] > 1 else rope[:, :, 0]
    return [
        [Segment(each, None if rope is None else of_item(rope, item)[None, : len(each.source)])]
        for item, each in enumerate(sublayers)
    ]


class SelfAttention:
    def __init__(
        self, module: Module, projections: list[Projections], heads: int, split_half: bool, context: BlockContext
    ) -> None:
        self.module, self.context, self.lease, layer = module, context, context.host.lessor(module), context.host.layer
        self.projections = [
            Projections([*map(layer, inputs)], norms, layer(out), gates and layer(gates))
            for inputs, norms, out, gates in projections
        ]
        inputs, _, output, _ = projections[0]
        self.heads, self.head_size, self.split_half = heads, output.in_features // heads, split_half
        self.tilings = (waves.of_linear(inputs[0], 3 // len(inputs)), waves.of_linear(output))

    def stream(
        self, batch: list[list[Segment]], cache: KVCache | None = None, kept: tuple[Tensor, Tensor] | None = None
    ) -> None:
        """Each sequence of the batch holds its K and V in turn. `kept` gets them, as `keys_and_values` gives them."""
        like, tokens = batch[0][-1].sublayer.source, sum(len(each.sublayer.source) for each in batch[0])
        ranges = [each for segment in batch[0] for each in segment.ranges]
        biased = any(each.bias is not None for each in ranges)
        backend = self.backend(like, tokens, cache, biased)
        if ranges:
            self.context.stay_dense("it has a mask" if biased else "its frames each have keys of their own")
        with self.lease(like) as lease:
            for item, sequence in enumerate(self._sequences(lease, batch, backend)):
                sizes = tokens, sequence.keys, self.heads, self.heads, self.head_size
                sparse = None if ranges or cache is not None else self.context.sparse(like, *sizes, sequence.layout)
                if item == 0 and (sampler := self.context.sampler(like)):
                    sequence.begin_sampling(sampler)
                if kept is not None:
                    sequence.whole = kept[0][item, None], kept[1][item, None]
                    sequence.keys_and_values(*sequence.whole)
                if sparse is not None:
                    by_windows.attend(sequence, *sparse)
                elif cache is not None or backend.streams_tokens:
                    by_tokens.attend(sequence, cache, item)
                else:
                    by_heads.attend(sequence)
        if cache is not None:
            cache["end"] += tokens

    def keys_and_values(self, batch: list[list[Segment]], k: Tensor, v: Tensor) -> None:
        """Fills both, [batch, keys, heads, head size], without attending."""
        with self.lease(k) as lease:
            for item, sequence in enumerate(self._sequences(lease, batch, EXACT)):
                sequence.keys_and_values(k[item, None], v[item, None])

    def backend(self, like: Tensor, tokens: int, cache: KVCache | None, biased: bool = False) -> AttentionBackend:
        """A cache keeps one backend's form, so that is chosen for the cache at its fullest."""
        cached = cache.capacity if cache else None
        return self.context.attention(like, self.heads, self.head_size, tokens, cached, biased)

    def _sequences(
        self, lease: WeightLease, batch: list[list[Segment]], backend: AttentionBackend
    ) -> Iterator[Sequence]:
        leased = [self._leased(lease, projections) for projections in self.projections]
        for segments in batch:
            spans, start = [], 0
            for each in segments:
                (weights, norms), tokens = leased[each.projections], len(each.sublayer.source)
                split_half = self.split_half if each.split_half is None else each.split_half
                q, k = (NormRope(*norm, each.rope, split_half) for norm in norms)
                keys = tokens if each.valid is None else each.valid
                spans.append(Span(each.sublayer, start, keys, weights, q, k, each.ranges, each.value_gains))
                start += tokens
            yield Sequence(self.context, backend, self.heads, self.head_size, self.tilings, spans)

    def _leased(
        self, lease: WeightLease, projections: Projections
    ) -> tuple[list[Weight], list[tuple[Tensor | None, float]]]:
        weights, inner = [lease.linear(layer) for layer in projections.inputs], self.heads * self.head_size
        if len(weights) == 1:
            weights = [weights[0].outputs(start, start + inner) for start in (0, inner, 2 * inner)]
        weights += [lease.linear(layer) for layer in (projections.output, projections.gates) if layer is not None]
        return weights, [self._norm(lease, norm) for norm in projections.norms]

    def _norm(self, lease: WeightLease, norm: Module) -> tuple[Tensor | None, float]:
        if isinstance(norm, nn.Identity):
            return NO_NORM_ROPE.weight, NO_NORM_ROPE.eps
        weight, _ = lease.norm(norm)
        return weight if len(weight) == self.head_size else weight.view(self.heads, self.head_size), eps_of(norm)
