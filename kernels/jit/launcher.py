"""Loads a variant on a device once, and launches it on torch's current stream there."""

import contextlib
import functools
import struct
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..cards import card_of
from . import driver
from .compiler import Variant, build
from .errors import KernelError, is_out_of_memory

Field = Tensor | int | float | None


class TensorMap(NamedTuple):
    """A matrix that a kernel reads through TMA."""

    matrix: Tensor
    box_rows: int

    @property
    def geometry(self) -> tuple[int, ...]:
        (rows, columns), size = self.matrix.shape, self.matrix.element_size()
        return self.matrix.get_device(), rows, columns * size, self.matrix.stride(0) * size, self.box_rows


class Launch:
    """All but its addresses: those of its fields' tensors, and then of its maps'."""

    def __init__(
        self, function: driver.Function, shape: tuple[int, ...], fields: Sequence[Field], maps: Sequence[TensorMap]
    ) -> None:
        self.function, self.shape, self.geometries = function, shape, [each.geometry for each in maps]
        self.layout, self.pointers = _layout(*map(type, fields))
        self.numbers: list[Any] = [field if isinstance(field, int | float) else 0 for field in fields]

    def __call__(self, addresses: Sequence[int]) -> None:
        values, rest = self.numbers.copy(), iter(addresses)
        for position in self.pointers:
            values[position] = next(rest)
        maps = [driver.tensor_map(next(rest), *geometry) for geometry in self.geometries]
        self.function.launch(self.shape, self.layout.pack(*values), *maps)


Record = list[tuple[Launch, list[Tensor]]]

_record: ContextVar[Record | None] = ContextVar("thyme_record", default=None)


@functools.cache
def load(variant: Variant, device: torch.device) -> driver.Function:
    image = build(variant, card_of(device).arch).image
    loaded = functools.partial(driver.Function, device.index or 0, image, variant.name, variant.shared_bytes)
    try:
        return loaded()
    except KernelError as error:
        if not is_out_of_memory(error):
            raise
    torch.cuda.empty_cache()  # code goes into the card's memory too, of which PyTorch keeps all that it has ever used
    return loaded()


@functools.cache
def _layout(*kinds: type) -> tuple[struct.Struct, list[int]]:
    """A kernel's argument struct, and its pointers' places. Every field is 8 bytes: a pointer, an i64 or a double."""
    layout = struct.Struct("".join("d" if issubclass(kind, float) else "q" for kind in kinds))
    return layout, [position for position, kind in enumerate(kinds) if issubclass(kind, Tensor)]


def launch(
    variant: Variant,
    device: torch.device,
    grid: tuple[int, ...],
    fields: Sequence[Field],
    *tensor_maps: TensorMap,
    threads: int | None = None,
) -> None:
    """A block of fewer `threads` than the variant allows gets its share of the shared memory."""
    if 0 in grid:
        return
    threads = threads or variant.threads
    shared_bytes = variant.shared_bytes * threads // variant.threads
    shape = (*(*grid, 1, 1)[:3], threads, 1, 1, shared_bytes)
    prepared = Launch(load(variant, device), shape, fields, tensor_maps)
    tensors = [field for field in fields if isinstance(field, Tensor)] + [each.matrix for each in tensor_maps]
    prepared([x.data_ptr() for x in tensors])
    if (record := _record.get()) is not None:
        record.append((prepared, tensors))


@contextlib.contextmanager
def recording() -> Iterator[Record]:
    record: Record = []
    token = _record.set(record)
    try:
        yield record
    finally:
        _record.reset(token)
