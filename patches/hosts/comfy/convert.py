"""Makes INT8 layers from a model's 16-bit or FP8 ones: the very modules that ComfyUI makes from an INT8 checkpoint."""

import functools
import json
import weakref
from typing import Any

import comfy.model_management
import comfy.ops
import torch
from comfy.quant_ops import QuantizedTensor
from torch import Tensor

from ....kernels.linear.operands import GROUP, Quantized
from ...settings import Module, Patcher
from ...weights.convert import Converted, convert_all, quantized

_FORMAT = json.dumps({"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": GROUP}).encode()

# By source layer. They last as long as it does, so no change of LoRA or `keep_exact` converts a layer again.
_converted: "weakref.WeakKeyDictionary[Module, Converted]" = weakref.WeakKeyDictionary()
_dynamic_layers: "weakref.WeakKeyDictionary[Module, Module]" = weakref.WeakKeyDictionary()


def convert(model: Patcher, sources: dict[str, Module]) -> dict[str, Converted]:
    """Each source layer's INT8 weight, by its path in the model."""
    sizes = {path: source.weight.numel() for path, source in sources.items() if source not in _converted}
    for path, result in convert_all(sizes, lambda path: _read(model, path, sources[path]), model.offload_device):
        _converted[sources[path]] = result
    return {path: _converted[source] for path, source in sources.items()}


def int8_weight(model: Patcher, path: str, source: Module) -> Quantized:
    """Made afresh and not kept, as a mapped source file may have been overwritten since it was converted."""
    return quantized(_read(model, path, source))


def int8_layer(model: Patcher, path: str, source: Module) -> Module:
    """Not loaded. Dynamic VRAM gives a module its addresses for good, so there it is the same one each time."""
    if source in _dynamic_layers:
        return _dynamic_layers[source]
    state = int8_state(*_converted[source][:2])
    if source.bias is not None:
        state["bias"] = _unpatched(model, path, source, "bias")
    linear = _operations(model.model.get_dtype_inference()).Linear
    layer = linear(source.in_features, source.out_features, source.bias is not None, device=model.offload_device)
    layer.load_state_dict(state, strict=False)
    layer.requires_grad_(False).eval()
    comfy.model_management.archive_model_dtypes(layer)
    if model.is_dynamic():
        _dynamic_layers[source] = layer
    return layer


def int8_state(codes: Tensor, scales: Tensor) -> dict[str, Tensor]:
    """A layer's entries in an INT8 checkpoint, but for its bias."""
    return {"weight": codes, "weight_scale": scales, "comfy_quant": torch.tensor(list(_FORMAT), dtype=torch.uint8)}


def _read(model: Patcher, path: str, source: Module) -> Tensor:
    if comfy.model_management.get_free_memory(model.load_device) < (needed := 8 * source.weight.numel()):
        comfy.model_management.free_memory(needed, model.load_device)
    weight = _unpatched(model, path, source, "weight").to(model.load_device)
    return weight.dequantize() if isinstance(weight, QuantizedTensor) else weight


def _unpatched(model: Patcher, path: str, source: Module, parameter: str) -> Tensor:
    """A clone that is loaded may have merged its LoRAs into the shared layer."""
    backup = model.backup.get(f"{path}.{parameter}")
    return getattr(source, parameter) if backup is None else backup.weight


@functools.cache
def _operations(dtype: torch.dtype) -> Any:
    return comfy.ops.mixed_precision_ops({}, dtype)
