"""LoRAs and other weight patches on an INT8 layer. None of them is ever rounded into the codes."""

from collections import Counter
from typing import Any

import comfy.lora
import torch
import torch.nn.functional as F
from comfy.weight_adapter import LoRAAdapter
from torch import Tensor

from ...kernels import linear
from ...kernels.linear.operands import LowRank
from ...kernels.notices import notice
from ..settings import NETWORK, Module, Patcher, settings_of

Patch = tuple[Any, ...]  # the host's (strength, adapter, the weight's own strength, offset, function)


class WeightPatches:
    """One layer's patches, as a weight function of the host's: whoever casts the weight gets it dequantised and
    patched. While sampling, our forwards go around it if `side_branch` stands for all of it."""

    def __init__(self, key: str, layer: Module, patches: list[Patch]) -> None:
        self.key, self.shape = key, (layer.out_features, layer.in_features)
        self.constant = self.patches = _effective(patches)
        self.side_branch: LowRank | None = None
        self._tried: dict[int, tuple[Patch, bool]] = {}
        self._placement: tuple[torch.device, torch.dtype] | None = None

    def __call__(self, weight: Tensor) -> Tensor:
        original = {self.key: [(weight, None)]}
        return comfy.lora.calculate_weight(self.patches, weight.clone(), self.key, weight.dtype, original)

    def schedule(self, hook_patches: list[Patch]) -> None:
        """Adds the patches of the hooks that are now active, in place of the last ones."""
        if hook_patches or len(self.patches) > len(self.constant):
            self.patches = self.constant + _effective(hook_patches)
            if self._placement is not None:
                self.place(*self._placement)

    def place(self, device: torch.device, dtype: torch.dtype) -> None:
        self._placement, self.side_branch = (device, dtype), None
        self.constant, self.patches = (
            [each for each in some if self._fits(each, device)] for some in (self.constant, self.patches)
        )
        factors = [_factors(patch, self.shape, device) for patch in self.patches if _is_low_rank(patch, self.shape)]
        if len(factors) < len(self.patches):
            notice("layers with a weight patch that is no plain LoRA run in 16 bits, so that it keeps its effect")
        elif factors:
            downs, ups = zip(*factors, strict=True)
            self.side_branch = linear.low_rank(torch.cat(downs).to(torch.float16), torch.cat(ups, 1).to(dtype))

    def _fits(self, patch: Patch, device: torch.device) -> bool:
        """The host logs a patch for another width, and leaves the weight as it is. Here it does so once."""
        if patch[0] == 0 or _is_low_rank(patch, self.shape):
            return True
        if id(patch[1]) not in self._tried:
            weight = torch.full(self.shape, 2.0**-10, device=device)
            patched = comfy.lora.calculate_weight(
                [patch], weight.clone(), self.key, weight.dtype, {self.key: [(weight, None)]}
            )
            self._tried[id(patch[1])] = patch, not torch.equal(patched, weight)
        return self._tried[id(patch[1])][1]

    def is_low_rank(self) -> bool:
        """Whether a side branch stands for all of its patches."""
        return all(_is_low_rank(patch, self.shape) for patch in self.patches)

    def is_ignored(self) -> bool:
        return not self.patches and not all(fits for _, fits in self._tried.values())

    def release(self) -> None:
        self._placement = self.side_branch = None


def patches_on(network: Module) -> list[WeightPatches]:
    functions = (function for module in network.modules() for function in vars(module).get("weight_function", ()))
    return [function for function in functions if isinstance(function, WeightPatches)]


def how_applied(model: Patcher, weight_patches: list[WeightPatches]) -> Counter[str]:
    """Counts the weights that have LoRAs or other patches, by how these took effect."""
    scheduled = {key for patches in model.hook_patches.values() for key in patches}
    linears = settings_of(model).linears
    exact = {f"{NETWORK}{name}.weight" for name in linears.exact} if linears else set()
    means = dict.fromkeys(sorted({*model.patches, *scheduled}), "applied by ComfyUI, outside Thyme's INT8 layers")
    for patches in weight_patches:
        if patches.is_ignored():
            means[patches.key] = "ignored, as by ComfyUI: they do not fit the layer"
        elif not patches.patches:
            means[patches.key] = "scheduled, and off at the end" if patches.key in scheduled else "at strength 0"
        elif patches.is_low_rank() and patches.key not in exact:
            means[patches.key] = "as a 16-bit side branch beside the INT8 weight"
        else:
            means[patches.key] = "added to the dequantised weight, in 16 bits"
    return Counter(means.values())


def side_branch_bytes(patches: list[Patch]) -> int:
    """At most what these patches hold on the card while sampling."""
    adapters = [patch[1] for patch in patches if isinstance(patch[1], LoRAAdapter)]
    return sum(2 * (adapter.weights[0].numel() + adapter.weights[1].numel()) for adapter in adapters)


def _effective(patches: list[Patch]) -> list[Patch]:
    return [patch for patch in patches if not (patch[0] == 0 and patch[2] == 1 and isinstance(patch[1], LoRAAdapter))]


def _is_low_rank(patch: Patch, shape: tuple[int, int]) -> bool:
    _, adapter, own_strength, offset, function = patch
    if type(adapter) is not LoRAAdapter or own_strength != 1 or function is not None:
        return False
    up, down, _alpha, *extras = adapter.weights
    axis, _, outputs = offset or (0, 0, shape[0])
    fits = axis == 0 and down.shape[1:] == shape[1:] and up.shape == (outputs, down.shape[0])
    return fits and all(extra is None for extra in extras)


def _factors(patch: Patch, shape: tuple[int, int], device: torch.device) -> tuple[Tensor, Tensor]:
    strength, adapter, _, offset, _ = patch
    up, down, alpha, *_ = adapter.weights
    if alpha is not None:
        strength = strength * alpha / down.shape[0]
    before = offset[1] if offset else 0
    return down.to(device).float(), F.pad(up.to(device).float() * strength, (0, 0, before, shape[0] - before - len(up)))
