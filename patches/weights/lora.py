"""LoRAs and other weight patches on an INT8 layer. None of them is ever rounded into the codes that are kept."""

from collections import Counter

import comfy.lora
import torch
from torch import Tensor

from ...kernels import linear, requantize
from ...kernels.linear.operands import Int8Weight
from ..settings import Module, Patcher
from . import side_branch
from .patch_kinds import Patch, Shape, is_additive, is_low_rank, is_off, map_tensors, needs_float32, split, tensors_in
from .side_branch import SideBranch


class WeightPatches:
    """One layer's patches, as a weight function of the host's: whoever casts the weight gets it dequantised and
    patched. While sampling, our forwards go around it, and have `onto` add them to the INT8 weight."""

    def __init__(self, key: str, layer: Module, patches: list[Patch]) -> None:
        self.key, self.shape = key, (layer.out_features, layer.in_features)
        self.constant = self.patches = _effective(patches)
        self.placement: tuple[torch.device, torch.dtype] | None = None
        self.on_card = False
        self._branch: SideBranch | None = None
        self._to_merge: list[Patch] = []
        self._additive = True
        self._tried: dict[int, tuple[Patch, bool]] = {}

    def __call__(self, weight: Tensor) -> Tensor:
        return self._patched(self.patches, weight)

    def onto(self, weight: Int8Weight) -> Int8Weight:
        """For one pass. Plain LoRAs run beside the weight, and anything else is merged into a copy of it."""
        if self._to_merge:
            weight = Int8Weight(*self._merged(weight.codes, weight.scales), weight.bias)
        return weight if self._branch is None else weight.beside(self._branch.for_pass())

    def schedule(self, hook_patches: list[Patch]) -> None:
        """Adds the patches of the hooks that are now active, in place of the last ones."""
        if hook_patches or len(self.patches) > len(self.constant):
            self.patches = self.constant + _effective(hook_patches)
            if self.placement is not None:
                self.place(*self.placement, self.on_card)

    def drop_misfits(self, device: torch.device) -> None:
        self.constant, self.patches = (
            [each for each in some if self._fits(each, device)] for some in (self.constant, self.patches)
        )

    def place(self, device: torch.device, dtype: torch.dtype, on_card: bool) -> None:
        self.release()
        self.drop_misfits(device)
        to_merge, loras = split(self.patches, self.shape)
        self._branch = SideBranch(loras, self.shape, device, dtype) if loras else None
        self._additive = all(map(is_additive, to_merge))
        self.placement = device, dtype
        self.move(on_card)

    def move(self, on_card: bool) -> None:
        """Off the card, they cross the bus once a pass, as their weight does."""
        assert self.placement is not None
        device, self.on_card, (to_merge, _) = self.placement[0], on_card, split(self.patches, self.shape)
        self._to_merge = map_tensors(lambda x: x.to(device), to_merge) if on_card else to_merge
        if self._branch is not None:
            self._branch.move(on_card)

    def release(self) -> None:
        if self._branch is not None:
            self._branch.unpin()
        self.placement, self._branch, self._to_merge = None, None, []

    def tensors_in_use(self) -> list[Tensor]:
        """All that `onto` reads."""
        return tensors_in(self._to_merge) + (self._branch.tensors() if self._branch else [])

    def is_ignored(self) -> bool:
        return not self.patches and not all(fits for _, fits in self._tried.values())

    def _merged(self, codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        """In FP16, as the host patches. A difference is kept apart, or the weight would swallow a small one."""
        if self._additive:
            zeros = torch.zeros_like(codes, dtype=torch.float16)
            difference = comfy.lora.calculate_weight(self._to_merge, zeros, self.key, zeros.dtype)
            return requantize.merge(difference, (codes, scales))
        return requantize.merge(self._patched(self._to_merge, linear.dequantize_weight(codes, scales, torch.float16)))

    def _patched(self, patches: list[Patch], weight: Tensor) -> Tensor:
        dtype, original = torch.float32 if any(map(needs_float32, patches)) else weight.dtype, [(weight, None)]
        patched = comfy.lora.calculate_weight(
            patches, weight.to(dtype, copy=True), self.key, dtype, {self.key: original}
        )
        return patched.to(weight.dtype)

    def _fits(self, patch: Patch, device: torch.device) -> bool:
        """The host logs a patch for another width, and leaves the weight as it is. Here it does so once."""
        if patch[0] == 0 or is_low_rank(patch, self.shape):
            return True
        if id(patch[1]) not in self._tried:
            # No larger than a pass's copies: the host's adapters take a full card for a misfit too.
            value = 0.0 if is_additive(patch) else 2.0**-10
            weight = torch.full((), value, dtype=torch.float16, device=device).expand(self.shape)
            self._tried[id(patch[1])] = patch, not torch.equal(self._patched([patch], weight), weight)
        return self._tried[id(patch[1])][1]


def patches_in(module: Module) -> list[WeightPatches]:
    return [function for function in vars(module).get("weight_function", ()) if isinstance(function, WeightPatches)]


def patches_on(network: Module) -> list[WeightPatches]:
    return [patches for module in network.modules() for patches in patches_in(module)]


def patches_of(layer: Module) -> WeightPatches | None:
    """Its own, if they are ready for `onto`."""
    first = layer.weight_function[0] if layer.weight_function else None
    return first if isinstance(first, WeightPatches) and first.placement is not None else None


def how_applied(model: Patcher, weight_patches: list[WeightPatches]) -> Counter[str]:
    """Counts the weights that have LoRAs or other patches, by how these took effect."""
    scheduled = {key for patches in model.hook_patches.values() for key in patches}
    means = dict.fromkeys(sorted({*model.patches, *scheduled}), "applied by ComfyUI, outside Thyme's INT8 layers")
    for patches in weight_patches:
        if patches.is_ignored():
            means[patches.key] = "ignored, as by ComfyUI: they do not fit the layer"
        elif not patches.patches:
            means[patches.key] = "scheduled, and off at the end" if patches.key in scheduled else "at strength 0"
        elif patches.placement is None:
            means[patches.key] = "added to the dequantised weight, in 16 bits"
        elif split(patches.patches, patches.shape)[0]:
            means[patches.key] = "merged into a copy of the INT8 weight, once a pass"
        else:
            means[patches.key] = "as a 16-bit side branch beside the INT8 weight"
    return Counter(means.values())


def bytes_on_card(patches: list[Patch], shape: Shape) -> int:
    """At most what a layer's patches hold there between passes."""
    to_merge, loras = split(_effective(patches), shape)
    return sum(x.nbytes for x in tensors_in(to_merge)) + side_branch.most_bytes(loras, shape)


def _effective(patches: list[Patch]) -> list[Patch]:
    return [patch for patch in patches if not is_off(patch)]
