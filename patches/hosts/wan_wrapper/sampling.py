"""The guard, the stop at a NaN and the record, around each forward: the wrapper calls no hook of the host's."""

import contextlib
from collections import Counter
from typing import Any

import torch
from comfy_execution.utils import get_executing_context

from ....kernels.notices import notice
from ...guard import not_finite
from ...guard.guard import Guard
from ...models import uncompiled
from ...report.record import Recorder, keep
from ...settings import Module


class Sampling:
    def __init__(
        self, model: Module, guard: Guard, blocks: Counter[str], layers: Counter[str], notices: list[str]
    ) -> None:
        self.model, self.guard, self.blocks, self.layers, self.notices = model, guard, blocks, layers, notices
        self.node: object = None
        self.step = 0
        self.recorder: Recorder | None = None
        self.watching = contextlib.ExitStack()
        model.diffusion_model.register_forward_pre_hook(self._before, with_kwargs=True)
        model.diffusion_model.register_forward_hook(self._after, with_kwargs=True, always_call=True)

    @torch.compiler.disable
    def _before(self, network: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        node, step = get_executing_context(), kwargs.get("current_step", 0)
        if self.recorder is None or node != self.node or step < self.step:
            self.guard.restart()
            self.recorder = Recorder(self.guard.device)
            self.recorder.watch_backends()
            for message in self.notices:
                notice(message)
        self.node, self.step = node, step
        if self.model["compile_args"] is not None:
            notice("the guard does not watch a model that WanVideoWrapper compiles")
            return
        share = kwargs.get("current_step_percentage")
        self.guard.begin_step(step, round(step / share) if share else 1)
        self.watching.enter_context(self.guard.forward())

    @torch.compiler.disable
    def _after(self, network: Module, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        self.watching.close()
        if not isinstance(result, tuple) or self.recorder is None:  # it raised, or only gathered features
            return
        if not all(map(not_finite.is_finite, result[0])):
            blocks = [uncompiled(block) for block in network.blocks]
            compiled = self.model["compile_args"] is not None
            not_finite.stop(network, blocks, self.guard.run.dtype, compiled, lambda: network.forward(*args, **kwargs))
        self.guard.end_step()
        keep(self.model, self.recorder.record(self.guard, self.blocks, self.layers))
