"""Puts a plan on a network for one run, and takes it off. Outside `with`, the modules are the host's alone."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ..kernels.notices import Journal, notice
from .guard import not_finite
from .guard.guard import Guard
from .hosts.foreign import Ours
from .plan import Choice, Plan
from .report.record import Memory, Record, count_blocks, count_layers
from .settings import Module

_INHERITED = "thyme_inherited_forward"


class Installed(Ours):
    """What stands on a module in place of its method."""

    def __init__(self, choice: Choice) -> None:
        self.choice, self.forward = choice, choice.replacement
        self.active = self.fell_back = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.active:  # another pack may have kept it beyond the run
            cause, x, call = self.choice.for_call(args, kwargs)
            if cause is None:
                return self.choice.host.run(self.forward, x, call)
            self.fell_back = True
            notice(f"{self.choice.subject}: {cause}")
        return self.forward.host(*args, **kwargs)

    @contextlib.contextmanager
    def on_module(self) -> Iterator[None]:
        module: Module = self.forward.module
        owner, kind, state = self.forward.owner, module.__class__, module.__dict__
        name = self.forward.method if owner is None else _INHERITED
        displaced, state[name], self.active = state.get(name), self, True
        module.__class__ = kind if owner is None else _calling_ours(kind, owner, self.forward.method)
        try:
            yield
        finally:
            module.__class__, self.active = kind, False
            if state.get(name) is self:
                del state[name]
                if displaced is not None:
                    state[name] = displaced


@functools.cache
def _calling_ours(kind: type, owner: type, method: str) -> type:
    """A subclass with ours just before `owner` in its order of classes, which is where `super()` looks."""

    def ours(module: Module, *args: Any, **kwargs: Any) -> Any:
        return getattr(module, _INHERITED)(*args, **kwargs)

    return type(kind.__name__, (kind, type(owner.__name__, (owner,), {method: ours})), {})


class Session(contextlib.ExitStack):
    def __init__(self, plan: Plan, is_compiled: bool) -> None:
        super().__init__()
        self.is_compiled = is_compiled
        self.plan, self.journal, self.memory = plan, Journal(), Memory.before(plan.config.device)
        self.guard = Guard(plan.config, plan.contexts)
        self.installed = [Installed(choice) for choice in plan.choices if not choice.barred]
        with self.journal.open():
            for message in (*plan.notes, *(f"{each.subject}: {each.barred}" for each in plan.choices if each.barred)):
                notice(message)

    def __enter__(self) -> "Session":
        for each in self.installed:
            self.enter_context(each.on_module())
        return self

    @contextlib.contextmanager
    def forward(self) -> Iterator[None]:
        """Around each forward, on its thread."""
        if self.is_compiled:  # traced code cannot look for other packs' patches
            self.plan.config.loop_patched_by(), self.plan.config.blocks_patched_by()
            for choice in self.plan.choices:
                choice.patched_by()
        with self.journal.open(), self.guard.forward():
            yield

    def end_step(self, results: Iterable[object], repeat: Callable[[], object]) -> None:
        with self.journal.open():
            if not all(map(not_finite.is_finite, results)):
                not_finite.stop(self.plan.blocks, self.plan.config.dtype, self.is_compiled, repeat)
            self.guard.end_step()

    def record(self, weight_patches: Counter[str] | None = None) -> Record:
        fell_back = {*self.plan.choices} - {each.choice for each in self.installed if not each.fell_back}
        return Record(
            {operation: dict(decisions) for operation, decisions in self.journal.decisions.items()},
            count_blocks(self.plan, fell_back),
            count_layers(self.plan, fell_back),
            Counter(weight_patches),
            list(self.journal.notices),
            self.memory
            and self.memory.after(self.plan.config.device, self.guard.samples.most_bytes if self.guard.samples else 0),
            self.is_compiled,
            self.guard.findings,
        )
