"""What Thyme needs to know of a VAE's encoder or decoder. A new VAE is a subclass for each."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from ...kernels.trials import Trial
from ..settings import Module
from .context import VaeContext

T = TypeVar("T")
Estimate = Callable[[Sequence[int], torch.dtype], float]  # bytes, for an input's shape


class UnknownLayerError(Exception):
    """A part of the VAE is not what its description expects."""


class Coder(ABC):
    """Its constructor reads the network's modules, and raises UnknownLayerError."""

    title: str
    stride: int  # pixels to a latent's
    method: ClassVar[str]  # "encode" or "decode"
    replaced: ClassVar[tuple[str, ...]] = ("encode", "decode")  # the network's methods that `stand_in` may skip
    converts_pixels: ClassVar[bool] = False  # whether it applies the context's `convert_pixels`
    calibrates: ClassVar[bool] = False

    def __init__(self, network: Module) -> None:
        self.network = network

    @abstractmethod
    def bypassed(self) -> list[Module]:
        """The modules whose work it does."""

    @abstractmethod
    def trials(self, context: VaeContext) -> list[Trial | None]:
        """Those of the kernels that it may run."""

    @abstractmethod
    def stand_in(self, context: VaeContext, remark: Callable[[str], None]) -> Module:
        """The network, with our `method`. It tells how it ran through `remark`."""

    @abstractmethod
    def tiny(self) -> tuple[Module, Sequence[int]]:
        """A small network of the same classes, whose weights need not exist, and the shape of an input."""

    def memory(self, hosts: Estimate, shape: Sequence[int], dtype: torch.dtype) -> float:
        """The bytes to ask the host for."""
        return hosts(shape, dtype)

    def count_int8(self, context: VaeContext) -> tuple[int, str]:
        """How many layers run in INT8, and of what."""
        return 0, ""


def with_attributes(original: T, **attributes: Any) -> T:
    """A shallow copy, so that the original, which other nodes share, stays as it is."""
    copied = copy.copy(original)
    vars(copied).update(attributes)
    return copied


def expect(module: Any, kind: type, **attributes: Any) -> Any:
    """The module, if it is of just this class, with these settings."""
    if type(module) is not kind:
        raise UnknownLayerError(f"it has a {type(module).__name__} where Thyme knows a {kind.__name__}")
    for name, value in attributes.items():
        if (found := getattr(module, name, None)) != value:
            raise UnknownLayerError(f"a {kind.__name__} has the {name} {found!r}, where Thyme knows {value!r}")
    return module


def channels_last(x: Tensor) -> Tensor:
    """A view of a host's [..., channels, frames, height, width]."""
    return x.movedim(-4, -1)
