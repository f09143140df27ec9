"""Weights of fewer than 8 bits, and GGUF's. They stay as they are in memory, and are widened to INT8 once a pass."""

from typing import Any

import torch

from ....kernels import linear, requantize
from ....kernels.backend import Call
from ....kernels.linear.operands import GROUP, Int8Weight, Quantized
from ....kernels.notices import notice
from ...settings import Module, Patcher, settings_of
from ...weights.convert import quantized
from .formats import gguf_format, is_gguf, is_packed, plain


def widened_layers(model: Patcher, names: dict[Module, str]) -> set[Module]:
    """Those of these modules that Thyme INT8 Linears asks for."""
    settings = settings_of(model)
    wanted = set(settings.linears.layers) - settings.linears.exact if settings.linears else set()
    layers = {part for part, name in names.items() if name in wanted and is_packed(part)}
    call = Call(model.load_device, model.model.get_dtype_inference(), GROUP)
    if any(map(is_gguf, layers)) and linear.dispatcher.choose(settings.linear_backend, call) is linear.EXACT:
        notice("GGUF weights are not widened to INT8, as no INT8 kernel is faster here than a 16-bit one")
        return {layer for layer in layers if not is_gguf(layer)}
    return layers


def widen_w4a8(weight: Any) -> Quantized:
    """For a QuantizedTensor on the card."""
    params = weight._params
    return requantize.widen_w4a8(weight._qdata, params.scale, params.codebook), params.s_channel


def widen_gguf(layer: Module, device: torch.device, dtype: torch.dtype) -> Int8Weight:
    """Without the LoRAs that ComfyUI-GGUF would add to its weight, but with those on its bias."""
    weight, form = layer.weight, gguf_format(layer)
    bias = None if layer.bias is None else plain(layer.get_weight(layer.bias.to(device), dtype))
    data = plain(weight).to(device, non_blocking=device.type == "cuda")  # second, as the bias's copy waits
    if form in requantize.FORMATS:
        return Int8Weight(*requantize.widen_gguf(data.reshape(layer.out_features, -1), form, layer.in_features), bias)
    bare = type(weight)(data, tensor_type=weight.tensor_type, tensor_shape=weight.tensor_shape)
    return Int8Weight(*quantized(plain(layer.get_weight(bare, torch.float16))), bias)
