"""The one measure of closeness used throughout: cosine similarity hides errors of scale."""

import torch.nn.functional as F
from torch import Tensor


def relative_error(result: Tensor, expected: Tensor) -> float:
    """Relative L2 error."""
    expected = expected.float()
    return ((result.float() - expected).norm() / expected.norm()).item()


def exact_attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None = None, mask: Tensor | None = None, causal: bool = False
) -> Tensor:
    """In float32, on contiguous copies of [batch, tokens, heads, dim]."""
    q, k, v = (x.float().transpose(1, 2).contiguous() for x in (q, k, v))
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    mask = mask.float() if mask is not None and mask.is_floating_point() else mask
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale).transpose(1, 2)
