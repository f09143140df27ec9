"""What a trial found out about one backend."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

from .spec import Ladder, Size


class TrialResult(NamedTuple):
    cause: str | None = None  # why it may not run, with the cure
    failed: bool = False  # it was launched and went wrong, rather than being absent
    lasting: bool = True  # False where the cause is not the backend's, such as a full card
    error: float = 0.0  # its largest, against float32
    seconds: Sequence[float] = ()  # at each rung of the ladder, the last dimension changing fastest
    weakness: str | None = None  # the first hard input that it is far off on
    disturbed: bool = False  # the card was busy or full, so it holds only until this process ends

    def seconds_at(self, ladder: Ladder, size: Size) -> float:
        """A call's time is linear in each dimension of its size, so between rungs it is interpolated.

        Beyond the ladder, and for dimensions that `size` leaves out, it is the time at the ladder's end. A line drawn
        further would flatter a backend whose last rungs were still bound by Python, and so look flat.
        """
        times = self.seconds
        for dimension, rungs in enumerate(ladder):
            wanted = max(rungs[0], min(size[dimension], rungs[-1])) if dimension < len(size) else rungs[-1]
            above = bisect.bisect_left(rungs, wanted)
            below, stride = max(above - 1, 0), len(times) // len(rungs)
            share = (wanted - rungs[below]) / max(rungs[above] - rungs[below], 1)
            pairs = ((times[below * stride + at], times[above * stride + at]) for at in range(stride))
            times = [low + share * (high - low) for low, high in pairs]
        return times[0]


TrialResults = dict[str, TrialResult]  # by the backend's name
