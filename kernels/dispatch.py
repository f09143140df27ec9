"""The one dispatcher. It reads what each backend declares, and what its trial on this card found."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from . import trials
from .advice import advice
from .backend import Backend, Call
from .cards import Card, card_of
from .jit import KernelError
from .notices import notice
from .trials import Exam, Trial, Verdicts
from .trials.supervisor import Progress

NEAR_TIE = 1.05  # among times this close to the best, the closer and then the smaller backend wins
UNTRIED = "it is tried only where Thyme's kernels cannot be compiled"


class BackendUnavailableError(RuntimeError):
    """A backend that was asked for by name cannot run on this machine."""


class Decision(NamedTuple):
    chosen: str
    passed_over: dict[str, str]  # why, for each other candidate
    fallback: str | None  # what the user must be told
    speedup: float | None  # over exact, where both were timed


B = TypeVar("B", bound=Backend)
_dispatchers: dict[str, "Dispatcher[Any]"] = {}


class Dispatcher(Generic[B]):
    """`auto` takes the fastest of `backends`, and a family's name the first. A plain one takes what they decline."""

    def __init__(self, operation: str, backends: Sequence[B], exam_for: Callable[[Call], Exam]) -> None:
        self.operation, self.exam_for = operation, exam_for
        self.backends = {backend.name: backend for backend in backends}
        # Only recent calls are in the cache that calls hit, so that knowing which were made costs them nothing.
        self._choices: dict[tuple[str, Call], Decision] = {}
        self._earlier: dict[tuple[str, Call], Decision] = {}
        _dispatchers[operation] = self

    def choose(self, requested: str, call: Call) -> B:
        if not torch.compiler.is_compiling():
            return self.backends[self.decide(requested, call).chosen]
        width, *size = map(operator.index, (call.width, *call.size))  # they may have become symbolic
        facts = call.device, call.dtype, width, call.needs, tuple(size), call.lowest_memory
        return self.backends[_chosen_name(self.operation, requested, *facts)]

    def decide(self, requested: str, call: Call) -> Decision:
        decision = self._choices.get((requested, call))
        if decision is None:
            decision = self._earlier.get((requested, call)) or self._search(requested, call)
            self._choices[requested, call] = decision
            if decision.fallback is not None:
                notice(decision.fallback)
        return decision

    def require(self, requested: str, device: torch.device) -> None:
        """Raises unless `requested` names a backend that can run on the device."""
        causes, card = {}, card_of(device)
        for backend in self._candidates(requested):
            cause = None if requested == "auto" else backend.unavailable(card)
            if cause is None:
                return
            causes[backend.name] = cause
        raise self._unavailable(requested, causes, card)

    def trial(self, requested: str, call: Call) -> Trial | None:
        """The trial that must be held before the call can be decided."""
        card, candidates = card_of(call.device), self._candidates(requested)
        able = [
            each for each in candidates if not (each.plain or each.support.rules_out_card(card) or each.declines(call))
        ]
        if not able:
            return None
        exam = self.exam_for(call)
        field = [each for each in self.backends.values() if each.competes(card) and not each.declines(exam.call)]
        return Trial(exam, card, tuple(field if set(able) & set(field) else able))

    def recent(self) -> dict[Call, Decision]:
        """The calls since `forget_recent`."""
        return {call: decision for (_, call), decision in self._choices.items()}

    def forget_recent(self) -> None:
        self._earlier |= self._choices
        self._choices = {}

    def forget(self) -> None:
        self._choices, self._earlier = {}, {}

    def _candidates(self, requested: str) -> list[B]:
        if requested == "auto":
            return [backend for backend in self.backends.values() if backend.automatic]
        named = [backend for name, backend in self.backends.items() if requested in (name, name.split("-")[0])]
        if not named:
            raise ValueError(f"backend must be auto or one of {', '.join(self.backends)}, not {requested!r}")
        return named

    def _search(self, requested: str, call: Call) -> Decision:
        card, trial, candidates = card_of(call.device), self.trial(requested, call), self._candidates(requested)
        verdicts = {} if trial is None else trials.verdicts(trial)
        ladder = () if trial is None else trial.exam.ladder
        seconds = {name: each.seconds_at(ladder, call.size) for name, each in verdicts.items() if each.cause is None}
        causes = {each.name: cause for each in candidates if (cause := _barred(each, card, call, verdicts))}
        fit = [each for each in candidates if each.name not in causes]
        while fit:
            best = _best(fit, seconds, verdicts, call.lowest_memory) if requested == "auto" else fit[0]
            # Only now is another package imported here, and only the one that will run.
            if (cause := _unloadable(best, card, call)) is None:
                break
            causes[best.name] = cause
            fit.remove(best)
        else:
            if not any(each.declines(call) == causes[each.name] for each in candidates):
                raise self._unavailable(requested, causes, card)
            best = next(each for each in self._candidates("auto") if each.plain and not each.declines(call))
        losses = {each.name: _why_beaten(each, best, seconds, call) for each in fit if each is not best}
        speedup = None
        if {"exact", best.name} <= seconds.keys():  # of the operation alone: a fourth size says what comes before it
            exact, chosen = (verdicts[name].seconds_at(ladder, call.size[:3]) for name in ("exact", best.name))
            speedup = exact / chosen
        fallback = self._fallback(best, candidates, causes, verdicts, card)
        return Decision(best.name, causes | (losses if requested == "auto" else {}), fallback, speedup)

    def _fallback(
        self, best: B, candidates: list[B], causes: dict[str, str], verdicts: Verdicts, card: Card
    ) -> str | None:
        """Speaks of those that failed their trial, and of those that stand before the first that can run."""
        first = next((place for place, each in enumerate(candidates) if each.name not in causes), len(candidates))
        ahead = [each for each in candidates[:first] if not each.plain]
        # A backend that was never meant for this card is no fallback, unless none was.
        meant = [each for each in ahead if not each.support.rules_out_card(card)]
        failed = [each for each in candidates if each.name in verdicts and verdicts[each.name].failed]
        told = {each.name: causes[each.name] for each in (meant or ahead * best.plain) + failed if each.name in causes}
        if not told:
            return None
        return f"{self.operation} runs on {best.name}, not on {_listed(told)}{_advice(card) if best.plain else ''}"

    def _unavailable(self, requested: str, causes: dict[str, str], card: Card) -> BackendUnavailableError:
        return BackendUnavailableError(
            f"The {self.operation} backend {requested!r} cannot run here: {_listed(causes)}{_advice(card)}. "
            "Choose 'auto' to use the best one that can."
        )


def hold_trials(wanted: Sequence[Trial | None], before: Callable[[], Progress] | None = None) -> None:
    """Holds them now and together, rather than each when its first call comes."""
    if trials.hold([trial for trial in wanted if trial is not None], before):
        _forget_decisions()


def measure_again() -> None:
    """Forgets every verdict, the stored ones too."""
    trials.forget()
    _forget_decisions()


def _forget_decisions() -> None:
    for dispatcher in _dispatchers.values():
        dispatcher.forget()


def _barred(backend: Backend, card: Card, call: Call, verdicts: Verdicts) -> str | None:
    verdict = verdicts.get(backend.name)
    untried = UNTRIED if verdict is None else verdict.cause
    return backend.support.rules_out_card(card) or backend.declines(call) or (None if backend.plain else untried)


def _best(fit: list[B], seconds: dict[str, float], verdicts: Verdicts, lowest_memory: bool) -> B:
    timed = [each for each in fit if each.name in seconds]
    if lowest_memory:
        timed = [each for each in timed if each.frugal] or timed
    limit = NEAR_TIE * min((seconds[each.name] for each in timed), default=math.inf)
    tied = [each for each in timed if seconds[each.name] <= limit]

    def rank(backend: B) -> tuple[float, bool, float]:
        return round(verdicts[backend.name].error, 2), not backend.frugal, seconds[backend.name]

    return min(tied, key=rank) if tied else fit[0]


def _unloadable(backend: Backend, card: Card, call: Call) -> str | None:
    try:
        if cause := backend.unavailable(card):
            return cause
        backend.load(call)
    except KernelError as error:
        return str(error)
    return None


def _why_beaten(backend: Backend, best: Backend, seconds: dict[str, float], call: Call) -> str:
    if backend.name not in seconds or best.name not in seconds:
        return "it is a last resort"
    if call.lowest_memory and best.frugal and not backend.frugal:
        return "it needs more memory than `lowest` allows"
    ratio = seconds[backend.name] / seconds[best.name]
    return f"it takes {ratio:.2f} times as long" if ratio >= 1 else "it is as fast, but further from exact or larger"


def _advice(card: Card) -> str:
    return f". {cure}" if (cure := advice(card)) else ""


def _listed(causes: dict[str, str]) -> str:
    names_by_cause: dict[str, list[str]] = {}
    for name, cause in causes.items():
        names_by_cause.setdefault(cause, []).append(name)
    return "; ".join(f"{' or '.join(names)} ({cause})" for cause, names in names_by_cause.items())


@torch.compiler.assume_constant_result  # takes plain values only, so that torch.compile can decide while tracing
def _chosen_name(operation: str, requested: str, *facts: Any) -> str:
    return _dispatchers[operation].decide(requested, Call(*facts)).chosen
