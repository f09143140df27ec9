"""Puts INT8 layers in a model copy, from the wrapper's checkpoint or, once it has merged LoRAs, its loaded weights."""

import weakref

import torch
from torch import Tensor, nn

from ....kernels.notices import notice
from ...settings import Module
from ...weights.convert import convert_all, why_width_stays
from .layer import CARRIER, int8_layer
from .model_copy import placeholder

# By the loader's model and the layer's name, so that no change of a setting or an unmerged LoRA converts again.
_converted: "weakref.WeakKeyDictionary[Module, dict[str, tuple[nn.Parameter, nn.Parameter]]]" = (
    weakref.WeakKeyDictionary()
)


def convert_layers(
    source: Module, model: Module, names: list[str], device: torch.device, offload_device: torch.device
) -> list[str]:
    """Returns what the user must be told."""
    network, checkpoint = model.diffusion_model, model["sd"]
    kept, weights, notes = _converted.setdefault(source, {}), {}, []
    for name in names:
        weight = network.get_submodule(name).weight if checkpoint is None else checkpoint[f"{name}.weight"]
        # Some of the wrapper's layers declare a wrong `in_features`.
        if (
            cause := "GGUF weights stay as small as they are"
            if model["gguf_reader"]
            else why_width_stays(weight.shape[1])
        ):
            notes.append(f"linears run WanVideoWrapper's own code: {cause}")
        else:
            weights[name] = weight

    def read(name: str) -> Tensor:
        return _unscaled(weights[name], checkpoint and checkpoint.get(f"{name}.scale_weight"), device)

    sizes = {name: weight.numel() for name, weight in weights.items() if name not in kept}
    for name, (codes, scales, _) in convert_all(sizes, read, offload_device):
        kept[name] = nn.Parameter(codes.view(CARRIER), False), nn.Parameter(scales, False)
    for name in weights:
        layer, (codes, scales) = network.get_submodule(name), kept[name]
        if checkpoint is not None:
            # The sampler keeps a tensor's type only if its name has no ".weight" in it.
            checkpoint.update({f"{name}.codes": codes.data, f"{name}.scales": scales.data})
            del checkpoint[f"{name}.weight"]
            codes, scales = placeholder(codes), placeholder(scales)
        network.set_submodule(name, int8_layer(model, layer, codes, scales, device))
    return notes


def _unscaled(weight: Tensor, scale: Tensor | None, device: torch.device) -> Tensor:
    if weight.device != torch.device("cpu"):
        notice("WanVideoWrapper keeps its own weights on the card too. Set its loader's load_device to offload_device")
    weight = weight.detach().to(device)
    return weight if scale is None else weight.float() * scale.to(device)
