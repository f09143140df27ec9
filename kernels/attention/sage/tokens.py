"""Q and K as SageAttention 2 reads them: INT8 codes in NHD, and scales [batch, heads, groups of tokens]."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...jit import kernel_op
from ...tensors import ceil_div
from .. import norm_rope_kernel
from ..backend import sample_positions
from ..norm_rope import NormRope
from ..peer import normed
from . import installed
from .launching import NHD, obstacle, on_default_stream, reachable

_SMALLEST_PEAK = 1e-7  # as in Sage's quantiser


def sampled_mean(k: Tensor, norm_rope: NormRope) -> Tensor:
    """[batch, heads, dim], after the norm and RoPE."""
    chosen = sample_positions(k.shape[1])
    rope, mean_square = (None if x is None else x[:, chosen] for x in (norm_rope.rope, norm_rope.mean_square))
    sample_norm_rope = NormRope(norm_rope.weight, norm_rope.eps, rope, norm_rope.split_half, mean_square)
    return normed(k[:, chosen], sample_norm_rope).mean(1).contiguous()


def quantize(
    x: Tensor, norm_rope: NormRope, group: int, padded_to: int, mean: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """After the norm and RoPE. Keys come with a `mean`, and their `group` is `padded_to`."""
    if norm_rope_kernel.usable(x):
        return norm_rope_kernel.sage_quantize(x, norm_rope, group, padded_to, mean)
    batch, tokens, heads, _ = x.shape
    codes = x.new_empty(x.shape, dtype=torch.int8)
    scales = x.new_empty(batch, heads, ceil_div(tokens, padded_to) * padded_to // group, dtype=torch.float32)
    _sage_tokens(norm_rope.apply(x), mean, codes, scales, group, padded_to)
    return codes, scales


def encode(x: Tensor, group: int, padded_to: int) -> tuple[Tensor, Tensor]:
    """Sage's quantiser in plain PyTorch, for a float32 x."""
    groups = F.pad(x, (0, 0, 0, 0, 0, -x.shape[1] % padded_to)).unflatten(1, (-1, group))
    scales = groups.abs().amax((2, 4), keepdim=True).clamp(min=_SMALLEST_PEAK) / 127
    codes = (groups / scales).round_().to(torch.int8).flatten(1, 2)
    return codes[:, : x.shape[1]], scales[:, :, 0, :, 0].mT


def decode(codes: Tensor, scales: Tensor, group: int) -> Tensor:
    return codes * scales.repeat_interleave(group, 2).mT[:, : codes.shape[1], :, None]


@kernel_op("codes", "scales")
def _sage_tokens(x: Tensor, mean: Tensor | None, codes: Tensor, scales: Tensor, group: int, padded_to: int) -> None:
    if obstacle(x):
        centred = x.float() if mean is None else x.float() - mean[:, None]
        for target, result in zip((codes, scales), encode(centred, group, padded_to), strict=True):
            target.copy_(result)
        return
    x = reachable(x)
    with on_default_stream(x):
        if mean is None:
            installed.kernel("_fused", "quant_per_warp_int8_cuda")(x, codes, scales, padded_to, group, NHD)
        else:
            installed.kernel("_fused", "quant_per_block_int8_fuse_sub_mean_cuda")(x, mean, codes, scales, group, NHD)
