"""WanVideoWrapper's models. Its sampler runs none of the host's hooks, so a patched model gets modules of its own."""

from dataclasses import replace
from typing import Any

import comfy.model_management

from ...kernels.notices import notice
from ..chunks import Budget
from ..families import linear_names
from ..layer_patterns import matching_layers
from ..settings import KEY, Linears, Module, Patcher, Settings, settings_of
from .convert import block_linears, convert_layers
from .mlp import chunk_mlp
from .self_attention import patch_self_attention
from .twin import twin_of

_SOURCE = "thyme_source"  # the loader's model, from which each of our nodes starts afresh


def owns(model: Patcher) -> bool:
    return type(model.model).__name__ == "WanVideoModel"


def patch_linears(model: Patcher, keep_exact: str) -> Patcher:
    every_layer = linear_names(_source_of(model).diffusion_model)
    layers = block_linears(every_layer)
    exact = matching_layers(keep_exact, every_layer, examples=layers)
    return clone_with(model, linears=Linears(tuple(layers), frozenset(exact), model.model_size()))


def clone_with(model: Patcher, **changes: Any) -> Patcher:
    source, settings = _source_of(model), replace(settings_of(model), **changes)
    clone = model.clone()
    clone.set_attachments(KEY, settings)
    clone.set_attachments(_SOURCE, source)
    if settings.precision is not None or settings.linears is not None:
        clone.model = _patched(source, settings, model)
    return clone


def _source_of(model: Patcher) -> Module:
    return model.get_attachment(_SOURCE) or model.model


def _patched(source: Module, settings: Settings, model: Patcher) -> Module:
    if source["control_lora"]:
        raise ValueError(
            "Thyme cannot patch a WanVideoWrapper model that has a control LoRA, as its sampler merges and unmerges "
            "that in the middle of a run. Remove Thyme's nodes from this model, or use ComfyUI's own Wan loader."
        )
    if source["auto_cpu_offload"]:
        raise ValueError(
            "Thyme cannot patch a WanVideoWrapper model under its VRAM Management node, which moves only its own "
            "layers. Use its Block Swap node instead."
        )
    twin = twin_of(source)
    network = twin.diffusion_model
    blocks = [*network.blocks, *getattr(network, "vace_blocks", ())]
    if network.audio_model is not None:
        notice("Ovi's audio model runs WanVideoWrapper's own code")
    if settings.linears is not None:
        names = [name for name in settings.linears.layers if name not in settings.linears.exact]
        convert_layers(source, twin, names, settings.linear_backend, model.load_device, model.offload_device)
        # The wrapper loads its weights later, so what is free now says nothing.
        budget = Budget(settings.memory, comfy.model_management.get_total_memory(model.load_device))
        for block in blocks:
            chunk_mlp(block.ffn, budget)
    if settings.precision is not None:
        for block in blocks:
            patch_self_attention(block.self_attn, settings.attention_backend, settings.precision)
    return twin
