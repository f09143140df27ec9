"""WanVideoWrapper's models. Its sampler runs none of the host's hooks, so a patched model gets modules of its own."""

import comfy.model_management

from ...blocks.chunks import ChunkPlanner
from ...blocks.context import Config
from ...settings import Module, Patcher, settings_of
from .. import trials
from .convert import convert_layers
from .family import Wrapper, WrapperWan
from .model_copy import copy_of
from .sampling import Sampling

FAMILY = WrapperWan()
_SOURCE = "thyme_source"  # the loader's model, from which each of our nodes starts afresh


def owns(model: Patcher) -> bool:
    return type(model.model).__name__ == "WanVideoModel"


def source_of(model: Patcher) -> Module:
    return model.get_attachment(_SOURCE) or model.model


def hook(clone: Patcher) -> None:
    source, settings, device = source_of(clone), settings_of(clone), clone.load_device
    clone.set_attachments(_SOURCE, source)
    if settings.precision is None and settings.linears is None:
        return
    _check_patchable(source)
    trials.hold_for(device, source["base_dtype"], settings, requantizes=True)  # a later node may add adapters
    clone.model = copy_of(source)
    names = [name for name in settings.linears.layers if name not in settings.linears.exact] if settings.linears else []
    notes = convert_layers(source, clone.model, names, device, clone.offload_device)
    if clone.model.diffusion_model.audio_model is not None:
        notes.append("Ovi's audio model runs WanVideoWrapper's own code")
    # The wrapper loads its weights later, so what is free now says nothing.
    chunks = ChunkPlanner(settings.memory, comfy.model_management.get_total_memory(device))
    Sampling(clone.model, FAMILY, Config(settings, Wrapper(source), device, source["base_dtype"], chunks), notes)


def _check_patchable(source: Module) -> None:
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
