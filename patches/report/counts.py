"""Counts a run's blocks and layers by how they ran. The keys are worded to follow a number."""

from collections import Counter

import comfy.utils

from ..hosts.comfy.formats import is_convrot, why_unconvertible
from ..hosts.comfy.lease import Layer
from ..models import uncompiled
from ..replacement import LinearForward, MlpForward, Replacement
from ..settings import NETWORK, Module, Patcher, settings_of
from ..weights.lora import WeightPatches


def block_levels(blocks: list[Module], forwards: list[Replacement]) -> Counter[str]:
    """A block counts at the lowest level that any of its calls took."""
    kept = {forward.module: forward for forward in forwards if not forward.stepped_down}
    return Counter(_level(block, kept) for block in blocks)


def _level(block: Module, kept: dict[Module, Replacement]) -> str:
    if block in kept:
        return "fused"
    parts = ["MLP" if isinstance(kept[part], MlpForward) else "attention" for part in block.children() if part in kept]
    if parts:
        return f"on ComfyUI's forward, with {' and '.join(parts)} streamed"
    return "on ComfyUI's forward, with nothing streamed"


def layer_forms(model: Patcher, forwards: list[Replacement]) -> Counter[str]:
    linears = settings_of(model).linears
    if linears is None:
        return Counter()
    ours = {forward.module for forward in forwards if isinstance(forward, LinearForward) and not forward.stepped_down}
    network = uncompiled(model.model.diffusion_model)
    layers = {name: comfy.utils.get_attr(network, name) for name in linears.layers}
    return Counter(_form(layer, name in linears.exact, layer in ours) for name, layer in layers.items())


def _form(layer: Module, kept_exact: bool, ours: bool) -> str:
    if kept_exact:
        return "exact, by keep_exact"
    if not is_convrot(getattr(layer, "weight", None)):
        return f"not converted: {why_unconvertible(layer) or 'another pack has patched them'}"
    if not ours:
        return "with INT8 weights, on a forward that is not Thyme's"
    if Layer(layer, exact=False).int8_dtype is None:
        return "exact, as the checkpoint asks"
    return "exact, for a weight patch" if _needs_whole_weight(layer) else "INT8"


def _needs_whole_weight(layer: Module) -> bool:
    return any(isinstance(each, WeightPatches) and not each.is_low_rank() for each in layer.weight_function)


def patch_means(model: Patcher, weight_patches: list[WeightPatches]) -> Counter[str]:
    """How LoRAs and other weight patches took effect, for each weight that has any."""
    scheduled = {key for patches in model.hook_patches.values() for key in patches}
    linears = settings_of(model).linears
    exact = {f"{NETWORK}{name}.weight" for name in linears.exact} if linears else set()
    means = dict.fromkeys(sorted({*model.patches, *scheduled}), "applied by ComfyUI, outside Thyme's INT8 layers")
    for patches in weight_patches:
        if not patches.patches:
            means[patches.key] = "scheduled, and off at the end" if patches.key in scheduled else "at strength 0"
        elif patches.is_low_rank() and patches.key not in exact:
            means[patches.key] = "as a 16-bit side branch beside the INT8 weight"
        else:
            means[patches.key] = "added to the dequantised weight, in 16 bits"
    return Counter(means.values())
