"""No kernel runs unchecked. A trial checks and times each candidate on this card, in a child process, once."""

from collections.abc import Callable, Sequence

from . import store
from .result import TrialResult, TrialResults
from .spec import Check, Trial, TrialSpec
from .supervisor import Progress, supervise

__all__ = ["ROOM", "Check", "Trial", "TrialResult", "TrialResults", "TrialSpec", "forget", "hold", "results"]

ROOM = 2 << 30  # the bytes that a child needs on the card, its context included

_known: dict[Trial, TrialResults] = {}


def results(trial: Trial) -> TrialResults:
    if trial not in _known:
        hold([trial])
    return _known[trial]


def hold(trials: Sequence[Trial], before: Callable[[], Progress] | None = None) -> bool:
    """Holds, in one child, those that have no lasting results yet, and says whether anything was learned.

    `before` is called if a child is needed. It can make room on the card, and gives a function that shows the progress.
    """
    unsettled = [trial for trial in dict.fromkeys(trials) if trial not in _known or not _lasting(_known[trial])]
    stored = {trial: found for trial in unsettled if (found := store.read(trial))}
    _known.update(stored)
    if missing := [trial for trial in unsettled if trial not in stored]:
        for trial, found in zip(missing, supervise(missing, before() if before else None), strict=True):
            _known[trial] = found
            if _lasting(found) and not any(result.disturbed for result in found.values()):
                store.write(trial, found)
    return bool(unsettled)


def forget() -> None:
    _known.clear()
    store.clear()


def _lasting(found: TrialResults) -> bool:
    return all(result.lasting for result in found.values())
