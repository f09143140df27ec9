"""What a model family tells the rest of the pack."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..blocks.context import BlockContext
from ..blocks.layout import Layout
from ..settings import Module
from .replacement import Replacement

Noise = Callable[..., Tensor]  # gives a random float32 tensor of a shape


class Family(ABC):
    network: type[Module]
    linears: str  # a regular expression for the names of the layers that run in INT8
    loop_methods: tuple[str, ...] = ()  # the network's methods that pass the residual from block to block

    def title(self, network: Module) -> str:
        """As its users call it."""
        return type(network).__name__

    def layers(self, network: Module) -> list[str]:
        return [name for name in linear_names(network) if re.fullmatch(self.linears, name)]

    def blocks(self, network: Module) -> list[Module]:
        return [uncompiled(block) for block in (*network.blocks, *getattr(network, "vace_blocks", ()))]

    def layout(self, call: dict[str, Any]) -> Layout | None:
        """From the named arguments of the network's forward. None where all tokens are of one kind."""
        return None

    @abstractmethod
    def block_forwards(self, network: Module, block: Module, context: BlockContext) -> list[Replacement]:
        """Ours for the block, its self-attention and its MLP, as far as the settings and their types allow."""

    @abstractmethod
    def outer_forwards(self, network: Module, context: BlockContext) -> list[Replacement]:
        """Ours for what lies around the blocks."""

    @abstractmethod
    def tiny_block(self, block: Module, noise: Noise, **factory: Any) -> tuple[Module, dict[str, Any]]:
        """For the parity check: a block like this one, of the `factory`'s layers, and arguments for it."""

    def tiny_outer_forwards(
        self, network: Module, noise: Noise, context: BlockContext
    ) -> list[tuple[Replacement, dict[str, Any]]]:
        """Likewise, for any outer forward that does more than call the host's on slices."""
        return []


def uncompiled(module: Module) -> Module:
    return getattr(module, "_orig_mod", module)


def module_names(network: Module) -> dict[Module, str]:
    """As the checkpoint has them, whether or not a part is compiled."""
    return {part: name.replace("._orig_mod", "") for name, part in uncompiled(network).named_modules()}


def linear_names(network: Module) -> list[str]:
    return [name for part, name in module_names(network).items() if hasattr(part, "in_features")]
