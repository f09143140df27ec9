"""What a trial found out about one backend."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

from .exam import Ladder, Size


class Verdict(NamedTuple):
    cause: str | None = None  # why it may not run, with the cure
    failed: bool = False  # it was launched and went wrong, rather than being absent
    lasting: bool = True  # False where the cause is not the backend's, such as a full card
    error: float = 0.0  # its largest, against float32
    seconds: Sequence[float] = ()  # at each rung of the ladder, the last dimension changing fastest

    def seconds_at(self, ladder: Ladder, size: Size) -> float:
        """A call's time is linear in each dimension of its size, so it is read off the line through the nearest rungs.

        Below the ladder it is the time at the first rung, and for dimensions that `size` leaves out, at the last.
        """
        times = self.seconds
        for dimension, rungs in enumerate(ladder):
            wanted = max(rungs[0], size[dimension]) if dimension < len(size) else rungs[-1]
            above = min(bisect.bisect_left(rungs, wanted), len(rungs) - 1)
            below, stride = max(above - 1, 0), len(times) // len(rungs)
            share = (wanted - rungs[below]) / max(rungs[above] - rungs[below], 1)
            pairs = ((times[below * stride + at], times[above * stride + at]) for at in range(stride))
            # Noise can tilt a flat line downward.
            times = [max(low + share * (high - low), min(low, high)) for low, high in pairs]
        return times[0]


Verdicts = dict[str, Verdict]  # by the backend's name
