"""Keeps each INT8 layer's LoRAs and other adapters where its weight is: on the card, or off it."""

import contextlib
from typing import NamedTuple

import comfy.model_management
import comfy.utils
import torch

from ....kernels.linear.rotation import rotation
from ...plan import Plan
from ...settings import NETWORK, Module, Patcher, settings_of
from ...weights.lora import WeightPatches, bytes_on_card, patches_in
from ...weights.patch_kinds import is_additive, split
from . import dynamic_vram
from .formats import is_gguf, is_packed
from .private import showing

# Bytes at a pass's fullest, for each element of the largest weight.
_WIDENING, _ADDING, _PATCHING = 3, 9, 13


class Needs(NamedTuple):
    """The bytes on the card that the host does not know of."""

    adapters: int  # between passes
    one_pass: int


def needs(model: Patcher) -> Needs:
    """Where the card cannot hold the whole model, it gets the same share of the adapters as of the weights."""
    linears, adapters, one_pass = settings_of(model).linears, 0, 0
    for name in set(linears.layers) - linears.exact if linears else ():
        layer, patches = comfy.utils.get_attr(model.model, NETWORK + name), model.patches.get(_key(name), [])
        shape = getattr(layer, "out_features", 0), getattr(layer, "in_features", 0)
        adapters += bytes_on_card(patches, shape)
        to_merge, _ = split(patches, shape)
        merging = bool(to_merge) * (_ADDING if all(map(is_additive, to_merge)) else _PATCHING)
        one_pass = max(one_pass, (merging or _WIDENING * is_packed(layer)) * shape[0] * shape[1])
    share = min(1.0, _room(model) / (model.model_size() + adapters)) if adapters else 0.0
    return Needs(int(share * adapters), one_pass)


def _room(model: Patcher) -> int:
    """With every model unloaded. What dynamic VRAM holds counts as free already."""
    loaded = (each for each in comfy.model_management.loaded_models() if each and each.load_device == model.load_device)
    return model.get_free_memory(model.load_device) + sum(
        each.loaded_size() for each in loaded if not each.is_dynamic()
    )


class Adapters(contextlib.ExitStack):
    """For one sampling run."""

    def __init__(self, model: Patcher, plan: Plan) -> None:
        super().__init__()
        self.model, self.plan = model, plan
        self.all: list[WeightPatches] = []
        self._placed: dict[Module, WeightPatches] = {}
        self._sizes: dict[Module, int] = {}
        self._budget, self._predictions = 0, 0

    def place(self) -> None:
        try:
            self._place()
        except BaseException:  # such as a full card, before there is a run to end
            self.close()
            raise

    def _place(self) -> None:
        config, model = self.plan.config, self.model
        for dtype in (torch.float16, torch.float32):  # merging and widening keep these, so no block may make them
            rotation(config.device, dtype)
        in_int8 = {layer: name for name, layer in self.plan.layers.items() if self._runs_in_int8(layer)}
        for layer, name in in_int8.items():
            if is_gguf(layer) and (patches := model.patches.get(_key(name))):
                # That pack's own cast, which other code may call, adds its copy of them and ignores this.
                self.enter_context(showing(layer, weight_function=[WeightPatches(_key(name), layer, patches)]))
        for layer in self.plan.network.modules():
            for each in patches_in(layer):
                each.drop_misfits(config.device)
                self.all.append(each)
                self._placed |= {layer: each} if layer in in_int8 else {}
        if self._placed:
            self._budget = needs(model).adapters
            self._sizes = {layer: bytes_on_card(each.constant, each.shape) for layer, each in self._placed.items()}
            for each, on_card in self._wanted_on_card():
                self.callback(each.release)
                each.place(config.device, config.dtype, on_card)

    def follow_layers(self) -> None:
        """Before each prediction, and so outside the forward, in which nothing may be allocated to last."""
        if self._predictions:
            moves = [(each, on_card) for each, on_card in self._wanted_on_card() if on_card != each.on_card]
            for each, on_card in sorted(moves, key=lambda move: move[1]):
                each.move(on_card)
        self._predictions += 1

    def _runs_in_int8(self, layer: Module) -> bool:
        return self.plan.config.host.why_not_int8(layer) is None

    def _wanted_on_card(self) -> list[tuple[WeightPatches, bool]]:
        left, wanted = self._budget, []
        for layer, each in self._placed.items():
            on_card = self._sizes[layer] <= left and self._is_on_card(layer)
            left -= self._sizes[layer] * on_card
            wanted.append((each, on_card))
        return wanted

    def _is_on_card(self, layer: Module) -> bool:
        """Dynamic VRAM brings a weight when it is first used, so until then any may be."""
        if layer.weight.device == self.plan.config.device:
            return True
        return dynamic_vram.was_resident(layer) if self._predictions else dynamic_vram.is_dynamic(layer)


def _key(name: str) -> str:
    return f"{NETWORK}{name}.weight"
