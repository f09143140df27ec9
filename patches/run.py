"""What the forwards of one sampling run share."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..kernels import attention, linear
from ..kernels.attention.backend import AttentionBackend
from ..kernels.linear.operands import Rows, Weight
from .chunks import Budget
from .formats import plain
from .settings import Module
from .weights import Held, Layer


@dataclass
class Run:
    budget: Budget
    dtype: torch.dtype
    precision: str | None  # None without the attention patch
    int8_linears: bool
    attention_backend: str
    linear_backend: str
    host_attention: Callable[..., Tensor]
    exact_layers: frozenset[Module] = frozenset()
    # Whether only the host's own loop stands between the blocks, so that no other pack can have kept the stream.
    private_stream: bool = False
    hold: type[Held] = Held  # how this host's weights are read

    @property
    def fuses_blocks(self) -> bool:
        return self.int8_linears and self.precision is not None

    def layer(self, module: Module) -> Layer:
        return Layer(module, module in self.exact_layers)

    def attention(self, like: Tensor, head_size: int) -> AttentionBackend:
        assert self.precision is not None
        return attention.choose(self.attention_backend, like.device, like.dtype, head_size, self.precision)

    def project(self, rows: Rows, weight: Weight, out: Tensor | None = None) -> Tensor:
        return plain(linear.apply(rows, weight, out=out, backend=self.linear_backend))
