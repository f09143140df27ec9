"""Puts our forwards on the model for the length of one sampling run.

By then every node has run and the host has loaded the model, so the order of nodes does not matter, other packs'
patches are in plain view, and a clone that has a model of its own gets forwards of its own. Between runs, the modules
that clones share are the host's alone.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import comfy.ldm.modules.attention
import comfy.model_management
import comfy.utils
import torch
from comfy_api.torch_helpers.torch_compile import TORCH_COMPILE_KWARGS

from ....kernels.notices import notice
from ...blocks.chunks import ChunkPlanner
from ...blocks.context import BlockContext
from ...guard import not_finite
from ...guard.guard import Guard
from ...models import family_of, module_names, uncompiled
from ...models.family import Family
from ...replacement import LinearForward, Replacement
from ...report import counts as census
from ...report.record import Record, Recorder, keep_for_clones
from ...settings import Module, Options, Patcher, settings_of
from ...weights.lora import patches_on
from ..foreign import chooses_sparse_attention, is_patched, is_replaced
from ..parity import mismatched_forwards
from .formats import is_convrot
from .override import SLOT, Override

_ATTRIBUTE = "thyme_installation"
_RECORDER = "thyme_recorder"


class Installation:
    def __init__(self, model: Patcher) -> None:
        settings = settings_of(model)
        self.network = uncompiled(model.model.diffusion_model)
        self.family = family_of(self.network)
        names = () if settings.linears is None else settings.linears.layers
        layers = {name: comfy.utils.get_attr(self.network, name) for name in names}
        # Rounded down to a power of two, so that a compiled model sees the same number from run to run.
        free_bytes = 1 << max(int(model.get_free_memory(model.load_device)), 1).bit_length() - 1
        self.run = BlockContext(
            ChunkPlanner(settings.memory, free_bytes),
            model.model.get_dtype_inference(),
            settings.precision,
            settings.linears is not None,
            settings.attention_backend,
            settings.linear_backend,
            comfy.ldm.modules.attention.optimized_attention,
            frozenset(layers[name] for name in names if settings.linears and name in settings.linears.exact),
        )
        self.is_compiled = TORCH_COMPILE_KWARGS in model.model_options
        self.overrides_attention = settings.precision is not None
        if self.overrides_attention and any(chooses_sparse_attention(module) for module in self.network.modules()):
            # The host ignores a checkpoint's choice whenever the slot is taken.
            notice("the checkpoint chooses its own attention, which stays in place")
            self.overrides_attention = False

        self.guard = Guard(self.run, settings, model.load_device)
        forwards: list[Replacement] = [
            LinearForward(layer, self.guard.run_of(".".join(name.split(".")[:2])))
            for name, layer in layers.items()
            if is_convrot(getattr(layer, "weight", None))
        ]
        self.blocks: list[Module] = []
        if self.family is not None:
            self.blocks = [uncompiled(block) for block in self.family.blocks(self.network)]
            forwards += self._block_forwards(self.family) + self.family.outer_forwards(self.network, self.run)
        self.forwards = [forward for forward in forwards if _fits(forward)]
        self.watched = {*self.blocks, *(module for forward in self.forwards for module in forward.bypassed)}

        self.weight_patches = patches_on(self.network)
        for patches in self.weight_patches:
            patches.place(model.load_device, self.run.dtype)
        self.displaced = [vars(forward.module).get(forward.method) for forward in self.forwards]
        for forward in self.forwards:
            setattr(forward.module, forward.method, forward)
        self.look_for_other_packs()

    def _block_forwards(self, family: Family) -> list[Replacement]:
        if self.run.precision is None and not self.run.int8_linears:
            return []
        mismatched = mismatched_forwards(family, self.network, self.blocks[0], self.run)
        if mismatched is None:
            notice("this version of ComfyUI builds its blocks in a way that Thyme does not know, so none is streamed")
            return []
        forwards, names = [], module_names(self.network)
        for block in self.blocks:
            if self.run.fuses_blocks and type(block) not in family.fused_blocks:
                notice(f"{type(block).__name__} runs ComfyUI's own forward: Thyme does not fuse this kind of block")
            for forward in family.block_forwards(self.network, block, self.guard.run_of(names[block])):
                if type(forward) in mismatched:
                    forward.report("it no longer computes what Thyme's does")
                else:
                    forwards.append(forward)
        return forwards

    def look_for_other_packs(self) -> None:
        """Some packs patch only for the length of a forward, so this is asked before each."""
        patched = {module for module in self.watched if is_patched(module)}
        for forward in self.forwards:
            forward.patched_inside = bool(patched) and not patched.isdisjoint(forward.bypassed)
        methods = () if self.family is None else self.family.loop_methods
        foreign_loop = any(hasattr(self.network, name) and is_replaced(self.network, name) for name in methods)
        private_stream = not foreign_loop and patched.isdisjoint(self.blocks)
        for run in (self.run, *self.guard.blocks.values()):
            run.private_stream = private_stream

    def record(self, model: Patcher, recorder: Recorder) -> Record:
        blocks, layers = census.block_levels(self.blocks, self.forwards), census.layer_forms(model, self.forwards)
        patches = census.patch_means(model, self.weight_patches)
        return recorder.record(self.guard, blocks, layers, patches, self.is_compiled)

    def remove(self) -> None:
        for forward, displaced in zip(self.forwards, self.displaced, strict=True):
            forward.module.__dict__.pop(forward.method, None)
            if displaced is not None:
                setattr(forward.module, forward.method, displaced)
        for patches in self.weight_patches:
            patches.release()


def _fits(forward: Replacement) -> bool:
    cause = "another pack has replaced it" if is_replaced(forward.module, forward.method) else forward.why_unfit()
    if cause is not None:
        forward.report(cause)
    return cause is None


def begin_sampling(model: Patcher) -> None:
    end_sampling(model)
    recorder = Recorder(model.load_device)
    if comfy.model_management.in_training:
        notice("training runs ComfyUI's own forwards, as Thyme's have no gradients")
    else:
        setattr(model.model, _ATTRIBUTE, Installation(model))
    recorder.watch_backends()
    setattr(model.model, _RECORDER, recorder)


def end_sampling(model: Patcher) -> None:
    installation = vars(model.model).pop(_ATTRIBUTE, None)
    recorder = vars(model.model).pop(_RECORDER, None)
    if installation is not None:
        installation.remove()
    if recorder is not None:
        keep_for_clones(model, recorder.record() if installation is None else installation.record(model, recorder))


def around_forward(executor: Any, *args: Any, **kwargs: Any) -> Any:
    installation = vars(executor.class_obj).get(_ATTRIBUTE)
    if installation is None:
        return executor(*args, **kwargs)
    installation.look_for_other_packs()
    x, t, concat, context, control, options, *rest = args
    with contextlib.ExitStack() as scope:
        if installation.is_compiled and installation.guard.due:
            scope.enter_context(torch.compiler.set_stance("force_eager"))
        elif installation.is_compiled and installation.forwards:
            # Chunks are cut for one length, so each size needs its own graph; and Inductor fails on symbolic sizes.
            scope.enter_context(torch._dynamo.config.patch(automatic_dynamic_shapes=False))
        scope.enter_context(installation.guard.forward())
        if installation.overrides_attention:
            options = _with_override(options, installation.guard)
        return executor(x, t, concat, context, control, options, *rest, **kwargs)


def around_prediction(executor: Any, model: Module, *args: Any, **kwargs: Any) -> Any:
    """Outside the forward, so that waiting for the result costs once a step and breaks no captured graph."""
    predict = functools.partial(executor, model, *args, **kwargs)
    installation = vars(model).get(_ATTRIBUTE)
    if installation is None:
        return predict()
    _conds, _x, sigma, options, *_ = args
    models = {model, *(clone.model for clone in options.get("multigpu_clones", {}).values())}
    guards = [vars(each)[_ATTRIBUTE].guard for each in models if _ATTRIBUTE in vars(each)]
    sigmas = options.get("transformer_options", {}).get("sample_sigmas", sigma[:1]).tolist()
    now = max(sigma.flatten().tolist())
    step = sum(later >= now for later in sigmas[1:])
    for guard in guards:
        guard.begin_step(step, len(sigmas) - 1)
    predictions = predict()
    if not all(map(not_finite.is_finite, predictions)):
        dtype = installation.run.dtype
        not_finite.stop(installation.network, installation.blocks, dtype, installation.is_compiled, predict)
    for guard in guards:
        guard.end_step()
    return predictions


def _with_override(options: Options, guard: Guard) -> Options:
    theirs: Callable[..., Any] | None = options.get(SLOT)
    if theirs is not None:
        notice("another pack's attention override goes first; Thyme's attention runs only where it passes a call on")
    return options | {SLOT: Override(guard, theirs)}
