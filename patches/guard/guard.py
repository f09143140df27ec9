"""Watches a few forwards of a run on the user's own data. A block that strays moves to closer arithmetic, and the
forward is run again."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

import torch

from ...kernels.linear.rotation import rotation
from ...kernels.notices import notice, remark
from ..blocks.context import BlockContext, Config
from ..blocks.layout import Layout
from ..settings import ATTENTION, LINEARS, SPARSE
from . import levels
from .sampler import ErrorSampler
from .samples import Error, ErrorSamples, Kept

_WATCHES, _LEAST_GAP = 3, 3  # watched steps in a run, and the fewest steps from one to the next
_TRIES = 3  # a cache may skip the blocks of the forward that is watched
# Of thousands of sparse heads, some are a little over their budget in any step. Those only get more from then on.
_FAR_OVER = 2
_MOST_HEADS = 1 << 14  # in all blocks

Result = TypeVar("Result")


@dataclass
class Finding:
    """What the guard saw of one block's dense attention, its sparse attention, or its linears."""

    worst: float = 0.0  # of any segment and head
    latest: float = 0.0  # the same, in the last forward that was watched
    kept: float | None = None  # the share of key blocks, in that forward
    moves: list[str] = field(default_factory=list)


class Guard:
    """One run's, so nothing that it decides reaches the next."""

    def __init__(self, config: Config, contexts: dict[str, BlockContext]) -> None:
        self.config, self.contexts = config, contexts
        self.findings: dict[str, dict[str, Finding]] = {ATTENTION: {}, SPARSE: {}, LINEARS: {}}
        self.budgets = {kind: config.settings.budget(kind) for kind in self.findings}
        self.samples: ErrorSamples | None = None
        self.layout: Layout | None = None
        self.in_sparse_step = self.watching = False
        self.due = 0  # how many more forwards may be watched to get the next samples
        self.repeats = self.calls = self._turn = 0
        self.names_of_calls: dict[int, str | None] = {}  # of attention, for compiled code; None is cross-attention
        self._watched_stages: set[tuple[int, bool]] = set()
        self._shares = torch.empty(_MOST_HEADS, device=config.device) if self.budgets[SPARSE] else None

    def context_of(self, block: str) -> BlockContext:
        context = self.contexts.setdefault(block, BlockContext(self.config))
        return self.post(context, block if self.watching else None)

    def post(self, context: BlockContext, watched_as: str | None = None) -> BlockContext:
        context.posted_layout, context.in_sparse_step, context.posted_sampler = self.layout, self.in_sparse_step, None
        if watched_as is not None and self.samples is not None:
            sampler = ErrorSampler(self.samples, watched_as, self.config.settings, context.linear_backend, self._turn)
            context.posted_sampler = sampler
        return context

    @property
    def tells_blocks_apart(self) -> bool:
        return self.watching or any(each.moves for kind in self.findings.values() for each in kind.values())

    def begin_step(self, step: int, steps: int) -> None:
        """The first sparse step is watched too."""
        stage = step // max(_LEAST_GAP, math.ceil(steps / _WATCHES)), self.in_sparse_step and bool(self.budgets[SPARSE])
        if stage not in self._watched_stages and any(self.budgets.values()):
            self._watched_stages.add(stage)
            self.due = _TRIES if any(self.findings.values()) else 1

    @contextlib.contextmanager
    def forward(self, layout: Layout | None) -> Iterator[None]:
        """One forward of a step is enough."""
        self.layout, self.calls, turn = layout, 0, self._turn
        if self.due and self.samples is None:
            self.samples = ErrorSamples(self.config.device)
            rotation(self.config.device, self.config.dtype)  # kept from here on, so it too is made before the forward
        self._watch(bool(self.due))
        try:
            yield
        finally:
            if self.watching:
                self._watch(False)
                self.due = 0 if self._turn > turn else self.due - 1

    def within_budget(self, run: Callable[[], Result]) -> Result:
        """What `run` gives, once no block is over its budget. Each repeat follows a move, so they come to an end."""
        while True:
            result = run()
            if not self.must_repeat():
                return result
            del result

    def must_repeat(self) -> bool:
        """Judges what was sampled since it was last asked. That waits for the card."""
        if not self.watching or (samples := self.samples) is None:
            return False
        kept, samples.kept = samples.kept, {}
        if not (samples.comparisons or kept):
            return False
        found: dict[tuple[str, str], list[Error]] = {}
        for error in samples.read():
            if self.budgets[error.kind]:
                found.setdefault((error.block, error.kind), []).append(error)
        repeat = [self._judge(*subject, errors, kept.get(subject[0])) for subject, errors in found.items()]
        self.calls, self.repeats, self._turn = 0, self.repeats + any(repeat), self._turn + 1
        self._watch(True)
        return any(repeat)

    def _judge(self, block: str, kind: str, errors: list[Error], kept: Kept | None) -> bool:
        """Whether the forward is spoilt."""
        worst = max(errors, key=lambda each: max(each.by_head))
        error, budget, context = max(worst.by_head), self.budgets[kind], self.contexts[block]
        finding = self.findings[kind].setdefault(block, Finding())
        finding.worst, finding.latest = max(finding.worst, error), error
        shares = kept.shares() if kept and kind == SPARSE else []
        finding.kept = sum(shares) / len(shares) if shares else None
        if error <= budget:
            return False
        if kind == LINEARS:
            level = context.linear_backend = "exact"
        elif kind == ATTENTION:
            level = levels.move_dense_attention(context)
        elif kept and kept.shares_by_head and self._give_more(block, shares, errors):
            finding.moves.append("more key blocks")
            remark(f"heads whose sparse attention is off by more than {budget:g} get more key blocks")
            return error > _FAR_OVER * budget
        else:
            level, context.may_be_sparse = "dense", False
        finding.moves.append(level)
        head = f"head {worst.by_head.index(error)}" * (kind != LINEARS)
        where = " of ".join(filter(None, (head, worst.segment and f"the {worst.segment} tokens")))
        notice(
            f"{block}: the guard moved its {kind} to {level}, as an error of {error:.3f}{f' in {where}' * bool(where)} "
            f"is over the budget of {budget:g}"
        )
        return True

    def _give_more(self, block: str, shares: list[float], errors: list[Error]) -> bool:
        asked, context, heads = self.config.settings.sparse, self.contexts[block], len(shares)
        if asked is None or self._shares is None:
            return False
        by_head = [max(head) for head in zip(*(each.by_head for each in errors), strict=True)]
        wanted = levels.larger_shares(shares, by_head, asked.budget, asked.keep)
        if wanted is None or (context.least_shares is None and len(self._shares) < heads):
            return False
        if context.least_shares is None:
            context.least_shares, self._shares = self._shares[:heads].zero_(), self._shares[heads:]
        context.least_shares.copy_(context.least_shares.cpu().maximum(torch.tensor(wanted)))
        return True

    def _watch(self, watching: bool) -> None:
        self.watching = watching
        for block in self.contexts:
            self.context_of(block)
