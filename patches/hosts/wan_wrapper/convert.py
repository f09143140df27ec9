"""Puts INT8 layers in a twin, from the wrapper's checkpoint or, once it has merged LoRAs, from its loaded weights."""

import re
import weakref
from collections.abc import Iterable

import comfy.model_management
import comfy.utils
import torch
from torch import Tensor, nn

from ....kernels.linear import quantize_weight
from ....kernels.linear.operands import GROUP
from ....kernels.notices import notice
from ...settings import Module
from .layer import CARRIER, int8_layer
from .model_copy import placeholder

_BLOCK_LINEAR = re.compile(r"(vace_)?blocks\.\d+\.((self|cross)_attn\.([qkvo]|[kv]_img)|ffn\.[02])")

# By the loader's model and the layer's name, so that no change of a setting or an unmerged LoRA converts again.
_converted: "weakref.WeakKeyDictionary[Module, dict[str, tuple[nn.Parameter, nn.Parameter]]]" = (
    weakref.WeakKeyDictionary()
)


def block_linears(names: Iterable[str]) -> list[str]:
    return [name for name in names if _BLOCK_LINEAR.fullmatch(name)]


def convert_layers(
    source: Module, twin: Module, names: list[str], device: torch.device, offload_device: torch.device
) -> None:
    network, checkpoint = twin.diffusion_model, twin["sd"]
    converted = _converted.setdefault(source, {})
    progress = comfy.utils.ProgressBar(len(names))
    for name in names:
        comfy.model_management.throw_exception_if_processing_interrupted()
        progress.update(1)
        layer = network.get_submodule(name)
        weight = layer.weight if checkpoint is None else checkpoint[f"{name}.weight"]
        # Some of the wrapper's layers declare a wrong `in_features`.
        if cause := _why_not(twin, weight.shape[1]):
            notice(f"linears run WanVideoWrapper's own code: {cause}")
            continue
        if name not in converted:
            scale = None if checkpoint is None else checkpoint.get(f"{name}.scale_weight")
            codes, scales = quantize_weight(_in_fp16(weight, scale, device))
            converted[name] = _stored(codes.view(CARRIER), offload_device), _stored(scales, offload_device)
        codes, scales = converted[name]
        if checkpoint is not None:
            # The sampler keeps a tensor's type only if its name has no ".weight" in it.
            checkpoint.update({f"{name}.codes": codes.data, f"{name}.scales": scales.data})
            del checkpoint[f"{name}.weight"]
            codes, scales = placeholder(codes), placeholder(scales)
        network.set_submodule(name, int8_layer(twin, layer, codes, scales, device))


def _why_not(model: Module, width: int) -> str | None:
    if model["gguf_reader"] is not None:
        return "GGUF weights stay as small as they are"
    if width % GROUP:
        return f"an input width of {width} is no multiple of {GROUP}"
    return None


def _in_fp16(weight: Tensor, scale: Tensor | None, device: torch.device) -> Tensor:
    """The quantiser rounds to its input's type on the way, and FP16 does so more finely than BF16."""
    if weight.device != torch.device("cpu"):
        notice("WanVideoWrapper keeps its own weights on the card too. Set its loader's load_device to offload_device")
    weight = weight.detach().to(device)
    return (weight if scale is None else weight.float() * scale.to(device)).to(torch.float16)


def _stored(tensor: Tensor, device: torch.device) -> nn.Parameter:
    return nn.Parameter(tensor.to(device), requires_grad=False)
