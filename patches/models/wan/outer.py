"""Wan's embedding and head in chunks, and the causal model's cache."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...blocks.chunks import OUTER_ROWS, in_chunks, split
from ...blocks.kv_cache import KVCache
from ...blocks.sublayer import row_of_each_token
from ...settings import Module
from ..replacement import Call, Replacement


class EmbeddingForward(Replacement):
    """A convolution over patches that do not overlap, as the matrix product that it is.

    Its channels lie last, so that the host's transpose yields the residual, where a convolution's would need a copy.
    """

    method = "_conv_forward"
    narrows = (
        True  # to the model's dtype, a chunk at a time: the whole in float32 would be the forward's largest tensor
    )

    def why_unfit(self) -> str | None:
        conv, plain = self.module, ("Conv3d", (0, 0, 0), (1, 1, 1), 1)
        cuts = (type(conv).__name__, conv.padding, conv.dilation, conv.groups) == plain
        return None if cuts and conv.stride == conv.kernel_size else "it does more than cut patches"

    def declines(self, x: Tensor, call: Call) -> str | None:
        return call.get("autopad") and "it is asked to pad"

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None, autopad: None = None) -> Tensor:
        for axis, size in enumerate(weight.shape[2:], 2):
            x = x.unfold(axis, size, size)
        patches = x.movedim(1, 4)
        rows, product = patches.flatten(4).flatten(0, 3), partial(F.linear, weight=weight.flatten(1), bias=bias)
        out = in_chunks(product, rows, len(weight), self.context.config.dtype) if self.narrows else product(rows)
        return out.unflatten(0, patches.shape[:4]).movedim(4, 1)


class HeadForward(Replacement):
    """The host's own code runs on each slice."""

    def forward(self, x: Tensor, e: Tensor) -> Tensor:
        parts = split(x.shape[1], max(OUTER_ROWS // len(x), 1))
        if len(parts) == 1:
            return self.host(x, e)
        frames = row_of_each_token(e.shape[1], x.shape[1], x.device) if e.ndim == 3 else None
        return torch.cat([self.host(x[:, part], e if frames is None else e[:, frames[part]]) for part in parts], 1)


class CacheFactory(Replacement):
    method, makes_cache = "init_kv_caches", True

    def bypassed(self) -> list[Module]:
        return []

    def forward(self, batch_size: int, max_seq_len: int, device: torch.device, dtype: torch.dtype) -> list[Any]:
        shape = (batch_size, max_seq_len, self.module.num_heads, self.module.head_dim)
        # The sampler passes the weights' dtype, which may be FP8.
        return [KVCache(shape, device, self.context.config.dtype) for _ in self.module.blocks]
