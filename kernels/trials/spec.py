"""What an operation asks of its backends in a trial."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backend import Backend, Call
from ..cards import Card
from ..jit import Variant

Size = tuple[int, ...]
Ladder = tuple[Size, ...]  # for each dimension of a call's size, the values at which it is timed


class Check(NamedTuple):
    name: str  # worded to fit "on ..."
    inputs: Sequence[Tensor]  # which must come back unchanged
    run: Callable[[Any], Tensor]  # takes the backend
    expected: Tensor  # float32, on the CPU
    bound: float  # of the relative error
    hard: bool = False  # another package's kernel that passes its bound is only weak here, not wrong


@dataclass(frozen=True)
class TrialSpec(ABC):
    call: Call  # what all the calls that it speaks for have in common
    ladder: Ladder

    @staticmethod
    def on_ladder(size: Size) -> Size:
        """The size whose time speaks for a call's."""
        return size

    @cached_property
    def generator(self) -> torch.Generator:
        return torch.Generator()

    def noise(self, *shape: int) -> Tensor:
        """The same on every card."""
        return torch.randn(shape, generator=self.generator).to(self.call.device, self.call.dtype)

    def bulk(self, *shape: int) -> Tensor:
        """Quick to make, for timing."""
        return torch.randn(shape, device=self.call.device, dtype=self.call.dtype)

    @abstractmethod
    def variants(self, arch: int) -> list[Variant]:
        """The kernels of ours that it reaches, so that they can be compiled side by side."""

    @abstractmethod
    def checks(self) -> Iterator[Check]:
        """Awkward inputs, through every kernel that a model can reach."""

    @abstractmethod
    def workload(self, size: Size) -> Callable[[Any], object]:
        """What is timed. It takes the backend."""


class Trial(NamedTuple):
    spec: TrialSpec
    card: Card
    backends: tuple[Backend, ...]
