"""ComfyUI, as the blocks and the plan see it."""

import contextlib
import functools
from collections.abc import Callable, Container, Iterator
from typing import Any

import comfy.model_management
import comfy.ops
from comfy.ldm.modules import attention
from comfy.utils import set_attr
from comfy_api.torch_helpers.torch_compile import TORCH_COMPILE_KWARGS
from torch import Tensor

from ...blocks.chunks import ChunkPlanner
from ...blocks.context import Config
from ...blocks.host import Host, WeightLease
from ...models import family_of
from ...models.transformer import module_names, uncompiled
from ...plan import Plan, make_plan
from ...settings import Module, Patcher, settings_of
from . import dynamic_vram, formats, other_packs, override
from .lease import ComfyLease, Layer
from .loaded_layers import CLAIM, LoadedLayers
from .packed import widened_layers


@contextlib.contextmanager
def patches_applied(model: Patcher) -> Iterator[None]:
    """The modules as this clone will sample with them: with its object patches and injections, and no other clone's."""
    with contextlib.ExitStack() as undo:
        for clone in filter(model.is_clone, [model, *comfy.model_management.loaded_models()]):
            undo.callback(clone.inject_model if clone.is_injected else clone.eject_model)
            clone.eject_model()
        for path, value in (model.object_patches_backup | model.object_patches).items():
            if path != CLAIM:
                undo.callback(set_attr, model.model, path, set_attr(model.model, path, value))
        undo.callback(model.eject_model)
        model.inject_model()
        yield


def is_compiled(model: Patcher) -> bool:
    patched = (hasattr(each, "_orig_mod") for each in model.object_patches.values())
    return TORCH_COMPILE_KWARGS in model.model_options or any(patched)


def plan_for(model: Patcher, only_blocks: bool = False) -> Plan:
    settings, network = settings_of(model), uncompiled(model.model.diffusion_model)
    kept = settings.linears.exact if settings.linears else ()
    parts, loaded = module_names(network), LoadedLayers.of(model)
    host = Comfy({part for part, name in parts.items() if name in kept}, loaded.sources if loaded else {})
    host.widened = widened_layers(model, parts)
    # ComfyUI-GGUF's modules are as good as the host's, as we read their weights by their own method.
    host.packages += tuple({type(part).__module__.rpartition(".")[0] for part in parts if formats.is_gguf(part)})
    # Rounded down to a power of two, so that a compiled model sees the same number from run to run.
    chunks = ChunkPlanner(settings.memory, 1 << max(int(model.get_free_memory(model.load_device)), 1).bit_length() - 1)
    exact, dtype = other_packs.exact_attention(attention.optimized_attention), model.model.get_dtype_inference()
    config = Config(settings, host, model.load_device, dtype, chunks, exact, other_packs.is_pytorchs(exact))
    return make_plan(network, family_of(network), config, only_blocks)


class Comfy(Host):
    name = "ComfyUI"
    packages: tuple[str, ...] = ("comfy.",)
    widened: Container[Module] = ()
    plain = staticmethod(formats.plain)
    check_interrupt = staticmethod(comfy.ops.run_every_op)
    foreign_attention = staticmethod(override.foreign_attention)

    def __init__(self, exact_layers: set[Module], sources: dict[Module, Module]) -> None:
        self.exact_layers, self.sources = exact_layers, sources

    def source_of(self, layer: Module) -> Module | None:
        return self.sources.get(layer)

    def lessor(self, module: Module | None = None) -> Callable[[Tensor], WeightLease]:
        return functools.partial(ComfyLease, module, [] if module is None else dynamic_vram.states_of(module))

    def layer(self, module: Module) -> Layer:
        return Layer(module, module in self.exact_layers, module in self.widened)

    def why_unfit(self, part: Module) -> str | None:
        if other_packs.chooses_sparse_attention(part):
            return "the checkpoint chooses its own attention"
        cause = hasattr(part, "in_features") and formats.why_unstreamable(part)
        return f"its linears must be called, as {cause}" if cause else None

    def is_int8(self, layer: Module) -> bool:
        return layer in self.widened or formats.is_convrot(getattr(layer, "weight", None))

    def why_not_int8(self, layer: Module) -> str | None:
        if not self.is_int8(layer):
            return f"not converted: {formats.why_unconvertible(layer) or 'another pack has patched them'}"
        return None if self.layer(layer).is_int8 else "exact, as the checkpoint asks"

    def is_traceable(self, part: Module) -> bool:
        return not hasattr(part, "in_features") or formats.is_traceable(part, part in self.widened)

    def run(self, forward: Any, x: Any, call: dict[str, Any]) -> Any:
        return forward.forward(formats.plain(x), **{name: formats.plain(value) for name, value in call.items()})
