"""The per-channel shifts and gains that make Q, K and V easy to quantise, taken from a sample of tokens.

K is centred, which leaves softmax unchanged, and V is centred, which the output undoes. Q and K are balanced: each
channel's loudness is shared equally between them, which leaves their product unchanged.
"""

import functools

import torch
from torch import Tensor

from ..jit import Variant, launch, launch_op
from ..jit.launcher import Field
from ..tensors import vectorizable
from .backend import SAMPLE_TOKENS, Sample

# Rows of the result, as csrc/attention_layout.cuh numbers them.
K_MEAN, K_GAIN, Q_GAIN, V_MEAN, V_GAIN, HAS_OUTLIER_KEYS, STATISTICS = range(7)
_TAMING_ROUNDS = 3  # several large tokens raise each other's limit


@functools.cache
def variant(dtype: torch.dtype, dim: int) -> Variant:
    return Variant.of("statistics", dtype, 1024, head_dim=dim, most_tokens=SAMPLE_TOKENS)


def measure_fused(sample: Sample) -> Tensor:
    """`measure`, by csrc/statistics.cu."""
    batch, tokens, heads, dim = sample.k.shape
    out = sample.k.new_empty(batch, heads, STATISTICS, dim, dtype=torch.float32)
    if tokens:
        _statistics(sample.k[:, :SAMPLE_TOKENS], sample.v[:, :SAMPLE_TOKENS], sample.q, out)
    return out


@launch_op("out")
def _statistics(k: Tensor, v: Tensor, q: Tensor | None, out: Tensor) -> None:
    batch, _, heads, dim = k.shape
    fields: list[Field] = []
    for x in (k, v, q):
        rows = None if x is None else vectorizable(x)
        fields.extend((None, 0, 0, 0, 0) if rows is None else (rows, *rows.stride()[:3], rows.shape[1]))
    group = 1 if q is None else q.shape[2] // heads
    launch(variant(k.dtype, dim), k.device, (heads, batch), [*fields, group, out])


def measure(sample: Sample) -> Tensor:
    """float32 [batch, key heads, STATISTICS, dim]."""
    batch, tokens, heads, dim = sample.k.shape
    if sample.k.numel() == 0:
        return sample.k.new_zeros(batch, heads, STATISTICS, dim, dtype=torch.float32)
    variance, mean = torch.var_mean(_tamed(torch.stack([sample.k, sample.v]).float()), 2, correction=0)
    k_spread, v_spread = _spread(variance + mean.square() * 2**-20, tokens)
    q_spread: Tensor | float = 1.0
    if sample.q is not None:
        power = sample.q.float().reshape(batch, -1, heads, sample.q.shape[2] // heads, dim).square().mean((1, 3))
        q_spread = _spread(power, sample.q.shape[1])
    k_gain = (q_spread / k_spread).sqrt()
    # Keys come out near unit size, and with scrambled signs, so that the rotation spreads a smooth vector too.
    k_gain = k_gain / (k_gain * k_spread).mean(-1, keepdim=True) * _signs(dim, k_gain.device)
    # A mean that is only the sample's noise would give long FP8 sums a drift, which Hopper's accumulator truncates.
    v_mean = mean[1] * (mean[1].square() * (tokens / 25) > variance[1])
    return torch.stack([mean[0], k_gain, 1 / k_gain, v_mean, 1 / v_spread, torch.zeros_like(v_mean)], 2)


def _tamed(x: Tensor) -> Tensor:
    """Shrinks the rare token that is far larger than the rest, so that it does not speak for them."""
    norms = kept = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    for _ in range(_TAMING_ROUNDS):
        others = kept.sum(-3, keepdim=True) - kept.amax(-3, keepdim=True)  # among a few, the largest would hide itself
        kept = torch.where(others > 0, kept.minimum(3 * others / max(x.shape[-3] - 1, 1)), kept)
    return x * torch.where(norms > kept, kept / norms, 1.0)


def _spread(variance: Tensor, tokens: int) -> Tensor:
    """Each channel's deviation, drawn toward the head's average, and the more so the smaller the sample."""
    average = variance.sqrt().mean(-1, keepdim=True)
    spread = (variance + average.square() * (1 / 16 + 8 / tokens)).sqrt()
    return torch.where(spread > 0, spread, 1.0)


def _signs(dim: int, device: torch.device) -> Tensor:
    return 1 - (torch.arange(dim, device=device).pow(3) % 251 & 2)
