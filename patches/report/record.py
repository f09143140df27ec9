"""Notes what a sampling run did, as it starts and ends. A record holds no tensor and no module."""

import weakref
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass

import torch

from ...kernels.dispatch import Decisions
from ..guard.guard import Finding
from ..models.replacement import BLOCK, LINEAR
from ..plan import Choice, Plan
from ..settings import Module, Patcher, settings_of


@dataclass(frozen=True)
class Memory:
    """PyTorch's counters, in bytes. Its peak belongs to the whole process, and is not ours to reset."""

    held_before: int
    peak_before: int
    peak_after: int = 0
    sampled: int = 0  # the most that the guard saw inside a block; 0 if it sampled none

    @classmethod
    def before(cls, device: torch.device) -> "Memory | None":
        counted = device.type == "cuda"
        return cls(torch.cuda.memory_allocated(device), torch.cuda.max_memory_allocated(device)) if counted else None

    def after(self, device: torch.device, sampled: int) -> "Memory":
        return Memory(self.held_before, self.peak_before, torch.cuda.max_memory_allocated(device), sampled)


@dataclass(frozen=True)
class Record:
    decisions: dict[str, Decisions]  # by operation
    blocks: Counter[str]
    layers: Counter[str]
    weight_patches: Counter[str]
    fallbacks: list[str]
    remarks: list[str]
    memory: Memory | None  # None where PyTorch counts none
    compiled: bool
    findings: dict[str, dict[str, Finding]]  # by kind and block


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


def count_blocks(plan: Plan, fell_back: Container[Choice]) -> Counter[str]:
    """A block counts at the lowest level that any of its calls took. The keys are worded to follow a number."""
    unfused = f"on {plan.config.host.name}'s forward, with {{}} streamed"
    levels = plan.levels(fell_back).values()
    return Counter("fused" if each == [BLOCK] else unfused.format(" and ".join(each) or "nothing") for each in levels)


def count_layers(plan: Plan, fell_back: Container[Choice]) -> Counter[str]:
    linears, host = plan.config.settings.linears, plan.config.host
    theirs = {
        each.replacement.module for each in plan.choices if each.replacement.level == LINEAR and each in fell_back
    }
    return Counter(
        "exact, by keep_exact"
        if linears and name in linears.exact
        else "with INT8 weights, on a forward that is not Thyme's"
        if layer in theirs or host.source_of(layer) in theirs
        else host.why_not_int8(layer) or "INT8"
        for name, layer in plan.layers.items()
    )
