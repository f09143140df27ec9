"""Wan's embedding and head in chunks, and the causal model's cache."""

from typing import Any

import torch
from torch import Tensor

from ...blocks.chunks import OUTER_ROWS, split
from ...blocks.embedding import embed, only_cuts_patches
from ...blocks.kv_cache import KVCache
from ...replacement import OuterForward
from .body import frame_of_each_token


class EmbeddingForward(OuterForward):
    """Gets the weights that the host has cast, and gives the model's dtype, so that its result is the stream itself."""

    method = "_conv_forward"
    arguments = ("latent", "weight", "bias", "autopad")

    def why_unfit(self) -> str | None:
        return None if only_cuts_patches(self.module) else "it does more than cut patches"

    def declines(self, latent: Tensor, weight: Tensor, bias: Tensor | None, autopad: str | None = None) -> str | None:
        return autopad and "it is asked to pad"

    def forward(self, latent: Tensor, weight: Tensor, bias: Tensor | None, autopad: None = None) -> Tensor:
        return embed(latent, weight, bias, self.run.dtype)


class HeadForward(OuterForward):
    """The host's own code runs on each slice."""

    arguments = ("x", "e")

    def forward(self, x: Tensor, e: Tensor) -> Tensor:
        parts = split(x.shape[1], max(OUTER_ROWS // len(x), 1))
        if len(parts) == 1:
            return self.host(x, e)
        frames = frame_of_each_token(e.shape[1], x.shape[1], x.device) if e.ndim == 3 else None
        return torch.cat([self.host(x[:, part], e if frames is None else e[:, frames[part]]) for part in parts], 1)


class CacheFactory(OuterForward):
    method = "init_kv_caches"
    arguments = ("batch_size", "max_seq_len", "device", "dtype")

    def forward(self, batch_size: int, max_seq_len: int, device: torch.device, dtype: torch.dtype) -> list[Any]:
        shape = (batch_size, max_seq_len, self.module.num_heads, self.module.head_dim)
        # The sampler passes the weights' dtype, which may be FP8.
        return [KVCache(shape, device, self.run.dtype) for _ in self.module.blocks]
