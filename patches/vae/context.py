"""What holds while a VAE encodes or decodes once."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from ...kernels import convolution
from ...kernels.convolution.backend import ConvolutionBackend
from ..blocks.host import Host
from ..settings import Module

T = TypeVar("T")


def unchanged(x: Tensor) -> Tensor:
    return x


@dataclass
class VaeContext:
    host: Host
    device: torch.device
    dtype: torch.dtype
    backend: str
    free_bytes: Callable[[], int]  # on the card
    ram_bytes: int  # that frames may take between passes
    progress: Callable[[float], None] = lambda share: None
    convert_pixels: Callable[[Tensor], Tensor] = unchanged  # between the host's range and the network's
    fast: bool = False
    calibrating: bool = False  # whether `steps` are being measured
    steps: dict[Module, Tensor] = field(default_factory=dict)  # of each convolution's INT8 input
    loaded: dict[object, Any] = field(default_factory=dict)

    def convolution(self, layer: Module, fast: bool) -> ConvolutionBackend:
        call = convolution.call_of(self.device, self.dtype, layer.in_channels, layer.out_channels, fast)
        return convolution.dispatcher.choose(self.backend, call)

    def once(self, module: Module, make: Callable[[], T]) -> T:
        """It stays until `loaded` is cleared."""
        if module not in self.loaded:
            self.loaded[module] = make()
        return self.loaded[module]

    def load(self, module: Module, prepare: Callable[[Tensor, Tensor], T]) -> T:
        """What `prepare` makes of the module's bias, and of its weight, which it must copy."""

        def make() -> T:
            with self.host.lessor()(torch.empty(0, device=self.device, dtype=self.dtype)) as lease:
                weight, bias = lease.norm(module)
                return prepare(weight, weight.new_zeros(len(weight)) if bias is None else bias.clone())

        return self.once(module, make)
