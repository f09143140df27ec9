"""Holds several of the host's weights on the card for all the chunks of a pass, so that each crosses the bus once."""

from typing import Any

import comfy.model_management
import comfy.model_prefetch
import comfy.ops
import torch
from comfy.quant_ops import QUANT_ALGOS, QuantizedTensor
from torch import Tensor
from torch.nn import Parameter

from ....kernels.linear.operands import DenseWeight, Int8Weight, Weight
from ....kernels.notices import notice
from ...blocks.host import Norm, WeightLease
from ...settings import Module
from ...weights.lora import patches_of
from . import dynamic_vram
from .formats import has_host_kernel, is_convrot, is_gguf, plain
from .native import NativeWeight, is_row_major, with_unit_scale
from .packed import widen_gguf, widen_w4a8

_IN_16_BITS = "INT8 linears whose weights ComfyUI or another pack changes as they are fetched run in 16 bits"


class Layer:
    """A linear of ComfyUI's. An exact one has unquantised activations, and its weight dequantised if need be."""

    def __init__(self, module: Module, exact: bool, widened: bool = False) -> None:
        self.module, self.widened = module, widened
        self.smooths = getattr(module, "pre_quant_scale", None) is not None
        rotated = widened or is_convrot(module.weight)
        self.is_int8 = rotated and not (exact or self.smooths or getattr(module, "_full_precision_mm_config", False))
        self.native = not (exact or rotated) and has_host_kernel(module)
        self.gguf, self.dtype = widened and is_gguf(module), module.weight.dtype


class ComfyLease(WeightLease):
    """The host casts offloaded weights into two buffers in turn, so a third cast overwrites the first. Dynamic VRAM can
    fetch a whole group into one buffer, during the pass before. Any other weight that arrives in a buffer is copied.
    Ask for each weight once: the host patches a fetched weight in place, every time that it is cast.
    """

    def __init__(self, group: Module | None, states: dynamic_vram.States, like: Tensor) -> None:
        super().__init__(like)
        if states:
            dynamic_vram.prefetch(group, states, self.device, self)

    def norm(self, module: Module) -> Norm:
        """One that is on the card and unpatched needs only its type changed, without the host's slow cast."""
        ordinary = type(module.weight) is Parameter and module.weight.device == self.device
        if not ordinary or module.weight_function or module.bias_function:
            return self._cast(module, self.dtype)
        return super().norm(module)

    def linear(self, layer: Layer) -> Weight:
        module = layer.module
        if layer.is_int8:
            return self._gguf(module) if layer.gguf else self._int8(layer)
        # The host too multiplies in 16 bits while it patches a weight as it casts it.
        if layer.native and not (module.weight_function or module.bias_function):
            return self._native(module)
        dense = self._dense(*self._cast(module, self.dtype))
        return NativeWeight(dense.weight, dense.bias, self._smoothing(module)) if layer.smooths else dense

    def _gguf(self, module: Module) -> Weight:
        patches = patches_of(module)
        if patches is None and module.weight.patches:  # the host has loaded the model again, in mid-run
            notice(_IN_16_BITS)
            return self._dense(*self._cast(module, self.dtype))
        weight = widen_gguf(module, self.device, self.dtype)
        return weight if patches is None else patches.onto(weight)

    def _int8(self, layer: Layer) -> Weight:
        module = layer.module
        functions, patches = module.weight_function, patches_of(module)
        if patches is None or len(functions) > 1:
            patches = None
            weight, bias = self._cast(module, layer.dtype, requantize=True)
        else:
            module.weight_function = []
            try:
                weight, bias = self._cast(module, layer.dtype, requantize=True)
            finally:
                module.weight_function = functions
        if not (isinstance(weight, QuantizedTensor) and is_row_major(weight)):
            notice(_IN_16_BITS)
            dense = self._dense(weight, bias)
            return dense if patches is None else DenseWeight(patches(dense.weight), bias)
        codes, scales = widen_w4a8(weight) if layer.widened else (weight._qdata, weight._params.scale)
        if scales.dtype != torch.float32 or scales.ndim != 2:  # the host takes them as a file has them
            scales = scales.float().view(-1, 1)
        int8 = Int8Weight(codes, scales, bias)
        return int8 if patches is None else patches.onto(int8)

    def _native(self, module: Module) -> Weight:
        weight, bias = self._cast(module, module.weight.dtype, requantize=True)
        if not isinstance(module.weight, QuantizedTensor):
            return NativeWeight(with_unit_scale(weight, self.dtype), bias, quantizes_input=True)
        if not (isinstance(weight, QuantizedTensor) and is_row_major(weight)):
            notice("linears whose weights ComfyUI rearranges on the card run in 16 bits")
            return NativeWeight(self._dense(weight, bias).weight, bias, self._smoothing(module))
        quantizes_input = QUANT_ALGOS[module.quant_format].get("quantize_input", True)
        input_scale = self._parameter(module, "input_scale", None)
        return NativeWeight(weight.to(self.dtype), bias, self._smoothing(module), quantizes_input, input_scale)

    def _smoothing(self, module: Module) -> Tensor | None:
        return self._parameter(module, "pre_quant_scale", self.dtype)

    def _parameter(self, module: Module, name: str, dtype: torch.dtype | None) -> Tensor | None:
        parameter = getattr(module, name, None)
        return None if parameter is None else comfy.model_management.cast_to_device(parameter, self.device, dtype)

    def _dense(self, weight: Tensor, bias: Tensor | None) -> DenseWeight:
        weight = weight.dequantize() if isinstance(weight, QuantizedTensor) else weight
        return DenseWeight(weight.to(self.dtype), bias)

    def _cast(self, module: Module, dtype: Any, requantize: bool = False) -> tuple[Any, Tensor | None]:
        traced = torch.compiler.is_compiling()
        if not traced and (resident := dynamic_vram.pin_resident(module, self.device, (dtype, self.dtype), self)):
            return resident
        if is_gguf(module) and module.is_ggml_quantized():
            weight, bias = module.cast_bias_weight(dtype=dtype, device=self.device, bias_dtype=self.dtype)
            return plain(weight), plain(bias)
        weight, bias, transfer = comfy.ops.cast_bias_weight(
            module,
            dtype=dtype,
            device=self.device,
            bias_dtype=self.dtype,
            offloadable=True,
            compute_dtype=self.dtype,
            want_requant=requantize,
        )
        weight, bias = plain(weight), plain(bias)
        if transfer[0] is None:  # no offload stream, so no shared buffer
            self.callback(comfy.ops.uncast_bias_weight, module, weight, bias, transfer)
            return weight, bias
        copies = weight.clone(), None if bias is None else bias.clone()
        comfy.ops.uncast_bias_weight(module, weight, bias, transfer)
        return copies
