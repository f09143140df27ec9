"""Ours for an MLP or an RMS norm that `hosts/parts.py` has found, in a block that is otherwise the host's."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.attention.backend import AttentionBackend
from ...kernels.attention.blocks import HEAD_DIMS
from ...kernels.attention.norm_rope import NormRope
from ..blocks.context import BlockContext
from ..settings import Module
from .replacement import MlpForward, Replacement

_MOST_HEADS = 1 << 18  # a grid's height is limited, and the host may have its tokens in that place


def weight_of(norm: Callable[[Tensor], Tensor], like: Tensor) -> Tensor:
    """An RMS norm gives it for a constant row, however it is stored, patched or offloaded."""
    return norm(like.new_full((1, like.shape[-1]), 64.0))[0]


def eps_of(norm: Module) -> float:
    return torch.finfo(torch.float32).eps if norm.eps is None else norm.eps


class FoundMlpForward(MlpForward):
    reimplements = False  # finding it was the check

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) if x.numel() else x.new_empty(x.shape)  # an expert may get no tokens


class NormForward(Replacement):
    """In one pass. The host's may copy a view of the heads first, or go by way of float32."""

    def __init__(self, module: Module, context: BlockContext, backend: AttentionBackend) -> None:
        super().__init__(module, context)
        self.backend = backend

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling() or x.dtype != self.context.config.dtype or not x.numel():
            return self.host(x)
        weight, eps = self.context.host.plain(weight_of(self.host, x)), eps_of(self.module)
        if x.ndim == 4 and x.shape[2] < _MOST_HEADS and x.shape[3] in HEAD_DIMS:
            return self.backend.apply_norm_rope(x, NormRope(weight, eps))
        return F.rms_norm(x, weight.shape, weight, eps)
