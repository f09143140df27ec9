"""What a host's linear layer holds, and so what we may do with it."""

from typing import Any

import comfy.ops
import torch
from comfy.quant_ops import QuantizedTensor

from ....kernels.linear.operands import GROUP
from ....kernels.requantize import RUN
from ...settings import Module
from ...weights.convert import why_width_stays
from .native import is_row_major
from .private import unless_changed


@unless_changed(False, "INT8 layers run ComfyUI's own forward")
def is_convrot(weight: Any) -> bool:
    """Whether our kernels take this weight's codes as they are."""
    if not isinstance(weight, QuantizedTensor) or weight._layout_cls != "TensorWiseINT8Layout":
        return False
    params = weight._params
    rotated = weight._qdata.dtype == torch.int8 and params.convrot and params.convrot_groupsize == GROUP
    return rotated and is_row_major(weight) and params.scale.numel() == weight.shape[0]


@unless_changed(False, "W4A8 layers run on ComfyUI's own kernel")
def is_w4a8(weight: Any) -> bool:
    """Whether it is 4-bit codes that our kernel widens to ConvRot's. The same layout has other sizes of code too."""
    if not isinstance(weight, QuantizedTensor) or weight._layout_cls != "AsymW4A8Int8Layout":
        return False
    params = weight._params
    fits = params.convrot_groupsize == GROUP and params.group_size % RUN == 0 and is_row_major(weight)
    return fits and 2 * weight._qdata.shape[1] == weight.shape[1]


def is_rotated(layer: Module) -> bool:
    """Whether its weight is one of those two. The host must merge no patch into it."""
    weight = getattr(layer, "weight", None)
    return is_convrot(weight) or is_w4a8(weight)


def gguf_format(layer: Module) -> str | None:
    """The name of the block format that ComfyUI-GGUF keeps its weight in, if it is in one."""
    name = getattr(getattr(layer.weight, "tensor_type", None), "name", None) if is_gguf(layer) else None
    return None if name in ("F32", "F16", "BF16") else name


def is_packed(layer: Module) -> bool:
    """Whether its weight can stay as small as it is, and be widened to INT8 for each pass."""
    if gguf_format(layer):
        return why_width_stays(layer.in_features) is None
    return is_w4a8(getattr(layer, "weight", None)) and not _is_another_packs(layer)


def is_gguf(layer: Module) -> bool:
    """Whether it is one of ComfyUI-GGUF's modules, whose own `cast_bias_weight` dequantises it and adds its LoRAs."""
    return hasattr(type(layer), "is_ggml_quantized") and hasattr(type(layer), "cast_bias_weight")


def plain(value: Any) -> Any:
    """Without ComfyUI-GGUF's tensor class, which spreads to every result and breaks `clone` and `new_empty`."""
    if type(value).__name__ == "GGMLTensor" and not torch.compiler.is_compiling():
        return value.as_subclass(torch.Tensor)
    return value


@unless_changed(True, "quantised layers run ComfyUI's own forward")
def has_host_kernel(layer: Module) -> bool:
    """Whether the host multiplies by this layer's weight on this card without dequantising it."""
    if isinstance(layer.weight, QuantizedTensor):
        return not (layer._full_precision_mm or getattr(layer, "comfy_force_cast_weights", False))
    return isinstance(layer, comfy.ops.fp8_ops.Linear) and layer.weight.dtype == torch.float8_e4m3fn


def is_traceable(layer: Module, widened: bool) -> bool:
    """Whether torch.compile can follow how we multiply by it. It stops at a tensor class's own parameters."""
    if _is_another_packs(layer):
        return False
    return widened or is_convrot(layer.weight) or not has_host_kernel(layer)


def why_unconvertible(layer: Module) -> str | None:
    if is_gguf(layer):
        return "their weights stay in GGUF"
    if _is_another_packs(layer):
        return "they are another pack's"
    if isinstance(layer.weight, QuantizedTensor) and layer.weight.nbytes < layer.weight.numel():
        return "their weights are smaller than INT8 already"
    if getattr(layer, "pre_quant_scale", None) is not None:
        return "they rescale their input"
    return why_width_stays(layer.in_features)


def why_unstreamable(layer: Module) -> str | None:
    """Why multiplying by this layer's weight ourselves would be wrong, or slower than calling the layer."""
    if is_gguf(layer):
        return None
    if _is_another_packs(layer):
        return "they are another pack's"
    if isinstance(layer.weight, QuantizedTensor) and has_host_kernel(layer) and not is_row_major(layer.weight):
        return "Thyme does not know how their format is laid out"
    return None


def _is_another_packs(layer: Module) -> bool:
    return type(layer).__module__ != comfy.ops.__name__
