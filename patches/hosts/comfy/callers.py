"""Which of a network's modules is calling attention. The host does not say, so Python's stack is asked."""

import re
import sys
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import NamedTuple

from torch import nn

from ...models.transformer import module_names
from ...settings import Module

# Only this frame's variables are read. Before Python 3.13, reading a forward's would keep its deleted tensors alive.
_MODULE_CALL = nn.Module._call_impl.__code__
_EXACT = re.compile(r"cross|attn2|\w_to_\w+_attn|audio_attn")  # cross-attention, and LTX's few tokens of audio


class Caller(NamedTuple):
    name: str  # by which the guard knows it
    stays_exact: bool


class Callers:
    def __init__(self, network: Module, blocks: Mapping[str, Module]) -> None:
        self._names = {part: name for part, name in module_names(network).items() if name}
        self._blocks = {part: name for name, block in blocks.items() for part in block.modules()}
        self._first: dict[str, Module] = {}

    def current(self) -> Caller | None:
        """A block's first self-attention goes by the block's name, and any other by its own."""
        module = next((each for each in _running_modules() if each in self._names), None)
        if module is None:
            return None
        name = self._names[module]
        if _EXACT.search(name):
            return Caller(name, True)
        block = self._blocks.get(module)
        return Caller(block if block and self._first.setdefault(block, module) is module else name, False)


def _running_modules() -> Iterator[Module]:
    """The innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code is _MODULE_CALL:
            yield frame.f_locals["self"]
        frame = frame.f_back
