"""Compares a few of a block's tokens with exact arithmetic, in a forward that the guard samples."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...kernels import linear
from ...kernels.attention.backend import sample_positions
from ...kernels.attention.exact_rows import ExactRows
from ...kernels.linear.operands import Int8Weight, Rows, Weight
from ..settings import ATTENTION, LINEARS

_TOKENS, _OUTPUTS = 16, 256
_MOST_SAMPLES = 8192


class ErrorSamples:
    """They stay on the card until the step ends, so that no forward waits for one.

    Their memory is taken beforehand, as the host's allocation recorder lets nothing outlive a forward.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._norms = torch.empty(_MOST_SAMPLES, 2, device=device)
        self.subjects: list[tuple[str, str]] = []  # a block, and ATTENTION or LINEARS
        self.most_bytes = 0
        self._gauged_block: str | None = None

    def note_memory(self, block: str) -> None:
        """Asking is slow, and the first block to run speaks for the others."""
        self._gauged_block = self._gauged_block or block
        if block == self._gauged_block and self._norms.is_cuda:
            counters = torch.cuda.memory_stats_as_nested_dict(self._norms.device)  # memory_allocated is slower still
            self.most_bytes = max(self.most_bytes, counters["allocated_bytes"]["all"]["current"])

    def add(self, block: str, kind: str, found: Tensor, expected: Tensor) -> None:
        if len(self.subjects) < _MOST_SAMPLES:
            for x, norm in zip((found - expected, expected), self._norms[len(self.subjects)], strict=True):
                torch.linalg.vector_norm(x, dtype=torch.float32, out=norm)
            self.subjects.append((block, kind))

    def take_errors(self) -> dict[tuple[str, str], float]:
        """Relative L2: of attention over all its groups of heads, and of the worst linear."""
        norms: dict[tuple[str, str], list[list[float]]] = {}
        for subject, pair in zip(self.subjects, self._norms[: len(self.subjects)].tolist(), strict=True):
            norms.setdefault(subject, []).append(pair)
        self.subjects = []
        return {subject: _error(pairs, pooled=subject[1] == ATTENTION) for subject, pairs in norms.items()}


def _error(norms: list[list[float]], pooled: bool) -> float:
    if pooled:
        norms = [[math.hypot(*column) for column in zip(*norms, strict=True)]]
    # A result of zeros has no relative error, and what is not finite stops the run elsewhere.
    return max(
        (difference / size for difference, size in norms if size and math.isfinite(difference + size)), default=0.0
    )


@dataclass(frozen=True)
class SampledTokens:
    sampler: "ErrorSampler"
    positions: Sequence[int]  # ascending
    index: Tensor  # the same, on the card

    def within(self, part: slice) -> tuple[slice, Tensor]:
        """Which of them lie in this part of the sequence, and where in it."""
        among = slice(bisect_left(self.positions, part.start), bisect_left(self.positions, part.stop))
        return among, self.index[among] - part.start


@dataclass(frozen=True)
class ErrorSampler:
    """One block's. The tokens depend on the length alone, so no choice of chunks changes what the guard decides."""

    samples: ErrorSamples
    block: str
    checks_attention: bool
    linear_backend: str | None  # None where the linears go unchecked
    turn: int  # how many of the run's forwards were sampled before

    def tokens(self, count: int) -> SampledTokens:
        positions = range(count)[sample_positions(count, _TOKENS)]
        return SampledTokens(
            self, positions, torch.arange(positions.start, count, positions.step, device=self.samples.device)
        )

    def linear(self, rows: Rows, *weights: Weight) -> None:
        """Linears that read the same rows share most of their error, so they take turns."""
        weight = weights[self.turn % len(weights)]
        if self.linear_backend is not None and isinstance(weight, Int8Weight) and len(rows.x):
            some = weight.outputs(0, _OUTPUTS)
            found = linear.apply(rows, some, backend=self.linear_backend)
            self.samples.add(self.block, LINEARS, found, linear.EXACT.multiply(rows, some, None, None))

    def attention(self, found: Tensor, exact: ExactRows) -> None:
        self.samples.add(self.block, ATTENTION, found, exact.result())

    def whole_attention(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None, found: Tensor) -> None:
        """`q` and `found` hold only the sampled tokens. All are one sequence's."""
        exact = ExactRows(q, q.shape[2] ** -0.5 if scale is None else scale)
        exact.add(k, v)
        self.attention(found, exact)
