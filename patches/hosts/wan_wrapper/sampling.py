"""Opens a session around each forward, as the wrapper's sampler calls no hook of ComfyUI's."""

import contextlib
from typing import Any

import torch
from comfy_execution.utils import get_executing_context

from ....kernels.notices import notice
from ...blocks.context import Config
from ...models.family import Family
from ...plan import make_plan
from ...report.record import keep
from ...session import Session
from ...settings import Module

_SHIFT = 5  # the sampler's default; it tells a model its noise, but neither its shift nor the steps before its first


def _sigma_at(percent: float) -> float:
    return _SHIFT * (1 - percent) / (1 + (_SHIFT - 1) * (1 - percent))


class Sampling:
    def __init__(self, model: Module, family: Family, config: Config, notes: list[str]) -> None:
        self.model, self.family, self.config, self.notes = model, family, config, notes
        self.node: object = None
        self.step, self.compiled = 0, model["compile_args"] is not None
        self.session: Session | None = None
        self.scope = contextlib.ExitStack()
        model.diffusion_model.register_forward_pre_hook(self._before, with_kwargs=True)
        model.diffusion_model.register_forward_hook(self._after, with_kwargs=True, always_call=True)

    @torch.compiler.disable
    def _before(self, network: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        node, step = get_executing_context(), kwargs.get("current_step", 0)
        if self.session is None or node != self.node or step < self.step:
            self.session = Session(make_plan(network, self.family, self.config), self.compiled)
        self.node, self.step = node, step
        share, sparse = kwargs.get("current_step_percentage"), self.config.settings.sparse
        is_sparse = sparse is not None and sparse.covers(float(kwargs["t"].max()) / 1000, _sigma_at)
        steps = round(step / share) if share else 1
        self.session.begin_step(step, steps, is_sparse, watched=not self.compiled)
        self.scope.enter_context(self.session)
        self.scope.enter_context(self.session.forward(kwargs))
        if self.compiled:
            self.session.look_for_patches()
        for message in self.notes + ["the guard is off in a model that WanVideoWrapper compiles"] * self.compiled:
            notice(message)

    @torch.compiler.disable
    def _after(self, network: Module, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
        with self.scope:
            if isinstance(result, tuple) and self.session:  # else it raised, or only gathered features
                while self.session.guard.must_repeat():
                    result = network.forward(*args, **kwargs)
                self.session.end_step(result[0], lambda: network.forward(*args, **kwargs))
                keep(self.model, self.session.record())
        return result
