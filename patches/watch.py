"""Compares a few of a block's tokens with exact arithmetic, in a forward that the guard watches."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..kernels import linear
from ..kernels.attention.backend import sample_positions
from ..kernels.attention.exact_rows import ExactRows
from ..kernels.linear.operands import Int8Weight, Rows, Weight
from .settings import ATTENTION, LINEARS

_TOKENS, _OUTPUTS = 16, 256
_MOST_READINGS = 8192


class Readings:
    """They stay on the card until the step ends, so that no forward waits for one.

    Their memory is taken beforehand, as the host's allocation recorder lets nothing outlive a forward.
    """

    def __init__(self, device: torch.device) -> None:
        self._squares = torch.empty(_MOST_READINGS, 2, device=device)
        self.subjects: list[tuple[str, str]] = []  # a block, and ATTENTION or LINEARS
        self.most_bytes = 0

    def note_memory(self) -> None:
        if self._squares.is_cuda:
            counters = torch.cuda.memory_stats_as_nested_dict(self._squares.device)  # memory_allocated is slow
            self.most_bytes = max(self.most_bytes, counters["allocated_bytes"]["all"]["current"])

    def add(self, block: str, kind: str, found: Tensor, expected: Tensor) -> None:
        if len(self.subjects) < _MOST_READINGS:
            both = torch.stack([found - expected, expected]).float().flatten(1)
            # A card takes 40 ms to load PyTorch's norms, and has its sums already.
            torch.sum(both * both, 1, out=self._squares[len(self.subjects)])
            self.subjects.append((block, kind))

    def take_errors(self) -> dict[tuple[str, str], float]:
        """Relative L2: of attention over all its groups of heads, and of the worst linear."""
        squares: dict[tuple[str, str], list[list[float]]] = {}
        for subject, pair in zip(self.subjects, self._squares[: len(self.subjects)].tolist(), strict=True):
            squares.setdefault(subject, []).append(pair)
        self.subjects = []
        return {subject: _error(pairs, pooled=subject[1] == ATTENTION) for subject, pairs in squares.items()}


def _error(squares: list[list[float]], pooled: bool) -> float:
    if pooled:
        squares = [[sum(column) for column in zip(*squares, strict=True)]]
    # A result of zeros has no relative error, and what is not finite stops the run elsewhere.
    ratios = (difference / size for difference, size in squares if size and math.isfinite(difference + size))
    return math.sqrt(max(ratios, default=0.0))


@dataclass(frozen=True)
class Watch:
    """One block's. The tokens depend on the length alone, so no choice of chunks changes what the guard decides."""

    readings: Readings
    block: str
    checks_attention: bool
    linear_backend: str | None  # None where the linears go unchecked

    def tokens(self, count: int) -> slice:
        return sample_positions(count, _TOKENS)

    def among(self, chunk: Tensor, part: slice, count: int) -> Tensor:
        """A copy of the sampled tokens that fall in `part` of the sequence, which `chunk` holds."""
        tokens = self.tokens(count)
        return chunk[(tokens.start - part.start) % tokens.step :: tokens.step].clone()

    def linear(self, rows: Rows, weight: Weight) -> None:
        if self.linear_backend is not None and isinstance(weight, Int8Weight):
            some = weight.outputs(0, _OUTPUTS)
            found = linear.apply(rows, some, backend=self.linear_backend)
            self.readings.add(self.block, LINEARS, found, linear.EXACT.multiply(rows, some, None, None))

    def attention(self, found: Tensor, exact: ExactRows) -> None:
        self.readings.add(self.block, ATTENTION, found, exact.result())

    def whole_attention(self, q: Tensor, k: Tensor, v: Tensor, scale: float, found: Tensor) -> None:
        """`q` and `found` hold only the sampled tokens. All are one sequence's."""
        exact = ExactRows(q, scale)
        exact.add(k, v)
        self.attention(found, exact)
