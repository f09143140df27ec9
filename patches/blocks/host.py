"""What the blocks and the plan need of the program that owns a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from ...kernels.linear.operands import Weight
from ..settings import Module, Options

Norm = tuple[Tensor, Tensor | None]  # weight and bias


def eps_of(norm: Module) -> float:
    """An RMS norm may leave it to PyTorch."""
    return torch.finfo(torch.float32).eps if norm.eps is None else norm.eps


class WeightLease(ExitStack, ABC):
    """Gives weights on the device and in the dtype of `like`. They stay valid while it is open."""

    def __init__(self, like: Tensor) -> None:
        super().__init__()
        self.device, self.dtype = like.device, like.dtype

    def norm(self, module: Module) -> Norm:
        bias = getattr(module, "bias", None)
        return module.weight.to(self.device, self.dtype), None if bias is None else bias.to(self.device, self.dtype)

    @abstractmethod
    def linear(self, layer: Any) -> Weight:
        """For what `Host.layer` gave. Ask for each only once."""


class Host(ABC):
    name: str
    packages: tuple[str, ...]  # how the names of its Python modules begin

    @abstractmethod
    def lessor(self, module: Module | None = None) -> Callable[[Tensor], WeightLease]:
        """What opens a lease. The weights inside `module` are fetched together."""

    @abstractmethod
    def why_unfit(self, part: Module) -> str | None:
        """Why a forward of ours may not do this module's work in its place."""

    @abstractmethod
    def is_int8(self, layer: Module) -> bool:
        """Whether its weight is."""

    @abstractmethod
    def run(self, forward: Any, x: Any, call: dict[str, Any]) -> Any:
        """Calls a forward of ours, in the surroundings that it expects."""

    def why_not_int8(self, layer: Module) -> str | None:
        """How the layer runs instead, worded to follow a number."""
        return None if self.is_int8(layer) else "not converted"

    def source_of(self, layer: Module) -> Module | None:
        """The module that a converted layer stands in for, which another pack may have kept and may patch."""
        return None

    def layer(self, module: Module) -> Any:
        """What a lease needs to know of a linear, worked out once."""
        return module

    def is_traceable(self, part: Module) -> bool:
        return True

    def foreign_attention(self, options: Options) -> str | None:
        """Who has asked to run the attention, unless it is ours to replace."""
        return None

    def plain(self, value: Any) -> Any:
        """Without any tensor class of the host's."""
        return value

    def check_interrupt(self) -> None:
        return None
