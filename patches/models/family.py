"""What a model family tells the rest of the pack. This class itself stands for any transformer that has no other."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...kernels.attention.blocks import HEAD_DIMS
from ..blocks.context import BlockContext
from ..blocks.layout import Layout
from ..settings import Module
from .replacement import Replacement
from .transformer import large_linears, module_names, repeated_blocks

# Of the host's estimate for Wan and H3, which is about twice the stock model's peak. Streaming over heads, or into a
# new residual for each block, stays below this too.
STREAMED_SHARE = 0.35

Noise = Callable[..., Tensor]  # gives a random float32 tensor of a shape
Tiny = tuple[Module, dict[str, Any]]  # a block, and arguments for it, of which "x" is the residual


class Family:
    network: type[Module]
    loop_methods: tuple[str, ...] = ()  # the network's methods that pass the residual from block to block
    block_methods: tuple[str, ...] = ("forward",)  # and those of a block that they call
    head_sizes: tuple[int, ...] = HEAD_DIMS  # that its attention may have in 8 bits
    why_accurate: str | None = None  # where `fast` attention would be further off than the host's own INT8

    def title(self, network: Module) -> str | None:
        """As its users call it."""
        return None

    def blocks(self, network: Module) -> list[Module]:
        return repeated_blocks(network)

    def linears(self, block: Module) -> list[Module]:
        """Those that run in INT8."""
        return large_linears(block)

    def layers(self, network: Module) -> list[str]:
        """The names of all the blocks' `linears`."""
        names = module_names(network)
        return [names[layer] for block in self.blocks(network) for layer in self.linears(block)]

    def layout(self, call: dict[str, Any]) -> Layout | None:
        """From the named arguments of the network's forward. None where all tokens are of one kind."""
        return None

    def memory_share(self, network: Module) -> float:
        """Of the host's estimate of working memory, what suffices once every block is fused."""
        return 1.0

    def block_forwards(self, network: Module, block: Module, context: BlockContext) -> list[Replacement]:
        """Ours for the block, its self-attention and its MLP, as far as the settings and their types allow."""
        return []

    def outer_forwards(self, network: Module, context: BlockContext) -> list[Replacement]:
        """Ours for what lies around the blocks."""
        return []

    def tiny_blocks(self, network: Module, noise: Noise, **factory: Any) -> list[Tiny]:
        """For the parity check: one like each kind of the network's blocks, of the `factory`'s layers."""
        return []

    def tiny_outer_forwards(
        self, network: Module, noise: Noise, context: BlockContext
    ) -> list[tuple[Replacement, dict[str, Any]]]:
        """Likewise, for any outer forward that does more than call the host's on slices."""
        return []
