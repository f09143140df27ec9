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

from ....kernels.notices import notice, remark
from ...guard.guard import Guard
from ...report.record import keep_for_clones
from ...session import Session
from ...settings import KEY, Module, Patcher, settings_of
from ...weights.lora import how_applied
from .. import trials
from ..foreign import Ours
from .adapters import Adapters
from .callers import Callers
from .host import is_compiled, plan_for
from .loaded_layers import LoadedLayers, withdraw_layers
from .memory_estimate import FELL_BACK, with_lower_estimate
from .other_packs import SLOT, chooses_sparse_attention, hidden_code, replaced_attention
from .override import Override
from .private import showing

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
        config, options = self.plan.config, model.model_options["transformer_options"]
        # The host ignores a checkpoint's choice of attention whenever the slot is taken.
        chosen = any(map(chooses_sparse_attention, self.plan.network.modules()))
        self.overrides_attention = config.settings.precision is not None and not chosen
        self.callers = Callers(self.plan.network, self.plan.blocks)
        self.adapters = self.enter_context(Adapters(model, self.plan))
        with self.journal.open():
            if chosen and config.settings.precision is not None:
                notice("the checkpoint chooses its own attention, which stays in place")
            if self.overrides_attention and (replaced := replaced_attention(options)):
                remark(f"Thyme's attention runs in place of {replaced}")
            if self.overrides_attention and (cause := self.plan.family.why_accurate):
                remark(f"attention's precision is always accurate, as {cause}")
            for message in getattr(model, "remarks", ()):
                remark(message)
            self.adapters.place()
        for layer in self.plan.layers.values():
            if source := config.host.source_of(layer):  # a pack that has kept it may still read its weight
                self.enter_context(showing(source, comfy_cast_weights=True, weight_function=layer.weight_function))


def _begin_sampling(model: Patcher) -> None:
    _end_sampling(model)
    if comfy.model_management.in_training:
        notice("training runs ComfyUI's own forwards, as Thyme's have no gradients")
    else:
        with contextlib.ExitStack() as undo:
            undo.callback(withdraw_layers, model)
            if settings_of(model).linears and (loaded := LoadedLayers.of(model)):
                loaded.place()
            session = undo.enter_context(ComfySession(model))
            setattr(model.model, _SESSION, (session, undo.pop_all()))


def _end_sampling(model: Patcher) -> None:
    if session := _session_of(model.model):
        with vars(model.model).pop(_SESSION)[1]:
            keep_for_clones(model, record := session.record(how_applied(model, session.adapters.all)))
            setattr(model, FELL_BACK, set(record.blocks) != {"fused"})


def _session_of(model: Module) -> ComfySession | None:
    return vars(model).get(_SESSION, [None])[0]


def _around_forward(executor: Any, *args: Any, **kwargs: Any) -> Any:
    if (session := _session_of(executor.class_obj)) is None:
        return executor(*args, **kwargs)
    x, t, concat, context, control, options, *rest = args
    with contextlib.ExitStack() as scope:
        if session.is_compiled and session.guard.due:
            scope.enter_context(torch.compiler.set_stance("force_eager"))
        elif session.is_compiled and session.plan.choices:
            # Chunks are cut for one length, so each size needs its own graph; and Inductor fails on symbolic sizes.
            scope.enter_context(torch._dynamo.config.patch(automatic_dynamic_shapes=False))
        scope.enter_context(session.forward(kwargs))
        if session.overrides_attention:
            options = options | {
                SLOT: Override(session.guard, session.plan.inspector, options.get(SLOT), session.callers)
            }
        if session.is_compiled:  # as the last wrapper, it sees what the others have patched
            wrappers = [*executor.wrappers, functools.partial(_before_tracing, session)]
            executor = executor.new_class_executor(executor.original, executor.class_obj, wrappers, executor.idx)
        if not session.guard.watching:
            return executor(x, t, concat, context, control, options, *rest, **kwargs)
        # Inside any cache, which must not see a step twice; and around the rest, for a network that has no wrappers.
        wrappers = options.get("wrappers", {})
        inner = wrappers.get(WrappersMP.DIFFUSION_MODEL, {}) | {KEY: [Repeater(session.guard)]}
        options = options | {"wrappers": wrappers | {WrappersMP.DIFFUSION_MODEL: inner}}
        ends = [(cache, cache["end"]) for cache in options.get("ar_state", {}).get("kv_caches", ())]

        def run() -> Any:
            for cache, end in ends:
                cache["end"] = end
            return executor(x, t, concat, context, control, options, *rest, **kwargs)

        return session.guard.within_budget(run)


class Repeater(Ours):
    def __init__(self, guard: Guard) -> None:
        self.guard = guard

    def __call__(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        return self.guard.within_budget(functools.partial(executor, *args, **kwargs))


def _before_tracing(session: ComfySession, executor: Any, *args: Any, **kwargs: Any) -> Any:
    session.look_for_patches(hidden_code(args[5]))
    return executor(*args, **kwargs)


def _around_prediction(executor: Any, model: Module, *args: Any, **kwargs: Any) -> Any:
    """Outside the forward, so that waiting for the result costs once a step and breaks no captured graph."""
    predict = functools.partial(executor, model, *args, **kwargs)
    if (session := _session_of(model)) is None:
        return predict()
    _conds, _x, sigma, options, *_ = args
    models = {model, *(clone.model for clone in options.get("multigpu_clones", {}).values())}
    sessions = list(filter(None, map(_session_of, models)))
    sigmas = options.get("transformer_options", {}).get("sample_sigmas", sigma[:1]).tolist()
    now = max(sigma.flatten().tolist())
    sparse = session.plan.config.settings.sparse
    is_sparse = sparse is not None and sparse.covers(now, model.model_sampling.percent_to_sigma)
    for each in sessions:
        each.adapters.follow_layers()
        each.begin_step(sum(later >= now for later in sigmas[1:]), max(len(sigmas) - 1, 1), is_sparse)
    predictions = predict()
    for each in sessions:
        each.end_step(predictions if each is session else (), predict)
    return predictions
