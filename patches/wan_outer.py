"""Wan's embedding and head in chunks, and the causal model's cache. The host's own code runs on each slice."""

from typing import Any

import torch
from torch import Tensor

from .chunks import OUTER_ROWS, split
from .kv_cache import KVCache
from .replacement import OuterForward
from .wan_branches import frame_of_each_token


class EmbeddingForward(OuterForward):
    """Gives the model's dtype, with channels last, so that the host's cast and transpose yield the stream itself."""

    arguments = ("latent",)

    def why_unfit(self) -> str | None:
        by_frame = (self.module.kernel_size[0], self.module.stride[0], self.module.padding[0]) == (1, 1, 0)
        return None if by_frame else "its patches span several frames"

    def forward(self, latent: Tensor) -> Tensor:
        batch, _, frames, height, width = latent.shape
        _, patch_height, patch_width = self.module.stride
        grid = (height // patch_height, width // patch_width)
        out = latent.new_empty(batch, frames, *grid, self.module.out_channels, dtype=self.run.dtype).movedim(4, 1)
        for part in split(frames, max(OUTER_ROWS // (batch * grid[0] * grid[1]), 1)):
            out[:, :, part] = self.host(latent[:, :, part])
        return out


class HeadForward(OuterForward):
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
