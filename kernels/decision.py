"""Which of the candidates takes one call, and why each other does not."""

from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from . import trials
from .advice import advice
from .backend import Backend, Call
from .cards import Card
from .jit import KernelError, is_out_of_memory
from .trials import Trial

NEAR_TIE = 1.05  # among times this close to the best, the closer and then the smaller backend wins
UNTRIED = "it is tried only where Thyme's kernels cannot be compiled"


class Decision(NamedTuple):
    chosen: str
    passed_over: dict[str, str]  # why, for other candidates
    fallback: str | None  # what the user must be told
    speedup: float | None  # over exact, where both were timed
    seconds: float | None = None  # as its trial predicts
    lasting: bool = True  # False where a better backend did not load, for a full card


class Selection:
    """`candidates` are in order of preference. `barred` says why any cannot take the call."""

    def __init__(self, candidates: Sequence[Backend], card: Card, call: Call, trial: Trial | None) -> None:
        self.candidates, self.card, self.call = candidates, card, call
        self.results, self.ladder = ({}, ()) if trial is None else (trials.results(trial), trial.spec.ladder)
        self.size = call.size if trial is None else trial.spec.on_ladder(call.size)
        passed = {name: result for name, result in self.results.items() if result.cause is None}
        self.seconds = {name: result.seconds_at(self.ladder, self.size) for name, result in passed.items()}
        self.met_a_full_card = False
        self.barred = {each.name: cause for each in candidates if (cause := self._why_barred(each))}

    def winner(self, by_speed: bool) -> Backend | None:
        while fit := [each for each in self.candidates if each.name not in self.barred]:
            best = self._fastest(fit) if by_speed else fit[0]
            # Only now is another package imported in this process, and only the one that will run.
            if (cause := self._why_unloadable(best)) is None:
                return best
            self.barred[best.name] = cause
        return None

    def some_only_decline(self) -> bool:
        """Whether any is barred by what this call asks, rather than by the machine."""
        return any(each.declines(self.call) == self.barred[each.name] for each in self.candidates)

    def decision(self, operation: str, chosen: Backend, by_speed: bool) -> Decision:
        beaten = [each for each in self.candidates if by_speed and each is not chosen and each.name not in self.barred]
        passed_over = self.barred | {each.name: self._why_beaten(each, chosen) for each in beaten}
        told = {each.name: self.barred[each.name] for each in self._worth_a_notice(chosen)}
        causes = explained(told, self.card if chosen.plain else None)
        sibling = family(chosen.name) in map(family, told)
        ran = f"other kernels of {family(chosen.name)}" if sibling else family(chosen.name)
        fallback = f"{operation} runs on {ran}, not on {causes}" if told else None
        seconds = self.seconds.get(chosen.name)
        return Decision(chosen.name, passed_over, fallback, self._speedup(chosen), seconds, not self.met_a_full_card)

    def _why_barred(self, backend: Backend) -> str | None:
        if cause := backend.support.rules_out_card(self.card) or backend.declines(self.call):
            return cause
        if backend.plain:
            return None
        return self.results[backend.name].cause if backend.name in self.results else UNTRIED

    def _why_unloadable(self, backend: Backend) -> str | None:
        try:
            if cause := backend.unavailable(self.card):
                return cause
            backend.load(self.call)
        except KernelError as error:
            if is_out_of_memory(error):
                self.met_a_full_card = True
                return "the card had too little free memory to load it; the next run tries again"
            return str(error)
        return None

    def _fastest(self, fit: list[Backend]) -> Backend:
        timed = [each for each in fit if each.name in self.seconds]
        if not timed:
            return fit[0]
        if any(not each.plain and not self.results[each.name].weakness for each in timed):
            timed = [each for each in timed if not self.results[each.name].weakness]
        if self.call.lowest_memory:
            timed = [each for each in timed if each.frugal] or timed
        limit = NEAR_TIE * min(self.seconds[each.name] for each in timed)
        tied = [each for each in timed if self.seconds[each.name] <= limit]
        return min(tied, key=self._rank_in_a_tie)

    def _rank_in_a_tie(self, backend: Backend) -> tuple[float, bool, float]:
        """Small calls tie because they wait for Python, so the largest that was timed tells the kernels apart."""
        result = self.results[backend.name]
        return round(result.error, 2), not backend.frugal, result.seconds[-1]

    def _why_beaten(self, backend: Backend, chosen: Backend) -> str:
        if not {backend.name, chosen.name} <= self.seconds.keys():
            return "it is a last resort"
        if self.call.lowest_memory and chosen.frugal and not backend.frugal:
            return "it would hold 16-bit K and V, where the least memory is wanted"
        ratio = self.seconds[backend.name] / self.seconds[chosen.name]
        if ratio >= 1:
            return f"it takes {ratio:.2f} times as long"
        return (
            self.results[backend.name].weakness
            or "it is as fast here, but further from exact, larger, or slower in a large call"
        )

    def _worth_a_notice(self, chosen: Backend) -> list[Backend]:
        """Those that failed their trial, and those that stand before the first that can run."""
        ahead = list(
            takewhile(lambda each: each.name in self.barred and not (each.plain and each.automatic), self.candidates)
        )
        # A backend that was never meant for this card is no fallback, unless none was.
        meant = [each for each in ahead if not each.support.rules_out_card(self.card)]
        barred = [each for each in self.candidates if each.name in self.barred and each.name in self.results]
        return (meant or (ahead if chosen.plain else [])) + [each for each in barred if self.results[each.name].failed]

    def _speedup(self, chosen: Backend) -> float | None:
        """Of the operation alone: a fourth size says what comes before it."""
        if not {"exact", chosen.name} <= self.seconds.keys():
            return None
        exact, own = (self.results[name].seconds_at(self.ladder, self.size[:3]) for name in ("exact", chosen.name))
        return exact / own


def family(name: str) -> str:
    """As the selector's menu has it."""
    return name.split("-")[0]


def telling(causes: dict[str, str]) -> dict[str, list[str]]:
    """By family, in its kernels' order. Those for other cards explain least, so they count only if all are."""
    found = {}
    for name in dict.fromkeys(map(family, causes)):
        own = [cause for each, cause in causes.items() if family(each) == name]
        found[name] = [cause for cause in own if not cause.startswith(("it has no kernel", "it needs a"))] or own[:1]
    return found


def explained(causes: dict[str, str], card: Card | None) -> str:
    """Each backend's causes, and any advice for the card."""
    names_by_cause: dict[str, list[str]] = {}
    for name, found in telling(causes).items():
        names_by_cause.setdefault("; ".join(dict.fromkeys(found)), []).append(name)
    listed = "; ".join(f"{' or '.join(names)} ({cause})" for cause, names in names_by_cause.items())
    return f"{listed}. {cure}" if causes and card and (cure := advice(card)) else listed
