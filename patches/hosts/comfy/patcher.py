"""Extends a ModelPatcher so that it loads INT8 layers in place of the source's, and merges no patch into them.

The layers go into the module tree that all clones share, so other packs' patches on its blocks keep working.
"""

import contextlib
import functools
import uuid
from typing import Any

import comfy.utils
import torch
from comfy.model_management import module_size
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import CallbacksMP

from ....kernels.notices import notice
from ...settings import KEY, NETWORK, Linears, Module, Patcher, settings_of
from ...weights.convert import Converted
from ...weights.lora import WeightPatches, patches_on
from ..foreign import Inspector
from . import convert
from .formats import is_packed, is_rotated, why_unconvertible
from .host import Comfy, patches_applied
from .loaded_layers import CLAIM, LoadedLayers, Slot, layers_in_place, withdraw_layers
from .private import showing


def extend(model: Patcher) -> None:
    # A clone without dynamic VRAM is made as a plain ModelPatcher.
    model.callbacks.setdefault(CallbacksMP.ON_CLONE, {})[KEY] = [lambda _, clone: extend(clone)]
    if not isinstance(model, Int8Loading):
        model.__class__ = _extended(model.__class__)


@functools.cache
def _extended(patcher: type) -> type:
    return type(patcher.__name__, (Int8Loading, patcher), {})


def _saved(source: Module, weight: Converted) -> int:
    bias = 0 if source.bias is None else source.bias.nbytes
    return module_size(source) - bias - weight.codes.nbytes - weight.scales.nbytes


class Int8Loading(ModelPatcher):
    _weight_patches: tuple[uuid.UUID | None, dict[str, WeightPatches]] = (None, {})
    _applying_hooks = False
    _sized_for: list[str] | None = None
    mapped: frozenset[str] = frozenset()  # the converted weights that lie in a file
    remarks: tuple[str, ...] = ()
    size: int

    @property
    def linears(self) -> Linears:
        linears = settings_of(self).linears
        assert linears is not None
        return linears

    def convert_layers(self) -> dict[str, Slot]:
        """Converts what is not converted yet: everything, for a clone that has loaded a model of its own."""
        slots, inspector = {}, Inspector(Comfy.packages)
        with layers_in_place(self, ours=False):
            with patches_applied(self):
                for path in (NETWORK + name for name in self.linears.layers if name not in self.linears.exact):
                    source = comfy.utils.get_attr(self.model, path)
                    if is_rotated(source) or is_packed(source):
                        continue
                    if cause := self._why_it_stays(path, source, inspector):
                        notice(f"some linears are not converted to INT8: {cause}")
                    else:
                        slots[path] = Slot(comfy.utils.get_attr(self.model, path.rpartition(".")[0]), source)
            weights = convert.convert(self, {path: slot.source for path, slot in slots.items()})
            if self._sized_for != [*slots]:  # it goes through every weight, and each run asks twice
                self.size = module_size(self.model) - sum(_saved(slots[path].source, weights[path]) for path in slots)
                self._sized_for = [*slots]
        self.mapped = frozenset(f"{path}.weight" for path, each in weights.items() if each.mapped)
        self.remarks = tuple({each.mapped: None for each in weights.values() if each.mapped})
        return slots

    def _why_it_stays(self, path: str, source: Module, inspector: Inspector) -> str | None:
        if path in self.object_patches:
            return "another pack has replaced them"
        if cause := why_unconvertible(source):
            return cause
        pack = inspector.watch_methods([source], ["forward"], hooks=True)()
        return pack and f"{pack} has patched them"

    def partially_load(self, *args: Any, **kwargs: Any) -> Any:
        slots, loaded = self.convert_layers(), LoadedLayers.of(self)
        if slots != (loaded.slots if loaded else {}):
            self.unpatch_model(self.offload_device)
            if loaded is not None:
                del self.object_patches_backup[CLAIM]
                loaded.release()
            if self.is_dynamic():
                # Dynamic VRAM keeps a model's lowest addresses resident, used or not. So the source's layers get
                # theirs first, where they will push ours out, and are emptied now. This load moves no large weight.
                with showing(self, patches={}):
                    super().partially_load(*args, **kwargs)
                self.unpatch_model(self.offload_device)
                self.model.current_weight_patches_uuid = uuid.uuid4()  # makes the host load afresh
            layers = {path: convert.int8_layer(self, path, slot.source) for path, slot in slots.items()}
            loaded = LoadedLayers(self, slots, layers) if slots else None
        if loaded is not None:
            loaded.place()  # for whoever asked for the load; a sampler takes them out again
        return super().partially_load(*args, **kwargs)

    def unpatch_model(self, *args: Any, **kwargs: Any) -> Any:
        self.object_patches_backup.pop(CLAIM, None)
        with layers_in_place(self), self._as_loaded():
            super().unpatch_model(*args, **kwargs)
        if LoadedLayers.of(self):
            self.object_patches_backup[CLAIM] = False

    def load(self, *args: Any, **kwargs: Any) -> Any:
        with layers_in_place(self), self._patches_as_functions():
            if (loaded := LoadedLayers.of(self)) and not self.is_dynamic():
                loaded.keep_originals()
            return super().load(*args, **kwargs)

    def partially_unload(self, *args: Any, **kwargs: Any) -> Any:
        with layers_in_place(self), self._patches_as_functions(), self._as_loaded():
            return super().partially_unload(*args, **kwargs)

    def patch_weight_to_device(self, *args: Any, **kwargs: Any) -> Any:
        with layers_in_place(self):  # the host's saving asks for each weight only as it writes it
            return super().patch_weight_to_device(*args, **kwargs)

    def pin_weight_to_device(self, key: str) -> None:
        if key not in self.mapped:  # pinned pages would be RAM that the system cannot take back
            super().pin_weight_to_device(key)

    def get_combined_hook_patches(self, hooks: Any) -> dict[str, Any]:
        ours = self._int8_weights()
        return {key: patches for key, patches in super().get_combined_hook_patches(hooks).items() if key not in ours}

    def patch_hooks(self, hooks: Any) -> None:
        with showing(self, _applying_hooks=True):
            super().patch_hooks(hooks)
        if self.hook_patches:
            scheduled = super().get_combined_hook_patches(hooks)
            for patches in patches_on(self.model):
                patches.schedule(scheduled.get(patches.key, []))

    def model_state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """For a hook, the host takes each key for a parameter's name, which those of a weight's format are not."""
        state = super().model_state_dict(*args, **kwargs)
        if not self._applying_hooks:
            return state
        parameters = {name for name, _ in (*self.model.named_parameters(), *self.model.named_buffers())}
        return {key: value for key, value in state.items() if key in parameters}

    def state_dict_for_saving(self, *args: Any, **kwargs: Any) -> Any:
        withdraw_layers(self)
        with layers_in_place(self):
            if not self.is_dynamic() and self.patches.keys() & self._int8_weights().keys():
                raise ValueError("LoRAs are not merged into Thyme's INT8 layers. Save the model from before that node.")
            return super().state_dict_for_saving(*args, **kwargs)

    def _as_loaded(self) -> contextlib.AbstractContextManager[Any]:
        """The unload button acts outside inference mode. A quantised weight that moves there cannot move again."""
        made_in_it = any(each.is_inference() for each in self.model.diffusion_model.parameters())
        return torch.inference_mode() if made_in_it else contextlib.nullcontext()

    def _int8_weights(self) -> dict[str, Module]:
        layers = {NETWORK + name: comfy.utils.get_attr(self.model, NETWORK + name) for name in self.linears.layers}
        return {f"{path}.weight": layer for path, layer in layers.items() if is_rotated(layer)}

    def _patches_as_functions(self) -> contextlib.AbstractContextManager[None]:
        """Only the host's loading sees them so. Clones, merges and other packs see the real patches."""
        patched = set(self.patches).union(*self.hook_patches.values())
        layers = {key: layer for key, layer in self._int8_weights().items() if key in patched}
        # A model may be loaded again in mid-run, and must not lose the side branches that are in place.
        made_for, kept = self._weight_patches
        if made_for != self.patches_uuid or kept.keys() != layers.keys():
            kept = {key: WeightPatches(key, layer, self.patches.get(key, [])) for key, layer in layers.items()}
            self._weight_patches = self.patches_uuid, kept
        functions = {key: [patches, *self.weight_wrapper_patches.get(key, [])] for key, patches in kept.items()}
        return showing(
            self,
            patches={key: patches for key, patches in self.patches.items() if key not in functions},
            weight_wrapper_patches=self.weight_wrapper_patches | functions,
        )
