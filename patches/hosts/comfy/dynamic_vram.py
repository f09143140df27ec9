"""Shortcuts through dynamic VRAM's state on a module. Without them, the host's own cast does the same, more slowly."""

from contextlib import ExitStack
from typing import Any

import comfy.model_prefetch
import torch
from comfy_aimdo import model_vbar
from torch import Tensor

from ...settings import Module
from .private import unless_changed

States = list[dict[str, Any]]


def states_of(group: Module) -> States:
    return [vars(part) for part in group.modules() if is_dynamic(part)]


def is_dynamic(module: Module) -> bool:
    return "_v" in vars(module)


def was_resident(module: Module) -> bool:
    """Whether dynamic VRAM had room for its weight when it was last cast."""
    return is_dynamic(module) and vars(module).get("_v_signature") is not None


@unless_changed(None, "offloaded weights are fetched one by one")
def prefetch(group: Module, states: States, device: torch.device, scope: ExitStack) -> None:
    """Fetches a group into one buffer, if a weight was last found off the card and the host is not fetching it."""
    # A block-swapping pack may have moved the weight itself to the card, and then the host's cast uses it as it is.
    if any(
        each["_v_signature"] is None and "_prefetch" not in each and each["_parameters"]["weight"].is_cpu
        for each in states
    ):
        queue = comfy.model_prefetch.make_prefetch_queue([group], device, {"prefetch_dynamic_vbars": True})
        comfy.model_prefetch.prefetch_queue_pop(queue, device, group)
        scope.callback(comfy.model_prefetch.prefetch_queue_pop, queue, device, None)


@unless_changed(None, "weights on the card go through ComfyUI's own cast")
def pin_resident(
    module: Module, device: torch.device, dtypes: tuple[Any, Any], scope: ExitStack
) -> tuple[Any, Tensor | None] | None:
    """The weight and bias, if on the card in these dtypes. The host's cast takes a quarter of a short block's time."""
    state = vars(module)
    fetched = state.get("_prefetch")  # by the host, which then pins it too
    if "_v" not in state or state["_v_signature"] is None or (fetched and not fetched["resident"]):
        return None
    weight, bias = state["_v_weight"], state["_v_bias"]
    if module.weight_function or module.bias_function or weight.device != device:
        return None
    if weight.dtype != dtypes[0] or (bias is not None and bias.dtype != dtypes[1]):
        return None
    if fetched:
        return weight, bias
    signature = model_vbar.vbar_fault(state["_v"])
    if signature is not None:
        scope.callback(model_vbar.vbar_unpin, state["_v"])
    return (weight, bias) if model_vbar.vbar_signature_compare(signature, state["_v_signature"]) else None
