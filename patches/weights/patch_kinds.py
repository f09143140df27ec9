"""What the host's weight patches are: LoRAs and the other adapters, differences, and merged models."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from comfy.weight_adapter import LoHaAdapter, LoKrAdapter, LoRAAdapter, WeightAdapterBase
from torch import Tensor

Patch = tuple[Any, ...]  # the host's (strength, adapter, the weight's own strength, offset, function)
Shape = tuple[int, int]  # a layer's outputs and inputs

# Where each keeps DoRA's magnitudes, and anything else that makes its change depend on the weight.
_NOT_ADDITIVE_FROM = {LoRAAdapter: 4, LoHaAdapter: 7, LoKrAdapter: 8}


def is_additive(patch: Patch) -> bool:
    """Whether it adds something that does not depend on the weight, and so may be taken out of its turn."""
    _, value, own_strength, _, function = patch
    if own_strength != 1 or function is not None:
        return False
    if type(value) in _NOT_ADDITIVE_FROM:
        return all(each is None for each in value.weights[_NOT_ADDITIVE_FROM[type(value)] :])
    if isinstance(value, tuple) and len(value) == 2:
        return value[0] == "diff" and len(value[1]) == 1
    return isinstance(value, list | tuple)  # another model's weight


def needs_float32(patch: Patch) -> bool:
    """The host's OFT fails in 16 bits, and then only logs that it has left the weight alone. Others may too."""
    return isinstance(patch[1], WeightAdapterBase) and type(patch[1]) not in _NOT_ADDITIVE_FROM


def is_off(patch: Patch) -> bool:
    return patch[0] == 0 and patch[2] == 1 and (isinstance(patch[1], WeightAdapterBase) or is_additive(patch))


def is_low_rank(patch: Patch, shape: Shape) -> bool:
    """Whether it is a plain LoRA that fits."""
    _, adapter, _, offset, _ = patch
    if type(adapter) is not LoRAAdapter or not is_additive(patch):
        return False
    up, down, _alpha, middle, *_ = adapter.weights
    axis, _, outputs = offset or (0, 0, shape[0])
    return middle is None and axis == 0 and down.shape[1:] == shape[1:] and up.shape == (outputs, down.shape[0])


def split(patches: list[Patch], shape: Shape) -> tuple[list[Patch], list[Patch]]:
    """Those to merge into the weight, and the LoRAs that can run beside it. A DoRA rescales all that came before it."""
    last = max((at for at, patch in enumerate(patches) if not is_additive(patch)), default=-1)
    beside = [at > last and is_low_rank(patch, shape) for at, patch in enumerate(patches)]
    pairs = list(zip(patches, beside, strict=True))
    return [patch for patch, apart in pairs if not apart], [patch for patch, apart in pairs if apart]


def factors(patch: Patch, shape: Shape, device: torch.device) -> tuple[Tensor, Tensor]:
    """A plain LoRA's down and up in float32, with its strength, and for all of the layer's outputs."""
    strength, adapter, _, offset, _ = patch
    up, down, alpha, *_ = adapter.weights
    if alpha is not None:
        strength = strength * alpha / down.shape[0]
    before = offset[1] if offset else 0
    return down.to(device).float(), F.pad(up.to(device).float() * strength, (0, 0, before, shape[0] - before - len(up)))


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """A copy of patches, or of any part of one, with each tensor replaced."""
    if isinstance(value, Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)(map_tensors(function, each) for each in value)
    if isinstance(value, WeightAdapterBase):
        value = copy.copy(value)
        value.weights = map_tensors(function, value.weights)
    return value


def tensors_in(patches: list[Patch]) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, patches)
    return found
