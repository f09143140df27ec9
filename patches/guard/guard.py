"""Watches a few forwards of a run on the user's own data, and moves a block that strays to closer arithmetic."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch

from ...kernels.linear.exact import rotation
from ...kernels.notices import notice
from ..blocks.context import BlockContext
from ..settings import ATTENTION, LINEARS, Settings
from .sampler import ErrorSampler, ErrorSamples

_WATCHES, _LEAST_GAP = 3, 3  # watched steps in a run, and the fewest steps from one to the next
_TRIES = 3  # a cache may skip the blocks of the forward that is watched


@dataclass
class Finding:
    """What the guard saw of one block's attention, or of its linears."""

    worst: float
    moves: list[str] = field(default_factory=list)


class Guard:
    def __init__(self, run: BlockContext, settings: Settings, device: torch.device) -> None:
        self.run, self.device = run, device
        self.budgets = {kind: settings.budget(kind) for kind in (ATTENTION, LINEARS)}
        self.blocks: dict[str, BlockContext] = {}
        self.restart()

    def restart(self) -> None:
        """Nothing that it decided in one run reaches the next."""
        self.findings: dict[tuple[str, str], Finding] = {}
        self.readings: ErrorSamples | None = None
        self._watched_stages: set[int] = set()
        self._watching, self._turn = False, 0
        self.due = 0  # how many more forwards may be watched to get the next readings
        for run in self.blocks.values():
            vars(run).update(vars(self.run))

    def run_of(self, block: str) -> BlockContext:
        """Each block has a run of its own, so that it can be moved alone."""
        if block not in self.blocks:
            self.blocks[block] = replace(self.run)
            self._post_watch(block)
        return self.blocks[block]

    @property
    def tells_blocks_apart(self) -> bool:
        return self._watching or any(finding.moves for finding in self.findings.values())

    def begin_step(self, step: int, steps: int) -> None:
        stage = step // max(_LEAST_GAP, math.ceil(steps / _WATCHES))
        if stage not in self._watched_stages and any(self.budgets.values()):
            self._watched_stages.add(stage)
            self.due = _TRIES if self.findings else 1

    @contextlib.contextmanager
    def forward(self) -> Iterator[None]:
        """One forward of a step is enough."""
        if not self.due:
            yield
            return
        if self.readings is None:
            self.readings = ErrorSamples(self.device)
            rotation(self.device, self.run.dtype)  # kept from here on, so it too is made before the forward
        self._watch(True)
        try:
            yield
        finally:
            self._watch(False)
            self.due = 0 if self.readings.subjects else self.due - 1
            self._turn += bool(self.readings.subjects)

    def end_step(self) -> None:
        """Waits for the card, if there is anything to read."""
        for (block, kind), error in (self.readings.take_errors() if self.readings else {}).items():
            finding = self.findings.setdefault((block, kind), Finding(error))
            finding.worst = max(finding.worst, error)
            if error > self.budgets[kind]:
                finding.moves.append(_move(self.blocks[block], kind))
                notice(
                    f"{block}: the guard moved its {kind} to {finding.moves[-1]}, as an error of {error:.3f} is over "
                    f"the budget of {self.budgets[kind]:g}"
                )
                if finding.moves[-1] != "exact":
                    self.due = _TRIES

    def _watch(self, watching: bool) -> None:
        self._watching = watching
        for block in self.blocks:
            self._post_watch(block)

    def _post_watch(self, block: str) -> None:
        run = self.blocks[block]
        run.posted_watch = None
        if self._watching and self.readings is not None:
            linear_backend = run.linear_backend if self.budgets[LINEARS] and run.linear_backend != "exact" else None
            run.posted_watch = ErrorSampler(
                self.readings, block, bool(self.budgets[ATTENTION]), linear_backend, self._turn
            )


def _move(run: BlockContext, kind: str) -> str:
    if kind == LINEARS:
        run.linear_backend = "exact"
    elif run.precision == "fast":
        run.precision = "accurate"
        return "accurate"
    else:
        run.attention_backend = "exact"
    return "exact"
