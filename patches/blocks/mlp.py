"""The streamed MLP: its wide activations exist a chunk at a time."""

from ...kernels.linear.operands import CalledWeight, Rows
from ..hosts.comfy.lease import Group
from ..settings import Module
from . import waves
from .context import BlockContext
from .sublayer import Sublayer


class Mlp:
    def __init__(self, module: Module, up: Module, activation: str, down: Module, run: BlockContext) -> None:
        self.run, self.group, self.activation = run, Group(module), activation
        self.up, self.down = run.layer(up), run.layer(down)
        self.widths = (up.in_features, up.out_features, down.in_features)
        self.tilings = (waves.of_linear(up), waves.of_linear(down))

    def stream(self, branches: list[Sublayer]) -> None:
        run, like = self.run, branches[0].source
        width, wide, activated = self.widths
        with run.hold(self.group, like) as held:
            up, down = held.linear(self.up), held.linear(self.down)
            activated_bytes = 2 * like.element_size() if isinstance(down, CalledWeight) else 1
            row_bytes = width + wide * like.element_size() + activated * activated_bytes
            if watch := run.watch(like):
                rows = branches[0].read(watch.tokens(len(like)))
                watch.linear(rows, up)
                watch.linear(Rows(run.project(rows, up), self.activation), down)
            for branch in branches:
                for part in run.budget.chunks(branch.source, row_bytes, self.tilings):
                    branch.write(part, Rows(run.project(branch.read(part), up), self.activation), down, run)
