"""Times a run's steps. Each prediction ends by waiting for its result, so the wall clock is the card's."""

import statistics
import time
from collections import defaultdict
from typing import NamedTuple


class Timing(NamedTuple):
    ended: float  # as time.time() has it
    seconds: float  # from the first step's start to the last one's end
    steps: int  # up to the last that was finished
    planned_steps: int
    sparse_steps: int  # that were within the sparse node's percentages
    seconds_a_step: float  # the median, as the first step may load the weights


class Clock:
    def __init__(self) -> None:
        self._steps: defaultdict[int, float] = defaultdict(float)
        self._sparse: set[int] = set()
        self._first = self._begun = self._last = 0.0
        self._step = self._planned = 0

    def begin(self, step: int, steps: int, is_sparse: bool) -> None:
        self._begun, self._step, self._planned = time.perf_counter(), min(step, steps - 1), steps
        self._first = self._first or self._begun
        if is_sparse:
            self._sparse.add(self._step)

    def end(self) -> None:
        self._last = time.perf_counter()
        self._steps[self._step] += self._last - self._begun

    def timing(self) -> Timing:
        steps, median = max(self._steps, default=-1) + 1, statistics.median_low(self._steps.values() or [0.0])
        return Timing(time.time(), max(self._last - self._first, 0), steps, self._planned, len(self._sparse), median)
