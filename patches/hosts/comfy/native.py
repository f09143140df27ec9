"""Weights in a format that the host has kernels for, such as NVFP4 or FP8. They stay in it, and those kernels run."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from comfy.quant_ops import QuantizedTensor, TensorCoreFP8Layout
from torch import Tensor

from ....kernels.linear.operands import CalledWeight
from .private import unless_changed

_NVFP4 = "TensorCoreNVFP4Layout"
_NVFP4_RANGE = 448 * 6  # the largest block scale times the largest code
_SMALLEST_SCALE = 2.0**-60

# By layout, the parameters that may have a row for each output. Block scales are interleaved within 128 rows, which is
# one head, and a weight is only ever split between heads.
_ROW_PARAMETERS = {
    "TensorCoreFP8Layout": (),
    "TensorCoreFP8E4M3Layout": (),
    "TensorCoreFP8E5M2Layout": (),
    "TensorCoreMXFP8Layout": ("scale",),
    _NVFP4: ("block_scale",),
    "TensorWiseINT8Layout": ("scale",),
    "TensorCoreConvRotW4A4Layout": ("scale",),
    "AsymW4A8Int8Layout": ("scale", "s_channel"),
}
_REARRANGEMENTS = ("transposed", "tiled", "mma_packed")


@unless_changed(False, "quantised layers run ComfyUI's own forward")
def is_row_major(weight: Any) -> bool:
    """Whether a quantised weight can be split by its outputs."""
    params = weight._params
    rearranged = any(getattr(params, name, False) for name in _REARRANGEMENTS)
    return weight._layout_cls in _ROW_PARAMETERS and not rearranged and getattr(params, "correction", None) is None


def with_unit_scale(codes: Tensor, dtype: torch.dtype) -> Any:
    """Plain FP8 values, in the form that the host's FP8 kernel takes."""
    scale = torch.ones((), dtype=torch.float32, device=codes.device)
    params = TensorCoreFP8Layout.Params(scale=scale, orig_dtype=dtype, orig_shape=tuple(codes.shape))
    return QuantizedTensor(codes, "TensorCoreFP8Layout", params)


@dataclass(frozen=True)
class NativeWeight(CalledWeight):
    """What the host's forward does once it has cast the weight."""

    weight: Any  # a QuantizedTensor, or a plain one where only `smoothing` sets the layer apart
    bias: Tensor | None
    smoothing: Tensor | None = None  # a factor for each input channel
    quantizes_input: bool = False  # to the weight's layout; other kernels quantise it themselves, or never
    input_scale: Tensor | None = None

    def multiply(self, x: Tensor) -> Tensor:
        x = x.contiguous() if self.smoothing is None else x * self.smoothing
        if self.quantizes_input:
            layout = self.weight._layout_cls
            scale = _power_of_two_scale(x) if self.input_scale is None and layout == _NVFP4 else self.input_scale
            x = QuantizedTensor.from_float(x, layout, scale=scale)
        return F.linear(x, self.weight, self.bias)

    def outputs(self, start: int, stop: int) -> "NativeWeight":
        bias = None if self.bias is None else self.bias[start:stop]
        return replace(self, weight=_rows(self.weight, start, stop), bias=bias)


def _power_of_two_scale(x: Tensor) -> Tensor:
    """The host scales by the input's peak, which differs by chunk. A power of two moves only the blocks' exponents."""
    peak = torch.linalg.vector_norm(x, torch.inf).float()
    return (peak / _NVFP4_RANGE).clamp(min=_SMALLEST_SCALE).log2().ceil().exp2()


def _rows(weight: Any, start: int, stop: int) -> Any:
    if not isinstance(weight, QuantizedTensor):
        return weight[start:stop]
    tensors = {name: getattr(weight._params, name) for name in _ROW_PARAMETERS[weight._layout_cls]}
    parts = {name: tensor[start:stop] for name, tensor in tensors.items() if tensor.numel() > 1}
    params = replace(weight._params, orig_shape=(stop - start, weight.shape[1]), **parts)
    return QuantizedTensor(weight._qdata[start:stop], weight._layout_cls, params)
