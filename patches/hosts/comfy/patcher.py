"""Extends a ModelPatcher so that it loads INT8 layers in place of the source's, and merges no patch into them.

The layers go in as object patches, in the module tree that all clones share. So other packs' patches, which are bound
to that tree's blocks, keep working, and the host restores the source's layers for any other clone.
"""

import contextlib
import functools
import uuid
from collections.abc import Iterator
from typing import Any

import comfy.utils
from comfy.model_management import module_size
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import CallbacksMP
from torch import nn

from ....kernels.notices import notice
from ...settings import KEY, NETWORK, Linears, Module, Patcher, settings_of
from ...weights.lora import WeightPatches, patches_on
from ..foreign import watch
from . import convert
from .formats import is_convrot, why_unconvertible
from .host import Comfy, patches_applied


def extend(model: Patcher) -> None:
    # A clone without dynamic VRAM is made as a plain ModelPatcher.
    model.callbacks.setdefault(CallbacksMP.ON_CLONE, {})[KEY] = [lambda _, clone: extend(clone)]
    if not isinstance(model, Int8Loading):
        model.__class__ = _extended(model.__class__)


@functools.cache
def _extended(patcher: type) -> type:
    return type(patcher.__name__, (Int8Loading, patcher), {})


class Int8Loading(ModelPatcher):
    int8_layers: dict[str, Module] | None = None
    _weight_patches: tuple[uuid.UUID | None, dict[str, WeightPatches]] = (None, {})
    size: int

    @property
    def linears(self) -> Linears:
        linears = settings_of(self).linears
        assert linears is not None
        return linears

    def choose_int8_layers(self) -> dict[str, Module]:
        """Converts what is not converted yet: everything, for a clone that has loaded a model of its own."""
        paths = [NETWORK + name for name in self.linears.layers if name not in self.linears.exact]
        sources = {}
        with patches_applied(self):
            for path in paths:
                source = comfy.utils.get_attr(self.model, path)
                if is_convrot(getattr(source, "weight", None)):
                    continue
                patched = watch(Comfy(set()), [source])()
                if cause := "another pack has patched them" if patched else why_unconvertible(source):
                    notice(f"some linears are not converted to INT8: {cause}")
                else:
                    sources[path] = source
        layers = convert.int8_layers(self, sources)
        loaded = [comfy.utils.get_attr(self.model, path) for path in layers]
        self.size = module_size(self.model) - sum(map(module_size, loaded)) + sum(map(module_size, layers.values()))
        return layers

    def partially_load(self, *args: Any, **kwargs: Any) -> Any:
        layers = self.choose_int8_layers()
        in_place = {
            path
            for path, source in self.object_patches_backup.items()
            if isinstance(source, nn.Module) and source in convert.int8_forms
        }
        if in_place != set(layers):
            if self.is_dynamic():
                # Dynamic VRAM keeps a model's lowest addresses resident, used or not. So the source's layers get
                # theirs first, where they will push ours out, and are emptied now. This load moves no large weight.
                self.unpatch_model(self.offload_device)
                self.int8_layers = None
                super().partially_load(*args, **kwargs)
            if self.model.current_weight_patches_uuid is not None:
                self.model.current_weight_patches_uuid = uuid.uuid4()  # makes the host load afresh
        self.int8_layers = layers
        return super().partially_load(*args, **kwargs)

    def patch_model(self, *args: Any, **kwargs: Any) -> Any:
        layers = self.int8_layers or {}
        with self._showing(object_patches=layers | self.object_patches):
            model = super().patch_model(*args, **kwargs)
        # The host restores in this order, and another pack may have wrapped a module on the way to our layers.
        for path in layers:
            self.object_patches_backup[path] = self.object_patches_backup.pop(path)
        return model

    def load(self, *args: Any, **kwargs: Any) -> Any:
        with self._patches_as_functions():
            return super().load(*args, **kwargs)

    def partially_unload(self, *args: Any, **kwargs: Any) -> Any:
        with self._patches_as_functions():
            return super().partially_unload(*args, **kwargs)

    def get_combined_hook_patches(self, hooks: Any) -> dict[str, Any]:
        ours = self._int8_weights()
        return {key: patches for key, patches in super().get_combined_hook_patches(hooks).items() if key not in ours}

    def patch_hooks(self, hooks: Any) -> None:
        super().patch_hooks(hooks)
        if self.hook_patches:
            scheduled = super().get_combined_hook_patches(hooks)
            for patches in patches_on(self.model):
                patches.schedule(scheduled.get(patches.key, []))

    def state_dict_for_saving(self, *args: Any, **kwargs: Any) -> Any:
        if not self.is_dynamic() and self.patches.keys() & self._int8_weights().keys():
            raise ValueError("LoRAs are not merged into Thyme's INT8 layers. Save the model from before that node.")
        return super().state_dict_for_saving(*args, **kwargs)

    def _int8_weights(self) -> dict[str, Module]:
        layers = {NETWORK + name: comfy.utils.get_attr(self.model, NETWORK + name) for name in self.linears.layers}
        return {f"{path}.weight": layer for path, layer in layers.items() if is_convrot(getattr(layer, "weight", None))}

    def _patches_as_functions(self) -> contextlib.AbstractContextManager[None]:
        patched = set(self.patches).union(*self.hook_patches.values())
        layers = {key: layer for key, layer in self._int8_weights().items() if key in patched}
        # A model may be loaded again in mid-run, and must not lose the side branches that are in place.
        made_for, kept = self._weight_patches
        if made_for != self.patches_uuid or kept.keys() != layers.keys():
            kept = {key: WeightPatches(key, layer, self.patches.get(key, [])) for key, layer in layers.items()}
            self._weight_patches = self.patches_uuid, kept
        functions = {key: [patches, *self.weight_wrapper_patches.get(key, [])] for key, patches in kept.items()}
        return self._showing(
            patches={key: patches for key, patches in self.patches.items() if key not in functions},
            weight_wrapper_patches=self.weight_wrapper_patches | functions,
        )

    @contextlib.contextmanager
    def _showing(self, **attributes: Any) -> Iterator[None]:
        """Only the host's loading sees these values. Clones, merges and other packs see the real ones."""
        real = {name: getattr(self, name) for name in attributes}
        self.__dict__.update(attributes)
        try:
            yield
        finally:
            self.__dict__.update(real)
