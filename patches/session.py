"""Puts a plan on a network for one run, and takes it off. Outside `with`, the modules are the host's alone."""

import contextlib
import functools
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ..kernels.notices import Journal, notice
from .guard import not_finite
from .guard.guard import Guard
from .hosts.foreign import Ours
from .plan import Choice, Plan
from .report.clock import Clock
from .report.record import Memory, Record, count_attention, count_blocks, count_layers
from .settings import Module

_INHERITED = "thyme_inherited_forward"


class Installed(Ours):
    """What stands on a module in place of a method. One object serves every run, or torch.compile starts over."""

    def __init__(self, module: Module, method: str) -> None:
        self.module, self.method = weakref.ref(module), method
        self.choices: list[Choice] = []  # tried in turn. None outside a run, though another pack may have kept this

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for choice in self.choices:
            cause, x, call = choice.for_call(args, kwargs)
            if cause is None:
                return choice.host.run(choice.replacement, x, call)
            choice.fell_back = True
            notice(f"{choice.subject}: {cause}")
        if self.choices:
            return self.choices[0].replacement.host(*args, **kwargs)
        return getattr(type(self.module()), self.method)(self.module(), *args, **kwargs)


_installed: "weakref.WeakKeyDictionary[Module, dict[str, Installed]]" = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def _on_module(choice: Choice) -> Iterator[None]:
    forward: Any = choice.replacement
    module, kind, state = forward.module, forward.module.__class__, forward.module.__dict__
    ours = _installed.setdefault(module, {}).setdefault(forward.method, Installed(module, forward.method))
    name = forward.method if forward.owner is None else _INHERITED
    displaced, state[name] = state.get(name), ours
    module.__class__ = kind if forward.owner is None else _calling_ours(kind, forward.owner, forward.method)
    ours.choices.insert(0, choice)
    try:
        yield
    finally:
        module.__class__ = kind
        ours.choices.remove(choice)
        if state.get(name) is ours:
            del state[name]
            state.update({} if displaced is None else {name: displaced})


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
        self.guard, self.clock = Guard(plan.config, plan.contexts), Clock()
        with self.journal.open():
            for message in (*plan.notes, *(f"{each.subject}: {each.barred}" for each in plan.choices if each.barred)):
                notice(message)

    def __enter__(self) -> "Session":
        for choice in self.plan.choices:
            if not choice.barred:
                self.enter_context(_on_module(choice))
        return self

    def begin_step(self, step: int, steps: int, is_sparse: bool, watched: bool = True) -> None:
        """Before each prediction, of which a step may have several."""
        self.clock.begin(step, steps, is_sparse)
        self.guard.in_sparse_step = is_sparse
        if watched:
            self.guard.begin_step(step, steps)

    @contextlib.contextmanager
    def forward(self, call: dict[str, Any]) -> Iterator[None]:
        """Around each forward, on its thread. `call` has the network's named arguments."""
        with self.journal.open(), self.guard.forward(self.plan.family.layout(call)):
            yield

    def look_for_patches(self, hidden: str | None = None) -> None:
        """Before a compiled forward, which cannot. It would not see those of a pack that is `hidden` inside it."""
        config = self.plan.config
        hidden = hidden or config.loop_patched_by()
        config.blocks_patched_by()
        for choice in self.plan.choices:
            choice.patched_by()
            choice.hidden = hidden if choice.replacement.bypassed() else None

    def end_step(self, results: Iterable[object], repeat: Callable[[], object]) -> None:
        with self.journal.open():
            if not all(map(not_finite.is_finite, results)):
                not_finite.stop(self.plan.blocks, self.plan.config.dtype, self.is_compiled, repeat)
        self.clock.end()

    def record(self, weight_patches: Counter[str] | None = None) -> Record:
        fell_back = {choice for choice in self.plan.choices if choice.barred or choice.fell_back}
        return Record(
            {operation: dict(decisions) for operation, decisions in self.journal.decisions.items()},
            count_blocks(self.plan, fell_back),
            count_attention(self.plan),
            count_layers(self.plan, fell_back, self.journal.decisions["linear"]),
            Counter(weight_patches),
            list(self.journal.notices),
            list(self.journal.remarks),
            self.memory
            and self.memory.after(self.plan.config.device, self.guard.samples.most_bytes if self.guard.samples else 0),
            self.is_compiled,
            self.guard.findings,
            self.guard.repeats,
            self.clock.timing(),
        )
