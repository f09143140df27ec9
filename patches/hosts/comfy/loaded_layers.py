"""The converted layers that the host has loaded for a model, whose module tree all its clones share.

They are in that tree only while the host loads, moves or runs them. At any other time the source's layers are, so that
a node that reads the loader's model finds what it would at a fresh start, and ours stay on the card for the next run.
"""

import contextlib
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import comfy.model_management
import comfy.utils
from torch import Tensor

from ...settings import Module, Patcher

_ATTRIBUTE = "thyme_layers"
# Every clone puts back what `object_patches_backup` lists before it loads. So this entry tells us of another.
CLAIM = f"{_ATTRIBUTE}.claimed"


class Slot(NamedTuple):
    parent: Module
    source: Module


class Backup(NamedTuple):
    """As the host keeps a weight's original."""

    weight: Tensor
    inplace_update: bool = False


class LoadedLayers:
    def __init__(self, model: Patcher, slots: dict[str, Slot], layers: dict[str, Module]) -> None:
        self.slots, self.layers, self.placed = slots, layers, False
        self.sources = {layers[path]: slot.source for path, slot in slots.items()}
        # The host's notes name weights by their path, so those on our layers leave the tree with them.
        self._hosts_backup, self._hosts_pinned = model.backup, model.pinned
        self._backup: dict[str, Backup] = {}
        self._pinned: set[str] = set()
        self._owner = weakref.proxy(model.model)
        setattr(self._owner, _ATTRIBUTE, self)

    @staticmethod
    def of(model: Patcher) -> "LoadedLayers | None":
        return vars(model.model).get(_ATTRIBUTE)

    def place(self) -> None:
        if not self.placed:
            self._swap(self.layers)
            self._hosts_backup.update(self._backup)
            self._hosts_pinned.update(self._pinned)
        self.placed = True

    def withdraw(self) -> None:
        if self.placed:
            self._swap({path: slot.source for path, slot in self.slots.items()})
            self._backup = {key: self._hosts_backup.pop(key) for key in self._ours(self._hosts_backup)}
            self._pinned = self._ours(self._hosts_pinned)
            self._hosts_pinned -= self._pinned
        self.placed = False

    def keep_originals(self) -> None:
        """Then the host unloads a layer by taking its converted weight again, where it would copy it into new RAM."""
        for path, layer in self.layers.items():
            if layer.weight.is_cpu:
                self._hosts_backup.setdefault(f"{path}.weight", Backup(layer.weight))

    @property
    def claimed(self) -> bool:
        return True

    @claimed.setter
    def claimed(self, _: bool) -> None:
        self.release()

    def release(self) -> None:
        """What they hold on the card goes with the last reference to them, or is dynamic VRAM's to evict."""
        self.withdraw()
        self._unpin()
        for key, backup in self._backup.items():
            path, _, name = key.rpartition(".")
            comfy.utils.set_attr_param(self.layers[path], name, backup.weight)
        delattr(self._owner, _ATTRIBUTE)

    def __del__(self) -> None:
        """A dying model unpins only what is in its tree. RAM that is freed while pinned breaks later copies."""
        if not self.placed:
            self._unpin()

    def _unpin(self) -> None:
        while self._pinned:
            path, _, name = self._pinned.pop().rpartition(".")
            comfy.model_management.unpin_memory(getattr(self.layers[path], name))

    def _swap(self, modules: dict[str, Module]) -> None:
        for path, module in modules.items():
            self.slots[path].parent.add_module(path.rpartition(".")[2], module)

    def _ours(self, keys: dict[str, Backup] | set[str]) -> set[str]:
        return {key for key in keys if key.rpartition(".")[0] in self.layers}


@contextlib.contextmanager
def layers_in_place(model: Patcher, ours: bool = True) -> Iterator[None]:
    """Ours, or else the source's, for a while."""
    if (loaded := LoadedLayers.of(model)) is None or loaded.placed == ours:
        yield
        return
    begin, end = (loaded.place, loaded.withdraw) if ours else (loaded.withdraw, loaded.place)
    begin()
    try:
        yield
    finally:
        if LoadedLayers.of(model) is loaded:
            end()


def withdraw_layers(model: Patcher) -> None:
    if (loaded := LoadedLayers.of(model)) is not None:
        loaded.withdraw()
