"""The one dispatcher. It reads what each backend declares, and what its trial on this card found."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch

from . import trials
from .backend import Backend, Call
from .cards import Card, card_of
from .decision import Decision, Selection, explained, family
from .notices import current_journal, notice
from .trials import Trial, TrialSpec
from .trials.supervisor import Progress


class BackendUnavailableError(RuntimeError):
    """A backend that was asked for by name cannot run on this machine."""


B = TypeVar("B", bound=Backend)
Decisions = dict[tuple[str, Call], Decision]  # by the backend that was asked for, and the call
_dispatchers: dict[str, "Dispatcher[Any]"] = {}


class Dispatcher(Generic[B]):
    """`auto` takes the fastest of `backends`, and a family's name the first. A plain one takes what they decline."""

    def __init__(self, operation: str, backends: Sequence[B], spec_for: Callable[[Call], TrialSpec]) -> None:
        self.operation, self.spec_for = operation, spec_for
        self.backends = {backend.name: backend for backend in backends}
        self._choices: Decisions = {}
        _dispatchers[operation] = self

    def choose(self, requested: str, call: Call) -> B:
        if not torch.compiler.is_compiling():
            return self.backends[self.decide(requested, call).chosen]
        width, *size = map(operator.index, (call.width, *call.size))  # they may have become symbolic
        facts = call.device, call.dtype, width, call.needs, tuple(size), call.lowest_memory
        return self.backends[_chosen_name(self.operation, requested, *facts)]

    def decide(self, requested: str, call: Call) -> Decision:
        journal, key = current_journal.get(), (requested, call)
        # The journal is the cache that a run's calls hit, so that knowing which were made costs them nothing.
        known = journal.decisions[self.operation] if journal else self._choices
        if (decision := known.get(key)) is None:
            decision = self._choices.get(key) or self._search(requested, call)
            if decision.lasting:
                self._choices[key] = decision
            if journal:
                known[key] = decision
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
        spec = self.spec_for(call)
        field = [each for each in self.backends.values() if each.competes(card) and not each.declines(spec.call)]
        return Trial(spec, card, tuple(field if set(able) & set(field) else able))

    def forget(self) -> None:
        self._choices = {}

    def _candidates(self, requested: str) -> list[B]:
        if requested == "auto":
            return [backend for backend in self.backends.values() if backend.automatic]
        named = [backend for name, backend in self.backends.items() if requested in (name, family(name))]
        if not named:
            families = ", ".join(dict.fromkeys(map(family, self.backends)))
            raise ValueError(f"backend must be auto or one of {families}, not {requested!r}")
        return named

    def _search(self, requested: str, call: Call) -> Decision:
        card, by_speed = card_of(call.device), requested == "auto"
        selection = Selection(self._candidates(requested), card, call, self.trial(requested, call))
        chosen = selection.winner(by_speed)
        if chosen is None:
            if not selection.some_only_decline():
                raise self._unavailable(requested, selection.barred, card)
            chosen = next(each for each in self._candidates("auto") if each.plain and not each.declines(call))
        return selection.decision(self.operation, chosen, by_speed)

    def _unavailable(self, requested: str, causes: dict[str, str], card: Card) -> BackendUnavailableError:
        return BackendUnavailableError(
            f"The {self.operation} backend {requested!r} cannot run here: {explained(causes, card)}. "
            "Choose 'auto' to use the best one that can."
        )


def hold_trials(wanted: Sequence[Trial | None], before: Callable[[], Progress] | None = None) -> None:
    """Holds them now and together, rather than each when its first call comes."""
    if trials.hold([trial for trial in wanted if trial is not None], before):
        _forget_decisions()


def measure_again() -> None:
    """Forgets every result, the stored ones too."""
    trials.forget()
    _forget_decisions()


def _forget_decisions() -> None:
    for dispatcher in _dispatchers.values():
        dispatcher.forget()


@torch.compiler.assume_constant_result  # takes plain values only, so that torch.compile can decide while tracing
def _chosen_name(operation: str, requested: str, *facts: Any) -> str:
    return _dispatchers[operation].decide(requested, Call(*facts)).chosen
