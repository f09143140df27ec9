"""What a model family tells the rest of the pack."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..blocks.context import BlockContext
from ..replacement import Replacement
from ..settings import Module

Noise = Callable[..., Tensor]  # gives a random tensor of a shape, on the run's device and in its dtype


class Family(ABC):
    network: type[Module]
    linears: str  # a regular expression for the names of the layers that run in INT8
    loop_methods: tuple[str, ...]  # the network's methods that pass the stream from block to block
    fused_blocks: tuple[type[Module], ...]

    def quantizes(self, layer: str) -> bool:
        return re.fullmatch(self.linears, layer) is not None

    def caches_keys(self, network: Module) -> bool:
        """Whether it keeps K and V from one forward to the next."""
        return False

    def blocks(self, network: Module) -> list[Module]:
        return list(network.blocks)

    @abstractmethod
    def block_forwards(self, network: Module, block: Module, run: BlockContext) -> list[Replacement]:
        """Ours for the block, its self-attention and its MLP, as far as the run's patches and their types allow."""

    @abstractmethod
    def outer_forwards(self, network: Module, run: BlockContext) -> list[Replacement]:
        """Ours for what lies around the blocks."""

    @abstractmethod
    def specimen(self, block: Module, noise: Noise, **factory: Any) -> tuple[Module, dict[str, Any]]:
        """A tiny block like this one, made with `operations`, `device` and `dtype`, and arguments for it."""
