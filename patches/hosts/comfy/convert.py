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
from ...weights.convert import converted, with_progress

_FORMAT = json.dumps({"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": GROUP}).encode()

# By source layer. It lasts as long as the source, so no change of LoRA or `keep_exact` converts a layer again.
int8_forms: "weakref.WeakKeyDictionary[Module, Module]" = weakref.WeakKeyDictionary()


def int8_layers(model: Patcher, sources: dict[str, Module]) -> dict[str, Module]:
    """The INT8 form of each source layer, by its path in the model."""
    for path in with_progress([path for path, source in sources.items() if source not in int8_forms]):
        source = sources[path]
        state = int8_state(*int8_weight(model, path, source))
        if source.bias is not None:
            state["bias"] = _unpatched(model, path, source, "bias")
        linear = _operations(model.model.get_dtype_inference()).Linear
        layer = linear(source.in_features, source.out_features, source.bias is not None, device=model.offload_device)
        layer.load_state_dict(state, strict=False)
        comfy.model_management.archive_model_dtypes(layer)
        int8_forms[source] = layer.requires_grad_(False).eval()
    return {path: int8_forms[source] for path, source in sources.items()}


def int8_weight(model: Patcher, path: str, source: Module) -> Quantized:
    if source in int8_forms:
        return int8_forms[source].weight._qdata, int8_forms[source].weight._params.scale
    comfy.model_management.free_memory(8 * source.weight.numel(), model.load_device)
    weight = _unpatched(model, path, source, "weight").to(model.load_device)
    return converted(weight.dequantize() if isinstance(weight, QuantizedTensor) else weight, model.offload_device)


def int8_state(codes: Tensor, scales: Tensor) -> dict[str, Tensor]:
    """A layer's entries in an INT8 checkpoint, but for its bias."""
    return {"weight": codes, "weight_scale": scales, "comfy_quant": torch.tensor(list(_FORMAT), dtype=torch.uint8)}


def _unpatched(model: Patcher, path: str, source: Module, parameter: str) -> Tensor:
    """A clone that is loaded may have merged its LoRAs into the shared layer."""
    backup = model.backup.get(f"{path}.{parameter}")
    return getattr(source, parameter) if backup is None else backup.weight


@functools.cache
def _operations(dtype: torch.dtype) -> Any:
    return comfy.ops.mixed_precision_ops({}, dtype)
