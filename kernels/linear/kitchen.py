"""comfy-kitchen's ConvRot linear.

Its quantiser rounds each row's scale to the input's dtype, and FP16 cannot hold a quiet row's scale or a loud row's
rotated values. So rows reach it as BF16, whatever the output's dtype.
"""

import torch
from torch import Tensor

from ..backend import HALF_DTYPES, Support
from ..cards import Card
from ..kitchen import CURE, aligned, kitchen_fault, on_device_of
from .backend import CODES, LinearBackend
from .operands import GROUP, Int8Weight, Quantized, Residual, Rows, finish

MOST_ELEMENTS = 2**30  # of one call's input or output: not all of its kernels have 64-bit offsets
_HALF_SCALES = 2**-17, torch.finfo(torch.float16).max / 127.001  # the scales that work in FP16
_DTYPE_CODES = {torch.float16: 1, torch.bfloat16: 2}


class KitchenLinear(LinearBackend):
    name = "kitchen"
    support = Support(("cuda", "hip", "xpu"), range(75, 1000), HALF_DTYPES, features=(CODES,))
    packages, cure = ("comfy_kitchen",), CURE

    def unavailable(self, card: Card) -> str | None:
        return super().unavailable(card) or kitchen_fault(card)

    def quantize(self, rows: Rows) -> Quantized:
        x = rows.dense()
        if x.shape[0] == 0:
            return x.new_empty(x.shape, dtype=torch.int8), x.new_empty(0, 1, dtype=torch.float32)
        codes, scales = _quantize(x)
        if x.dtype == torch.float16:
            # The other rows stay in FP16, because their codes are our kernel's oracle.
            held = (scales >= _HALF_SCALES[0]) & (scales <= _HALF_SCALES[1])
            wide_codes, wide_scales = _quantize(x.bfloat16())
            return codes.where(held, wide_codes), scales.where(held, wide_scales)
        return codes, scales

    def multiply(self, rows: Rows, weight: Int8Weight, residual: Residual | None, out: Tensor | None) -> Tensor:
        x = rows.x if rows.modulation is None else rows.dense()
        return finish(_linear(x.bfloat16(), rows.activation, weight, x.dtype), residual, out)


def _quantize(x: Tensor) -> Quantized:
    with on_device_of(x):
        return torch.ops.comfy_kitchen.quantize_int8_convrot_weight(aligned(x.contiguous()), GROUP)


def _linear(x: Tensor, activation: str | None, weight: Int8Weight, dtype: torch.dtype) -> Tensor:
    outputs = weight.codes.shape[0]
    at_once = MOST_ELEMENTS // max(outputs, x.shape[1])
    if x.shape[0] == 0 or outputs == 0:
        return x.new_empty(x.shape[0], outputs, dtype=dtype)
    if x.shape[0] > at_once:
        return torch.cat([_linear(part, activation, weight, dtype) for part in x.split(at_once)])
    operands = [aligned(operand.contiguous()) for operand in (x, weight.codes, weight.scales.flatten())]
    bias = None if weight.bias is None else aligned(weight.bias)
    with on_device_of(x):
        y = torch.ops.comfy_kitchen.int8_linear(*operands, bias, _DTYPE_CODES[dtype], True, GROUP, activation)
    if weight.low_rank is not None:
        y.addmm_(_linear(x, activation, weight.low_rank.down, dtype), weight.low_rank.up.T)
    return y
