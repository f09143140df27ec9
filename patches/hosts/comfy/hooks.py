"""Holds a session open for the length of one of ComfyUI's sampling runs.

By then every node has run and the host has loaded the model, so the order of nodes does not matter, other packs'
patches are in plain view, and a clone that has a model of its own gets forwards of its own.
"""

import contextlib
import functools
from typing import Any

import comfy.model_management
import torch
from comfy.patcher_extension import CallbacksMP, WrappersMP

from ....kernels.notices import notice
from ...report.record import keep_for_clones
from ...session import Session
from ...settings import KEY, Module, Patcher
from ...weights.lora import how_applied, patches_on
from .. import trials
from .host import is_compiled, plan_for
from .memory_estimate import with_lower_estimate
from .override import SLOT, Override, chooses_sparse_attention

_SESSION = "thyme_session"


def hook(model: Patcher) -> None:
    for registry, event, *functions in (
        (model.wrappers, WrappersMP.PREPARE_SAMPLING, trials.before_loading, with_lower_estimate),
        (model.callbacks, CallbacksMP.ON_PRE_RUN, _begin_sampling),
        (model.wrappers, WrappersMP.CALC_COND_BATCH, _around_prediction),
        (model.wrappers, WrappersMP.APPLY_MODEL, _around_forward),
        (model.callbacks, CallbacksMP.ON_CLEANUP, _end_sampling),
    ):
        registry.setdefault(event, {})[KEY] = functions


class ComfySession(Session):
    def __init__(self, model: Patcher) -> None:
        super().__init__(plan_for(model), is_compiled(model))
        config = self.plan.config
        # The host ignores a checkpoint's choice of attention whenever the slot is taken.
        chosen = any(map(chooses_sparse_attention, self.plan.network.modules()))
        self.overrides_attention = config.settings.precision is not None and not chosen
        self.weight_patches = patches_on(self.plan.network)
        with self.journal.open():
            if chosen and config.settings.precision is not None:
                notice("the checkpoint chooses its own attention, which stays in place")
            for patches in self.weight_patches:
                patches.place(config.device, config.dtype)
                self.callback(patches.release)
        self.journal.decisions.clear()  # placing LoRAs calls kernels too


def _begin_sampling(model: Patcher) -> None:
    _end_sampling(model)
    if comfy.model_management.in_training:
        notice("training runs ComfyUI's own forwards, as Thyme's have no gradients")
    else:
        setattr(model.model, _SESSION, ComfySession(model).__enter__())


def _end_sampling(model: Patcher) -> None:
    if (session := vars(model.model).pop(_SESSION, None)) is not None:
        with contextlib.closing(session):
            keep_for_clones(model, session.record(how_applied(model, session.weight_patches)))


def _around_forward(executor: Any, *args: Any, **kwargs: Any) -> Any:
    if (session := vars(executor.class_obj).get(_SESSION)) is None:
        return executor(*args, **kwargs)
    x, t, concat, context, control, options, *rest = args
    with contextlib.ExitStack() as scope:
        if session.is_compiled and session.guard.due:
            scope.enter_context(torch.compiler.set_stance("force_eager"))
        elif session.is_compiled and session.installed:
            # Chunks are cut for one length, so each size needs its own graph; and Inductor fails on symbolic sizes.
            scope.enter_context(torch._dynamo.config.patch(automatic_dynamic_shapes=False))
        scope.enter_context(session.forward())
        if session.overrides_attention:
            if (theirs := options.get(SLOT)) is not None:
                notice("another pack's attention override goes first; Thyme's runs only where it passes a call on")
            options = options | {SLOT: Override(session.guard, theirs)}
        return executor(x, t, concat, context, control, options, *rest, **kwargs)


def _around_prediction(executor: Any, model: Module, *args: Any, **kwargs: Any) -> Any:
    """Outside the forward, so that waiting for the result costs once a step and breaks no captured graph."""
    predict = functools.partial(executor, model, *args, **kwargs)
    if (session := vars(model).get(_SESSION)) is None:
        return predict()
    _conds, _x, sigma, options, *_ = args
    models = {model, *(clone.model for clone in options.get("multigpu_clones", {}).values())}
    sessions = [vars(each)[_SESSION] for each in models if _SESSION in vars(each)]
    sigmas = options.get("transformer_options", {}).get("sample_sigmas", sigma[:1]).tolist()
    now = max(sigma.flatten().tolist())
    for each in sessions:
        each.guard.begin_step(sum(later >= now for later in sigmas[1:]), len(sigmas) - 1)
    predictions = predict()
    for each in sessions:
        each.end_step(predictions if each is session else (), predict)
    return predictions
