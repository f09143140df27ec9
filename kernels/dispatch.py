"""The one dispatcher. A backend declares what it supports as data, and this reads it."""

import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from .cards import Card, card_of
from .jit import KernelError
from .notices import notice

HALF_DTYPES = (torch.bfloat16, torch.float16)
TENSOR_CORE_ARCHS = range(80, 1000)


class BackendUnavailableError(RuntimeError):
    """A backend that was asked for by name cannot run on this machine."""


class Call(NamedTuple):
    """The facts about a call that decide who can run it."""

    device: torch.device
    dtype: torch.dtype
    width: int  # attention's head size, or a linear's input width
    needs: tuple[str, ...] = ()  # anything beyond the plain operation, worded to fit "does not support ..."


class Decision(NamedTuple):
    chosen: str
    passed_over: dict[str, str]  # why, for each backend that was tried first
    fallback: str | None  # what the user must be told


@dataclass(frozen=True)
class Support:
    """What a backend can do. None allows anything."""

    kinds: Collection[str] | None = None
    archs: Collection[int] | None = None  # applies to NVIDIA cards only
    dtypes: Collection[torch.dtype] | None = None
    widths: Collection[int] | None = None
    features: Collection[str] | None = None

    def rules_out_card(self, card: Card) -> str | None:
        if self.kinds is not None and card.kind not in self.kinds:
            makers = " or ".join({"cuda": "an NVIDIA GPU", "hip": "an AMD GPU"}.get(kind, kind) for kind in self.kinds)
            return f"it needs {makers}, and this runs on {card.name}"
        if card.kind == "cuda" and self.archs is not None and card.arch not in self.archs:
            return f"it has no kernel for {card.name} (sm{card.arch})"
        return None

    def rules_out_call(self, call: Call) -> str | None:
        if self.dtypes is not None and call.dtype not in self.dtypes:
            return f"it does not support {call.dtype}"
        if self.widths is not None and call.width not in self.widths:
            return f"it does not support a width of {call.width}"
        missing = [need for need in call.needs if self.features is not None and need not in self.features]
        return f"it does not support {missing[0]}" if missing else None


class Backend:
    name: str  # "thyme-mma" also answers to its family's name, "thyme"
    support = Support()
    automatic = True  # whether `auto` may pick it

    def unavailable(self, card: Card) -> str | None:
        """Why this backend cannot run on the card at all, with the cure if there is one."""
        return self.support.rules_out_card(card)

    def declines(self, call: Call) -> str | None:
        """Why this backend, though available, leaves the call to another."""
        return self.support.rules_out_call(call)

    def load(self, call: Call) -> None:
        """Builds and loads what the call needs, or raises KernelError."""


B = TypeVar("B", bound=Backend)
_dispatchers: dict[str, "Dispatcher[Any]"] = {}


class Dispatcher(Generic[B]):
    """Picks among `backends`, in order of preference. `fallback` takes the calls that a named backend declines."""

    def __init__(self, operation: str, backends: Sequence[B], fallback: str) -> None:
        self.operation = operation
        self.backends = {backend.name: backend for backend in backends}
        self.fallback = fallback
        # Only recent calls are in the cache that calls hit, so that knowing which were made costs them nothing.
        self._choices: dict[tuple[str, Call], Decision] = {}
        self._earlier: dict[tuple[str, Call], Decision] = {}
        _dispatchers[operation] = self

    def choose(self, requested: str, call: Call) -> B:
        width = operator.index(call.width)  # torch.compile may have made it symbolic
        return self.backends[_chosen_name(self.operation, requested, call.device, call.dtype, width, call.needs)]

    def require(self, requested: str, device: torch.device) -> None:
        """Raises unless `requested` names a backend that can run on the device."""
        causes = {}
        for backend in self._candidates(requested):
            cause = backend.unavailable(card_of(device))
            if cause is None:
                return
            causes[backend.name] = cause
        raise self._unavailable(requested, causes)

    def chosen_name(self, requested: str, call: Call) -> str:
        decision = self._choices.get((requested, call))
        if decision is None:
            decision = self._earlier.get((requested, call)) or self._search(requested, call)
            self._choices[requested, call] = decision
            if decision.fallback is not None:
                notice(decision.fallback)
        return decision.chosen

    def recent(self, requested: str) -> dict[Call, Decision]:
        """The calls that have asked for `requested` since `forget_recent`."""
        return {call: decision for (asked, call), decision in self._choices.items() if asked == requested}

    def forget_recent(self) -> None:
        self._earlier |= self._choices
        self._choices = {}

    def _candidates(self, requested: str) -> list[B]:
        if requested == "auto":
            return [backend for backend in self.backends.values() if backend.automatic]
        named = [backend for name, backend in self.backends.items() if requested in (name, name.split("-")[0])]
        if not named:
            raise ValueError(f"backend must be auto or one of {', '.join(self.backends)}, not {requested!r}")
        return named

    def _search(self, requested: str, call: Call) -> Decision:
        card = card_of(call.device)
        broken: dict[str, str] = {}
        declined: dict[str, str] = {}
        chosen = None
        for backend in self._candidates(requested):
            if cause := backend.unavailable(card):
                broken[backend.name] = cause
            elif cause := backend.declines(call):
                declined[backend.name] = cause
            else:
                try:
                    backend.load(call)
                except KernelError as error:
                    broken[backend.name] = str(error)
                else:
                    chosen = backend.name
                    break
        if chosen is None and not declined:
            raise self._unavailable(requested, broken)
        chosen = chosen or self.fallback
        # A backend that was never meant for this card is no fallback, unless none was.
        meant = {name: cause for name, cause in broken.items() if not self.backends[name].support.rules_out_card(card)}
        causes = declined | meant or (broken if chosen == self.fallback else {})
        fallback = f"{self.operation} runs on {chosen}, not on {_listed(causes)}" if causes else None
        return Decision(chosen, broken | declined, fallback)

    def _unavailable(self, requested: str, causes: dict[str, str]) -> BackendUnavailableError:
        return BackendUnavailableError(
            f"The {self.operation} backend {requested!r} cannot run here: {_listed(causes)}. "
            "Choose 'auto' to use the best one that can."
        )


def _listed(causes: dict[str, str]) -> str:
    names_by_cause: dict[str, list[str]] = {}
    for name, cause in causes.items():
        names_by_cause.setdefault(cause, []).append(name)
    return "; ".join(f"{' or '.join(names)} ({cause})" for cause, names in names_by_cause.items())


@torch.compiler.assume_constant_result  # takes plain values only, so that torch.compile can decide while tracing
def _chosen_name(
    operation: str, requested: str, device: torch.device, dtype: torch.dtype, width: int, needs: tuple[str, ...]
) -> str:
    return _dispatchers[operation].chosen_name(requested, Call(device, dtype, width, needs))
