"""Makes INT8 layers from a model's 16-bit or FP8 ones: the very modules that the host makes from an INT8 checkpoint."""

import functools
import json
import weakref
from typing import Any

import comfy.model_management
import comfy.ops
import comfy.utils
import torch
from comfy.quant_ops import QuantizedTensor
from torch import Tensor, nn

from ...kernels.linear import quantize_weight
from ...kernels.linear.operands import GROUP
from ..settings import Module, Patcher

FORMAT = json.dumps({"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": GROUP}).encode()

# By source layer. It lasts as long as the source, so no change of LoRA or `keep_exact` converts a layer again.
_int8_layers: "weakref.WeakKeyDictionary[Module, Module]" = weakref.WeakKeyDictionary()


def has_int8_form(source: object) -> bool:
    return isinstance(source, nn.Module) and source in _int8_layers


def int8_layers(model: Patcher, sources: dict[str, Module]) -> dict[str, Module]:
    """The INT8 form of each source layer, by its path in the model."""
    missing = {path: source for path, source in sources.items() if source not in _int8_layers}
    if missing:
        largest = max(source.weight.numel() for source in missing.values())
        comfy.model_management.free_memory(8 * largest, model.load_device)
        progress = comfy.utils.ProgressBar(len(missing))
        for path, source in missing.items():
            comfy.model_management.throw_exception_if_processing_interrupted()
            _int8_layers[source] = _converted(model, path, source)
            progress.update(1)
    return {path: _int8_layers[source] for path, source in sources.items()}


def int8_layer_unkept(model: Patcher, path: str, source: Module) -> Module:
    """The same layer as `int8_layers` gives, without keeping a new one in RAM."""
    if source in _int8_layers:
        return _int8_layers[source]
    comfy.model_management.free_memory(8 * source.weight.numel(), model.load_device)
    return _converted(model, path, source)


def int8_state(codes: Tensor, scales: Tensor) -> dict[str, Tensor]:
    """A layer's entries in an INT8 checkpoint, but for its bias."""
    return {"weight": codes, "weight_scale": scales, "comfy_quant": torch.tensor(list(FORMAT), dtype=torch.uint8)}


def _converted(model: Patcher, path: str, source: Module) -> Module:
    weight = _unpatched(model, path, source, "weight").to(model.load_device)
    if isinstance(weight, QuantizedTensor):
        weight = weight.dequantize()
    # The quantiser rounds to its input's type on the way, and FP16 does so more finely than BF16.
    codes, scales = quantize_weight(weight.to(torch.float16))
    # A copy from the card would fault its fresh pages in one at a time, where zeroing does so on every core.
    kept = torch.zeros_like(codes, device=model.offload_device).copy_(codes)
    state = int8_state(kept, scales.to(model.offload_device))
    if source.bias is not None:
        state["bias"] = _unpatched(model, path, source, "bias")
    linear = _operations(model.model.get_dtype_inference()).Linear
    layer = linear(source.in_features, source.out_features, source.bias is not None, device=model.offload_device)
    layer.load_state_dict(state, strict=False)
    comfy.model_management.archive_model_dtypes(layer)
    return layer.requires_grad_(False).eval()


def _unpatched(model: Patcher, path: str, source: Module, parameter: str) -> Tensor:
    """A clone that is loaded may have merged its LoRAs into the shared layer."""
    backup = model.backup.get(f"{path}.{parameter}")
    return getattr(source, parameter) if backup is None else backup.weight


@functools.cache
def _operations(dtype: torch.dtype) -> Any:
    return comfy.ops.mixed_precision_ops({}, dtype)
