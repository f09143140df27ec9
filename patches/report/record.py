"""Notes what a sampling run did, as it starts and ends. A record holds no tensor and no module."""

import weakref
from collections import Counter
from dataclasses import dataclass

import torch

from ...kernels import attention, linear, notices
from ...kernels.dispatch import Decisions
from ..guard.guard import Finding, Guard
from ..settings import Module, Patcher, settings_of


@dataclass(frozen=True)
class Memory:
    """PyTorch's counters, in bytes. Its peak belongs to the whole process, and is not ours to reset."""

    held_before: int
    peak_before: int
    peak_after: int
    sampled: int  # the most that the guard saw inside a block; 0 if it watched none


@dataclass(frozen=True)
class Record:
    attention: Decisions
    linear: Decisions
    blocks: Counter[str]
    layers: Counter[str]
    weight_patches: Counter[str]
    fallbacks: list[str]
    memory: Memory | None  # None where PyTorch counts none
    compiled: bool
    findings: dict[tuple[str, str], Finding]


_records: "weakref.WeakKeyDictionary[Patcher | Module, Record]" = weakref.WeakKeyDictionary()


def last_run(model: Patcher) -> Record | None:
    return _records.get(model) or _records.get(model.model)


def keep(model: Module, record: Record) -> None:
    """For a model whose modules are its own."""
    _records[model] = record


def keep_for_clones(model: Patcher, record: Record) -> None:
    """Other nodes may stand between Thyme's last one and the sampler, and the report may be wired to any of them."""
    settings = settings_of(model)
    while model is not None and settings_of(model) is settings:
        _records[model] = record
        model = model.parent


class Recorder:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        notices.forget_recent()
        self.before = self._held_and_peak()

    def watch_backends(self) -> None:
        """Only once our forwards are in place: checking them and placing LoRAs call kernels too."""
        attention.dispatcher.forget_recent()
        linear.dispatcher.forget_recent()

    def record(
        self,
        guard: Guard | None = None,
        blocks: Counter[str] | None = None,
        layers: Counter[str] | None = None,
        weight_patches: Counter[str] | None = None,
        compiled: bool = False,
    ) -> Record:
        after, sampled = self._held_and_peak(), guard.readings.most_bytes if guard and guard.readings else 0
        return Record(
            attention.dispatcher.recent(),
            linear.dispatcher.recent(),
            Counter(blocks),
            Counter(layers),
            Counter(weight_patches),
            notices.recent(),
            Memory(*self.before, after[1], sampled) if self.before and after else None,
            compiled,
            {} if guard is None else guard.findings,
        )

    def _held_and_peak(self) -> tuple[int, int] | None:
        if self.device.type != "cuda":
            return None
        return torch.cuda.memory_allocated(self.device), torch.cuda.max_memory_allocated(self.device)
