"""PyTorch's own attention, which takes every call."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .backend import AttentionBackend, with_positive_scale


class ExactAttention(AttentionBackend):
    name = "exact"
    plain = True

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float, precision: str) -> Tensor:
        return self.attend_masked(q, k, v, scale, None, False)

    def attend_masked(self, q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor | None, causal: bool) -> Tensor:
        if mask is not None:
            mask = mask[(None,) * (4 - mask.ndim)]
            mask = mask if mask.dtype == torch.bool else mask.to(q.dtype)
            if causal:
                later = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool, device=q.device).triu(1)
                mask, causal = torch.where(later, False if mask.dtype == torch.bool else -torch.inf, mask), False
            mask = mask.expand(-1, -1, -1, k.shape[1]).contiguous()
        q, scale = with_positive_scale(q, scale)
        # With grouped heads or widely strided views, PyTorch's fused kernels decline or overflow.
        repeats = q.shape[2] // k.shape[2]
        if repeats > 1:
            k, v = (x.repeat_interleave(repeats, 2) for x in (k, v))
        q, k, v = (_dense(x).transpose(1, 2) for x in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale).transpose(1, 2)


def _dense(x: Tensor) -> Tensor:
    packed = x.is_contiguous() or x.transpose(1, 2).is_contiguous()
    aligned = torch.compiler.is_compiling() or x.data_ptr() % 16 == 0
    return x if packed and aligned else x.clone(memory_format=torch.contiguous_format)
