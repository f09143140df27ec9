"""No kernel runs unchecked. A trial checks and times each candidate on this card, in a child process, once."""

from collections.abc import Callable, Sequence

from . import store
from .exam import Check, Exam, Trial
from .supervisor import Progress, supervise
from .verdict import Verdict, Verdicts

__all__ = ["ROOM", "Check", "Exam", "Trial", "Verdict", "Verdicts", "forget", "hold", "verdicts"]

ROOM = 2 << 30  # the bytes that a child needs on the card, its context included

_known: dict[Trial, Verdicts] = {}


def verdicts(trial: Trial) -> Verdicts:
    if trial not in _known:
        hold([trial])
    return _known[trial]


def hold(trials: Sequence[Trial], before: Callable[[], Progress] | None = None) -> bool:
    """Holds, in one child, those that have no lasting verdicts yet, and says whether anything was learned.

    `before` is called if a child is needed. It can make room on the card, and gives a function that shows the progress.
    """
    unsettled = [trial for trial in dict.fromkeys(trials) if trial not in _known or not _lasting(_known[trial])]
    stored = {trial: found for trial in unsettled if (found := store.read(trial))}
    _known.update(stored)
    if missing := [trial for trial in unsettled if trial not in stored]:
        for trial, found in zip(missing, supervise(missing, before() if before else None), strict=True):
            _known[trial] = found
            if _lasting(found):
                store.write(trial, found)
    return bool(unsettled)


def forget() -> None:
    _known.clear()
    store.clear()


def _lasting(found: Verdicts) -> bool:
    return all(verdict.lasting for verdict in found.values())
