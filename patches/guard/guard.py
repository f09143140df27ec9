"""Watches a few forwards of a run on the user's own data, and moves a block that strays to closer arithmetic."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from ...kernels.linear.exact import rotation
from ...kernels.notices import notice
from ..blocks.context import BlockContext, Config
from ..settings import ATTENTION, LINEARS
from .sampler import ErrorSampler, ErrorSamples

_WATCHES, _LEAST_GAP = 3, 3  # watched steps in a run, and the fewest steps from one to the next
_TRIES = 3  # a cache may skip the blocks of the forward that is watched


@dataclass
class Finding:
    """What the guard saw of one block's attention, or of its linears."""

    worst: float
    moves: list[str] = field(default_factory=list)


class Guard:
    """One run's, so nothing that it decides reaches the next."""

    def __init__(self, config: Config, contexts: dict[str, BlockContext]) -> None:
        self.config, self.contexts = config, contexts
        self.budgets = {kind: config.settings.budget(kind) for kind in (ATTENTION, LINEARS)}
        self.findings: dict[str, dict[str, Finding]] = {ATTENTION: {}, LINEARS: {}}
        self.samples: ErrorSamples | None = None
        self._watched_stages: set[int] = set()
        self._watching, self._turn = False, 0
        self.due = 0  # how many more forwards may be watched to get the next samples

    def context_of(self, block: str) -> BlockContext:
        context = self.contexts.setdefault(block, BlockContext(self.config))
        context.posted_sampler = None
        if self._watching and self.samples is not None:
            linears = context.linear_backend if self.budgets[LINEARS] and context.linear_backend != "exact" else None
            context.posted_sampler = ErrorSampler(
                self.samples, block, bool(self.budgets[ATTENTION]), linears, self._turn
            )
        return context

    @property
    def tells_blocks_apart(self) -> bool:
        return self._watching or any(each.moves for kind in self.findings.values() for each in kind.values())

    def begin_step(self, step: int, steps: int) -> None:
        stage = step // max(_LEAST_GAP, math.ceil(steps / _WATCHES))
        if stage not in self._watched_stages and any(self.budgets.values()):
            self._watched_stages.add(stage)
            self.due = _TRIES if any(self.findings.values()) else 1

    @contextlib.contextmanager
    def forward(self) -> Iterator[None]:
        """One forward of a step is enough."""
        if not self.due:
            yield
            return
        if self.samples is None:
            self.samples = ErrorSamples(self.config.device)
            rotation(self.config.device, self.config.dtype)  # kept from here on, so it too is made before the forward
        self._watch(True)
        try:
            yield
        finally:
            self._watch(False)
            self.due = 0 if self.samples.subjects else self.due - 1
            self._turn += bool(self.samples.subjects)

    def end_step(self) -> None:
        """Waits for the card, if there is anything to read."""
        for (block, kind), error in (self.samples.take_errors() if self.samples else {}).items():
            finding = self.findings[kind].setdefault(block, Finding(error))
            finding.worst = max(finding.worst, error)
            if error > self.budgets[kind]:
                finding.moves.append(_move(self.contexts[block], kind))
                notice(
                    f"{block}: the guard moved its {kind} to {finding.moves[-1]}, as an error of {error:.3f} is over "
                    f"the budget of {self.budgets[kind]:g}"
                )
                if finding.moves[-1] != "exact":
                    self.due = _TRIES

    def _watch(self, watching: bool) -> None:
        self._watching = watching
        for block in self.contexts:
            self.context_of(block)


def _move(context: BlockContext, kind: str) -> str:
    if kind == LINEARS:
        context.linear_backend = "exact"
    elif context.precision == "fast":
        context.precision = "accurate"
        return "accurate"
    else:
        context.attention_backend = "exact"
    return "exact"
