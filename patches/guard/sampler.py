"""Compares a few of a block's tokens with exact arithmetic, in a forward that the guard watches."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...kernels import linear
from ...kernels.attention.backend import sample_positions
from ...kernels.attention.exact_rows import exact_rows
from ...kernels.linear.operands import Int8Weight, Rows, Weight
from ..blocks.layout import Layout
from ..settings import ATTENTION, LINEARS, SPARSE, Settings
from .samples import ErrorSamples, Kept

_TOKENS, _OUTPUTS = 16, 256  # of each kind of segment, and of a linear
_SPARSE_TOKENS = 48  # its error differs far more from query to query
# Summaries get right what all queries share, which would hide that they lose what tells one query from another. So
# sparse attention is judged with this much of the mean output taken off; the rest spares a head that hardly varies.
_CENTRING = 0.9


@dataclass(frozen=True)
class ErrorSampler:
    """One block's. The tokens depend on the layout alone, so no choice of chunks changes what the guard decides."""

    samples: ErrorSamples
    block: str
    settings: Settings
    linear_backend: str
    turn: int  # how many of the run's forwards were watched before

    @property
    def is_sparse(self) -> bool:
        return self.block in self.samples.kept

    @property
    def checks_attention(self) -> bool:
        return bool(self.settings.budget(SPARSE if self.is_sparse else ATTENTION))

    def begin_sparse(self, heads: int, shares_by_head: bool) -> Tensor | None:
        """Gives what the block is to count its kept keys in."""
        if not self.is_sparse and (counts := self.samples.take(2, heads)) is not None:
            self.samples.kept[self.block] = Kept(counts.zero_(), shares_by_head)
        return self.samples.kept[self.block].counts if self.is_sparse else None

    def tokens(self, layout: Layout) -> "SampledTokens":
        kinds, runs, labels = Counter(kind for kind, _, _ in layout.segments), [], []
        for kind, start, stop in (each for each in layout.segments if each[2] > each[1]):
            sparse = self.is_sparse and stop > layout.dense
            most = max((_SPARSE_TOKENS if sparse else _TOKENS) // kinds[kind], 4)
            runs.append(range(start, stop)[sample_positions(stop - start, most)])
            labels += [(SPARSE if sparse else ATTENTION, kind)] * len(runs[-1])
        positions = [position for run in runs for position in run]
        return SampledTokens(self, positions, labels, self.samples.on_card(tuple(positions)))


@dataclass(frozen=True)
class SampledTokens:
    sampler: ErrorSampler
    positions: Sequence[int]  # ascending
    labels: Sequence[tuple[str, str]]  # each one's kind of attention, and segment
    index: Tensor  # the positions, on the card

    def within(self, part: slice) -> tuple[slice, Tensor]:
        """Which of them lie in this part of the sequence, and where in it."""
        among = slice(bisect_left(self.positions, part.start), bisect_left(self.positions, part.stop))
        return among, self.sampler.samples.on_card(tuple(position - part.start for position in self.positions[among]))

    def linear(self, rows: Rows, *weights: Weight, among: slice = slice(None)) -> None:
        """Linears that read the same rows share most of their error, so they take turns."""
        sampler, weight = self.sampler, weights[self.sampler.turn % len(weights)]
        if sampler.settings.budget(LINEARS) and isinstance(weight, Int8Weight) and len(rows.x):
            some = Int8Weight(
                weight.codes[:_OUTPUTS],
                weight.scales[:_OUTPUTS],
                sliced_from=weight.sliced_from or weight.codes.shape[0],
            )
            if (backend := linear.backend_for(rows, some, sampler.linear_backend)) is not linear.EXACT:
                labels = [(LINEARS, kind) for _, kind in self.labels[among]]
                sampler.samples.add(sampler.block, labels, backend.error_and_product(rows, some).unsqueeze(2))

    def attention(self, found: Tensor, expected: Tensor, more_heads: bool = False) -> None:
        sparse = sum(kind == SPARSE for kind, _ in self.labels)
        both = torch.stack([found - expected, expected])
        if sparse > 1:
            both[1, -sparse:] -= _CENTRING * expected[-sparse:].mean(0)
        self.sampler.samples.add(self.sampler.block, self.labels, both, more_heads)

    def whole_attention(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, found: Tensor, more_heads: bool = False
    ) -> None:
        """`q` and `found` hold only the sampled tokens. All are one sequence's."""
        self.attention(found, exact_rows(q, k, v, scale), more_heads)
