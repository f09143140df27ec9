"""WanVideoWrapper's models. Its sampler runs none of the host's hooks, so a patched model gets modules of its own."""

from collections import Counter
from dataclasses import replace
from typing import Any

import comfy.model_management

from ....kernels import notices
from ....kernels.notices import notice
from ...blocks.chunks import ChunkPlanner
from ...blocks.context import BlockContext
from ...guard.guard import Guard
from ...models import linear_names, module_names
from ...settings import KEY, Linears, Module, Patcher, Settings, settings_of
from ...weights.layer_patterns import matching_layers
from .. import trials
from . import parity as probe
from .block import fuse, report_unfused, why_unfusable
from .convert import block_linears, convert_layers
from .layer import Int8Layer
from .lease import WrapperWeightLease
from .mlp import chunk_mlp
from .model_copy import copy_of
from .outer import patch_outer
from .sampling import Sampling
from .self_attention import host_attention, patch_self_attention

_SOURCE = "thyme_source"  # the loader's model, from which each of our nodes starts afresh


def owns(model: Patcher) -> bool:
    return type(model.model).__name__ == "WanVideoModel"


def patch_linears(model: Patcher, keep_exact: str, error_budget: float) -> Patcher:
    every_layer = linear_names(_source_of(model).diffusion_model)
    layers = block_linears(every_layer)
    exact = matching_layers(keep_exact, every_layer, examples=layers)
    linears = Linears(tuple(layers), frozenset(exact), model.model_size())
    return clone_with(model, linears=linears, linear_budget=error_budget)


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


def _patched(source: Module, settings: Settings, model: Patcher) -> Module:
    _check_patchable(source)
    trials.hold_for(model.load_device, source["base_dtype"], settings)
    notices.forget_recent()
    twin = copy_of(source)
    network = twin.diffusion_model
    blocks = [*network.blocks, *getattr(network, "vace_blocks", ())]
    if network.audio_model is not None:
        notice("Ovi's audio model runs WanVideoWrapper's own code")
    names = []
    if settings.linears is not None:
        names = [name for name in settings.linears.layers if name not in settings.linears.exact]
        convert_layers(source, twin, names, model.load_device, model.offload_device)
    run = BlockContext(
        # The wrapper loads its weights later, so what is free now says nothing.
        ChunkPlanner(settings.memory, comfy.model_management.get_total_memory(model.load_device)),
        twin["base_dtype"],
        settings.precision,
        settings.linears is not None,
        settings.attention_backend,
        settings.linear_backend,
        host_attention(blocks[0].self_attn),
        hold=WrapperWeightLease,
    )
    guard, paths = Guard(run, settings, model.load_device), module_names(network)
    runs = {block: guard.run_of(paths[block]) for block in blocks}
    fused = _fuse_blocks(runs) if run.fuses_blocks else 0
    if fused:
        patch_outer(network)
    int8 = sum(_patch_parts(block, own_run) for block, own_run in runs.items())
    levels = Counter({"fused, where a call allows": fused, "on WanVideoWrapper's forward": len(blocks) - fused})
    forms = Counter({"INT8": int8, "not converted": len(names) - int8})
    forms["exact, by keep_exact"] = len(settings.linears.layers) - len(names) if settings.linears else 0
    Sampling(twin, guard, +levels, +forms, notices.recent())
    return twin


def _patch_parts(block: Module, run: BlockContext) -> int:
    """They serve the calls that a fused block passes on, too. Returns how many of its linears are INT8."""
    if run.int8_linears:
        chunk_mlp(block.ffn, run)
    if run.precision is not None:
        patch_self_attention(block.self_attn, run)
    layers = [layer for layer in block.modules() if isinstance(layer, Int8Layer)]
    for layer in layers:
        layer.run = run
    return len(layers)


def _fuse_blocks(runs: dict[Module, BlockContext]) -> int:
    """How many were fused."""
    fusable = []
    for block in runs:
        if cause := why_unfusable(block):
            report_unfused(cause)
        else:
            fusable.append(block)
    if fusable and not probe.agrees(fusable[0], runs[fusable[0]]):
        report_unfused("it no longer computes what Thyme's does")
        return 0
    for block in fusable:
        fuse(block, runs[block])
    return len(fusable)
