"""What a host's linear layer holds, and so what we may do with it."""

from typing import Any

import comfy.ops
from comfy.quant_ops import QuantizedTensor

from ..kernels.linear.operands import GROUP
from .settings import Module


def is_convrot(weight: Any) -> bool:
    """Whether our kernels take this weight's codes as they are."""
    if not isinstance(weight, QuantizedTensor) or weight._layout_cls != "TensorWiseINT8Layout":
        return False
    params = weight._params
    rotated = params.convrot and params.convrot_groupsize == GROUP
    row_major = not params.transposed and not getattr(params, "tiled", False)
    return rotated and row_major and params.scale.numel() == weight.shape[0]


def why_unconvertible(layer: Module) -> str | None:
    if cause := _why_opaque(layer):
        return cause
    if isinstance(layer.weight, QuantizedTensor) and layer.weight.nbytes < layer.weight.numel():
        return "their weights are smaller than INT8 already"
    if layer.in_features % GROUP:
        return f"their input width, {layer.in_features}, is no multiple of {GROUP}"
    return None


def why_unstreamable(layer: Module) -> str | None:
    """Why multiplying by this layer's weight ourselves would be wrong, or slower than calling the layer."""
    if cause := _why_opaque(layer):
        return cause
    if isinstance(layer.weight, QuantizedTensor):
        native = not layer._full_precision_mm and not is_convrot(layer.weight)
    else:
        native = isinstance(layer, comfy.ops.fp8_ops.Linear) and layer.weight.element_size() == 1
    return "ComfyUI has kernels of its own for their format" if native else None


def _why_opaque(layer: Module) -> str | None:
    if type(layer).__module__ != comfy.ops.__name__:
        return "they are another pack's"
    if getattr(layer, "pre_quant_scale", None) is not None:
        return "they rescale their input"
    return None
