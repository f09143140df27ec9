"""The rotated INT8 linear in plain PyTorch: the kernels' oracle, and the unfused path on any device."""

import torch
from torch import Tensor

from ..cards import Card
from .backend import LinearBackend
from .operands import Int8Weight, Quantized, Residual, Rows, finish
from .rotation import rotate

_SMALLEST_SCALE = 1e-30
_EXACT_TERMS = 1024  # float32 adds this many products of two codes without rounding


def _quantize(x: Tensor) -> Quantized:
    """Rounds the value, the scale and the quotient to x's dtype, as comfy-kitchen does."""
    rotated, dtype = rotate(x), x.dtype
    peaks = rotated.abs().amax(1, keepdim=True)
    scales = (peaks * (1 / 127)).clamp(min=_SMALLEST_SCALE)
    divisors = scales
    if dtype == torch.float16:
        # Where FP16 cannot hold the scale or the values, both move by the same power of two.
        out_of_range = (scales < 2**-17) | (peaks > torch.finfo(dtype).max)
        shift = torch.where(out_of_range, (-scales.log2().floor()).exp2(), 1.0)
        rotated, divisors = rotated * shift, scales * shift
    quotients = rotated.to(dtype) / divisors.to(dtype)
    return quotients.round().clamp(-128, 127).to(torch.int8), scales


class ReferenceLinear(LinearBackend):
    name = "reference"
    plain = True

    def competes(self, card: Card) -> bool:
        return False

    def quantize(self, rows: Rows) -> Quantized:
        if rows.modulation is None and rows.activation != "swiglu":
            return _quantize(rows.dense())
        return _quantize(Rows(rows.x.float(), rows.activation, rows.modulation).dense())  # rounded only once

    def integer_product(self, codes: Tensor, weight_codes: Tensor) -> Tensor:
        total = codes.new_zeros(codes.shape[0], weight_codes.shape[0], dtype=torch.int32)
        for a, b in zip(codes.split(_EXACT_TERMS, 1), weight_codes.split(_EXACT_TERMS, 1), strict=True):
            total += (a.float() @ b.float().T).int()
        return total

    def multiply(self, rows: Rows, weight: Int8Weight, residual: Residual | None, out: Tensor | None) -> Tensor:
        codes, scales = self.quantize_once(rows)
        y = self.integer_product(codes, weight.codes) * scales * weight.scales.T
        if weight.bias is not None:
            y += weight.bias
        if weight.low_rank is not None:
            y += self.multiply(rows, weight.low_rank.down, None, None).float() @ weight.low_rank.up.float().T
        return finish(y.to(rows.x.dtype), residual, out)
