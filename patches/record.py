"""Notes what a sampling run did, as it starts and ends. A record holds no tensor and no module."""

import weakref
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from ..kernels import attention, linear, notices
from ..kernels.dispatch import Call, Decision
from . import census
from .settings import Patcher, settings_of

if TYPE_CHECKING:
    from .install import Installation


@dataclass(frozen=True)
class Memory:
    """PyTorch's counters, in bytes. Its peak belongs to the whole process, and is not ours to reset."""

    held_before: int
    peak_before: int
    peak_after: int


@dataclass(frozen=True)
class Record:
    attention: dict[Call, Decision]
    linear: dict[Call, Decision]
    blocks: Counter[str]
    layers: Counter[str]
    weight_patches: Counter[str]
    fallbacks: list[str]
    memory: Memory | None  # None where PyTorch counts none
    compiled: bool


_records: "weakref.WeakKeyDictionary[Patcher, Record]" = weakref.WeakKeyDictionary()


def last_run(model: Patcher) -> Record | None:
    return _records.get(model)


class Recorder:
    def __init__(self, model: Patcher) -> None:
        self.model, self.device = weakref.ref(model), model.load_device
        notices.forget_recent()
        self.before = self._held_and_peak()

    def watch_backends(self) -> None:
        """Only once our forwards are in place: checking them and placing LoRAs call kernels too."""
        attention.dispatcher.forget_recent()
        linear.dispatcher.forget_recent()

    def finish(self, installation: "Installation | None") -> None:
        model = self.model()
        if model is None:
            return
        settings, after = settings_of(model), self._held_and_peak()
        record = Record(
            attention.dispatcher.recent(settings.attention_backend),
            linear.dispatcher.recent(settings.linear_backend),
            Counter() if installation is None else census.block_levels(installation.blocks, installation.forwards),
            Counter() if installation is None else census.layer_forms(model, installation.forwards),
            Counter() if installation is None else census.patch_means(model, installation.weight_patches),
            notices.recent(),
            Memory(*self.before, after[1]) if self.before and after else None,
            installation is not None and installation.is_compiled,
        )
        # Other nodes may stand between Thyme's last one and the sampler, and the report may be wired to any of them.
        while model is not None and settings_of(model) is settings:
            _records[model] = record
            model = model.parent

    def _held_and_peak(self) -> tuple[int, int] | None:
        if self.device.type != "cuda":
            return None
        return torch.cuda.memory_allocated(self.device), torch.cuda.max_memory_allocated(self.device)
