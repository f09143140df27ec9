"""V as SageAttention 2 reads it, with a float32 scale [batch, heads, dim] for each channel.

FP16 codes are NHD. FP8 codes are [batch, dim, heads, padded tokens], shuffled within each 16 tokens.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...jit import kernel_op
from ...tensors import ceil_div
from . import installed
from .archs import Loop
from .launching import NHD, obstacle, on_default_stream, reachable

FP8 = torch.float8_e4m3fn
SMALLEST_SCALE = 2.0**-100
_FP16_PEAK = 1024.0  # far from both ends of its range
_TRANSPOSED_BLOCK = 64  # Sage's V quantiser pads to a multiple of this many tokens


def empty(v: Tensor, loop: Loop) -> tuple[Tensor, Tensor]:
    """Codes and scales with no tokens yet."""
    batch, _, heads, dim = v.shape
    scales = v.new_full((batch, heads, dim), SMALLEST_SCALE, dtype=torch.float32)
    if loop.fp8_peak is None:
        return v.new_empty(batch, 0, heads, dim, dtype=torch.float16), scales
    return v.new_empty(batch, dim, heads, 0, dtype=FP8), scales


def quantize(v: Tensor, loop: Loop) -> tuple[Tensor, Tensor]:
    codes, scales = empty(v, loop)
    if loop.fp8_peak is None:
        scales = _covering(scales, v, _FP16_PEAK)
        return _scaled(v, scales), scales
    codes = codes.new_empty(*codes.shape[:3], ceil_div(v.shape[1], loop.key_block) * loop.key_block)
    _sage_values(v, codes, scales, loop.fp8_peak)
    return codes, scales


def with_room(codes: Tensor, tokens: int) -> Tensor:
    missing = tokens - _by_token(codes).shape[1]
    if missing <= 0:
        return codes
    padding = (0, missing) if codes.dtype == FP8 else (0, 0, 0, 0, 0, missing)
    return F.pad(_movable(codes), padding).view(codes.dtype)


def write(codes: Tensor, scales: Tensor, v: Tensor, start: int, fp8_peak: float | None) -> None:
    """In place. A louder v widens the scales by powers of two, which moves the older codes without rounding them."""
    wider = _covering(scales, v, fp8_peak or _FP16_PEAK)
    by_token = _by_token(codes)
    by_token.copy_(by_token.half().mul_((scales / wider)[:, None]))
    scales.copy_(wider)
    _movable(by_token)[:, _slots(codes, start, start + v.shape[1])] = _movable(_scaled(v, wider).to(codes.dtype))


def decode(codes: Tensor, length: int) -> Tensor:
    """The first codes, as NHD and not yet scaled."""
    return _movable(_by_token(codes))[:, _slots(codes, 0, length)].view(codes.dtype)


def _covering(scales: Tensor, v: Tensor, peak: float) -> Tensor:
    needed = torch.linalg.vector_norm(v, torch.inf, 1).double() / peak
    return (scales * (needed / scales).log2().ceil().clamp(min=0).exp2()).float()


def _scaled(v: Tensor, scales: Tensor) -> Tensor:
    return torch.div(v, scales[:, None], out=v.new_empty(v.shape, dtype=torch.float16))


def _by_token(codes: Tensor) -> Tensor:
    return codes.transpose(1, 3) if codes.dtype == FP8 else codes


def _movable(codes: Tensor) -> Tensor:
    """Not every PyTorch pads or indexes FP8."""
    return codes.view(torch.uint8) if codes.dtype == FP8 else codes


def _slots(codes: Tensor, start: int, stop: int) -> Tensor | slice:
    if codes.dtype != FP8:
        return slice(start, stop)
    tokens = torch.arange(start, stop, device=codes.device)
    return (tokens & ~14) | (tokens & 6) << 1 | (tokens & 8) >> 2


@kernel_op("codes", "scales")
def _sage_values(v: Tensor, codes: Tensor, scales: Tensor, peak: float) -> None:
    if obstacle(v):
        _movable(codes).zero_()
        write(codes, scales, v, 0, peak)
        return
    v, tokens = reachable(v), v.shape[1]
    padded = ceil_div(tokens, _TRANSPOSED_BLOCK) * _TRANSPOSED_BLOCK
    transposed = v.new_empty(*codes.shape[:3], padded)
    unpadded = codes if padded == codes.shape[3] else torch.empty_like(transposed, dtype=FP8)
    with on_default_stream(v):
        installed.kernel("_fused", "transpose_pad_permute_cuda")(v, transposed, NHD)
        installed.kernel("_fused", "scale_fuse_quant_cuda")(transposed, unpadded, scales, tokens, peak, NHD)
    # Sage turns a channel of zeros into NaN. One pass, eight codes at a time, clears those and moves the rest.
    words = codes.view(torch.int64)
    torch.mul(unpadded.view(torch.int64), (scales >= SMALLEST_SCALE).mT[..., None], out=words[..., : padded // 8])
    words[..., padded // 8 :] = 0
    scales.clamp_(min=SMALLEST_SCALE)
