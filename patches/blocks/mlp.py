"""The streamed MLP: its wide activations exist a chunk at a time."""

from torch import Tensor

from ...kernels.linear.operands import CalledWeight, Rows, Weight
from ..settings import Module
from . import waves
from .context import BlockContext
from .sublayer import Sublayer


class Mlp:
    def __init__(self, module: Module, ups: list[Module], activation: str, down: Module, context: BlockContext) -> None:
        """SwiGLU's gate may have a layer of its own, the first of `ups`."""
        self.module, self.linears, self.activation, self.context = module, (*ups, down), activation, context
        self.lease, self.layers = context.host.lessor(module), [*map(context.host.layer, self.linears)]
        self.widths = (ups[0].in_features, sum(up.out_features for up in ups), down.in_features)
        self.tilings = tuple(map(waves.of_linear, self.linears))

    def stream(self, sublayers: list[Sublayer]) -> None:
        context, like = self.context, sublayers[0].source
        width, wide, activated = self.widths
        with self.lease(like) as lease:
            *ups, down = map(lease.linear, self.layers)
            activated_bytes = 2 * like.element_size() if isinstance(down, CalledWeight) else 1
            row_bytes = width + wide * like.element_size() + activated * activated_bytes
            if sampler := context.sampler(like):
                sampled = sampler.tokens(context.layout(len(like)))
                rows = sublayers[0].read(sampled.index)
                sampled.linear(rows, *ups)
                sampled.linear(Rows(self._up(rows, ups), self.activation), down)
            for each in sublayers:
                for part in context.config.chunks.chunks(each.source, row_bytes, self.tilings):
                    each.write(part, Rows(self._up(each.read(part), ups), self.activation), down, context)

    def _up(self, rows: Rows, weights: list[Weight]) -> Tensor:
        if len(weights) == 1:
            return self.context.project(rows, weights[0])
        wide = rows.x.new_empty(len(rows.x), len(weights), self.widths[2])
        for half, weight in enumerate(weights):
            self.context.project(rows, weight, wide[:, half])
        return wide.flatten(1)
