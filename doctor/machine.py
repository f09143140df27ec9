"""The versions, the cards, and each backend's state on each card."""

from dataclasses import dataclass

import torch

from ..kernels import attention, linear
from ..kernels.advice import advice
from ..kernels.backend import Backend
from ..kernels.cards import Card, card_of
from ..kernels.decision import UNTRIED
from ..kernels.versions import versions
from . import checks
from .checks import Outcome


@dataclass(frozen=True)
class BackendState:
    operation: str
    name: str
    available: bool
    reason: str

    def __str__(self) -> str:
        return (
            f"  {self.operation:10} {self.name:16} {'available' if self.available else 'unavailable':12} {self.reason}"
        )


@dataclass(frozen=True)
class Device:
    device: str
    card: Card
    advice: str | None
    backends: list[BackendState]
    trials: list[Outcome]

    def __str__(self) -> str:
        arch = f", sm{self.card.arch}, {self.card.multiprocessors} multiprocessors" if self.card.arch else ""
        states = "\n".join([f"{self.device}: {self.card.name}{arch}", *map(str, self.backends)])
        return "\n\n".join([states, *map(str, self.trials), *([f"{self.advice}."] if self.advice else [])])


@dataclass(frozen=True)
class Machine:
    versions: dict[str, str | None]
    devices: list[Device]

    def __str__(self) -> str:
        versions = "\n".join(f"{name:15} {version or 'none'}" for name, version in self.versions.items())
        return "\n\n".join([versions, *map(str, self.devices)])


def examine() -> Machine:
    return Machine(versions(), [_examine_device(device) for device in _devices()])


def _devices() -> list[torch.device]:
    if torch.cuda.is_available():
        return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return [torch.device("mps" if torch.backends.mps.is_available() else "cpu")]


def _examine_device(device: torch.device) -> Device:
    card, outcomes = card_of(device), checks.outcomes(device)
    states = [
        _state(dispatcher.operation, backend, card, outcomes)
        for dispatcher in (attention.dispatcher, linear.dispatcher)
        for backend in dispatcher.backends.values()
    ]
    return Device(str(device), card, advice(card), states, outcomes)


def _state(operation: str, backend: Backend, card: Card, outcomes: list[Outcome]) -> BackendState:
    """No other package is imported here, where a broken one could end the process: its trial has done that."""
    results = [
        each.results[backend.name] for each in outcomes if each.operation == operation and backend.name in each.results
    ]
    if backend.plain or any(result.cause is None for result in results):
        return BackendState(
            operation, backend.name, True, "`auto` may pick it" if backend.automatic else "only by name"
        )
    cause = results[0].cause if results else backend.support.rules_out_card(card)
    return BackendState(operation, backend.name, False, cause or UNTRIED)
