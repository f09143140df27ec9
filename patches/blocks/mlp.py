"""The streamed MLP: its wide activations exist a chunk at a time."""

from ...kernels.linear.operands import CalledWeight, Rows
from ..settings import Module
from . import waves
from .context import BlockContext
from .sublayer import Sublayer


class Mlp:
    def __init__(self, module: Module, up: Module, activation: str, down: Module, context: BlockContext) -> None:
        self.module, self.linears, self.activation, self.context = module, (up, down), activation, context
        self.lease, self.up, self.down = context.host.lessor(module), context.host.layer(up), context.host.layer(down)
        self.widths = (up.in_features, up.out_features, down.in_features)
        self.tilings = (waves.of_linear(up), waves.of_linear(down))

    def stream(self, sublayers: list[Sublayer]) -> None:
        context, like = self.context, sublayers[0].source
        width, wide, activated = self.widths
        with self.lease(like) as lease:
            up, down = lease.linear(self.up), lease.linear(self.down)
            activated_bytes = 2 * like.element_size() if isinstance(down, CalledWeight) else 1
            row_bytes = width + wide * like.element_size() + activated * activated_bytes
            if sampler := context.sampler(like):
                sampled = sampler.tokens(context.layout(len(like)))
                rows = sublayers[0].read(sampled.index)
                sampled.linear(rows, up)
                sampled.linear(Rows(context.project(rows, up), self.activation), down)
            for each in sublayers:
                for part in context.config.chunks.chunks(each.source, row_bytes, self.tilings):
                    each.write(part, Rows(context.project(each.read(part), up), self.activation), down, context)
