"""Loads a variant on a device once, and launches it on torch's current stream there."""

import contextlib
import functools
import struct
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from ..cards import card_of
from . import driver
from .compiler import Variant, build

Field = Tensor | int | float | None
Record = tuple[list[driver.Launch], list[Field]]  # launches, and all their fields

_record: ContextVar[Record | None] = ContextVar("thyme_record", default=None)


@functools.cache
def load(variant: Variant, device: torch.device) -> driver.Function:
    image = build(variant, card_of(device).arch).image
    return driver.Function(device.index or 0, image, variant.name, variant.shared_bytes)


def pack(fields: Sequence[Field]) -> bytes:
    """A kernel's argument struct. Every field is 8 bytes: a pointer (null for None), an i64 or a double."""
    layout, pointers, nulls = _layout(*map(type, fields))
    values: list[Any] = list(fields)
    for position in pointers:
        values[position] = values[position].data_ptr()
    for position in nulls:
        values[position] = 0
    return layout.pack(*values)


@functools.cache
def _layout(*kinds: type) -> tuple[struct.Struct, list[int], list[int]]:
    layout = struct.Struct("".join("d" if issubclass(kind, float) else "q" for kind in kinds))
    pointers = [position for position, kind in enumerate(kinds) if issubclass(kind, Tensor)]
    return layout, pointers, [position for position, kind in enumerate(kinds) if kind is type(None)]


def launch(
    variant: Variant,
    device: torch.device,
    grid: tuple[int, ...],
    fields: Sequence[Field],
    *tensor_maps: bytes,
    threads: int | None = None,
) -> None:
    """A block of fewer `threads` than the variant allows gets its share of the shared memory."""
    if 0 in grid:
        return
    threads = threads or variant.threads
    shared_bytes = variant.shared_bytes * threads // variant.threads
    prepared = load(variant, device).prepare(grid, threads, shared_bytes, pack(fields), *tensor_maps)
    prepared()
    if (record := _record.get()) is not None:
        record[0].append(prepared)
        record[1].extend(fields)


@contextlib.contextmanager
def recording() -> Iterator[Record]:
    record: Record = [], []
    token = _record.set(record)
    try:
        yield record
    finally:
        _record.reset(token)
