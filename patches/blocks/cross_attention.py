"""Cross-attention, a chunk of queries at a time. Its linears are INT8, and its softmax is exact."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn

from ...kernels.linear.operands import Rows, Weight
from ..settings import Module
from . import waves
from .chunks import CROSS_ROWS, fastest_split
from .context import BlockContext
from .host import WeightLease
from .layout import Layout
from .sublayer import Sublayer

Memory = tuple[Tensor, Tensor]  # K and V, each [batch, tokens, width]. Each has its own softmax, and the results add
Source = tuple[Module, Module, Module]  # k, v and K's norm, which turn a prompt or an image into a memory


class CrossAttention:
    def __init__(
        self, q: Module, q_norm: Module, sources: list[Source], output: Module, heads: int, context: BlockContext
    ) -> None:
        layer = context.host.layer
        self.q, self.q_norm, self.output, self.heads, self.context = layer(q), q_norm, layer(output), heads, context
        self.sources = [(layer(k), layer(v), norm) for k, v, norm in sources]
        self.tilings = (waves.of_linear(q), waves.of_linear(output))

    def projection(self, lease: WeightLease, source: int) -> Callable[[Tensor], Memory]:
        k, v, norm = self.sources[source]
        weights, normed = (lease.linear(k), lease.linear(v)), _normalizer(lease, norm)

        def project(x: Tensor) -> Memory:
            rows = Rows(x.reshape(-1, x.shape[2]))
            if x.shape[1] and (sampler := self.context.sampler(x)):
                sampled = sampler.tokens(Layout.plain(x.shape[1]))
                sampled.linear(Rows(x[0, sampled.index]), *weights)
            keys, values = (self.context.project(rows, weight).unflatten(0, x.shape[:2]) for weight in weights)
            return normed(keys), values

        return project

    def stream(self, lease: WeightLease, sublayers: list[Sublayer], memories: list[Memory]) -> None:
        q, output, q_norm = lease.linear(self.q), lease.linear(self.output), _normalizer(lease, self.q_norm)
        for item, each in enumerate(sublayers):
            own = [(k, v) if len(k) == 1 else (k[item, None], v[item, None]) for k, v in memories]
            if item == 0 and (sampler := self.context.sampler(each.source)):
                sampled = sampler.tokens(self.context.layout(len(each.source)))
                rows = each.read(sampled.index)
                sampled.linear(rows, q)
                sampled.linear(Rows(self._attend(rows, q, q_norm, own)), output)
            for part in fastest_split(each.source, CROSS_ROWS, self.tilings):
                each.write(part, Rows(self._attend(each.read(part), q, q_norm, own)), output, self.context)

    def _attend(self, rows: Rows, weight: Weight, norm: Callable[[Tensor], Tensor], memories: list[Memory]) -> Tensor:
        q = norm(self.context.project(rows, weight)[None])
        first, *rest = [self.context.config.exact_attention(q, k, v, self.heads) for k, v in memories]
        return sum(rest, first)[0]


def _normalizer(lease: WeightLease, norm: Module) -> Callable[[Tensor], Tensor]:
    if isinstance(norm, nn.Identity):
        return norm
    weight, _ = lease.norm(norm)
    return lambda x: F.rms_norm(x, weight.shape, weight, norm.eps)
