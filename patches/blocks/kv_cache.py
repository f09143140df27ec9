"""A causal model's K and V for one layer, kept in the attention backend's own form."""

from typing import Any

import torch

from ...kernels.attention.prepared import PreparedKV


class KVCache(dict[str, Any]):
    """Stands in for the host's dict, whose "end" the sampler rewinds."""

    def __init__(self, shape: tuple[int, int, int, int], device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(end=0)
        self.shape, self.device, self.dtype = shape, device, dtype
        self.capacity = shape[1]
        self.prepared: dict[int, PreparedKV] = {}  # by batch item

    def __missing__(self, key: str) -> torch.Tensor:
        """The 16-bit cache comes to exist only if the host's forward runs."""
        if key not in ("k", "v"):
            raise KeyError(key)
        if self.prepared and self["end"]:
            raise RuntimeError("Another pack began to read causal Wan's cache after Thyme had filled it in 8 bits.")
        self[key] = torch.zeros(self.shape, device=self.device, dtype=self.dtype)
        return self[key]
