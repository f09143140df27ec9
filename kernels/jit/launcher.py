"""Loads a variant on a device once, and launches it on torch's current stream there."""

import functools
import struct
from collections.abc import Sequence
from ctypes import c_void_p

import torch
from torch import Tensor

from ..cards import card_of
from . import driver
from .compiler import Variant, build

Field = Tensor | int | float | None


@functools.cache
def load(variant: Variant, device: torch.device) -> c_void_p:
    image = build(variant, card_of(device).arch).image
    with driver.context(device.index or 0):
        return driver.load_function(image, variant.name, variant.shared_bytes)


def pack(fields: Sequence[Field]) -> bytes:
    """A kernel's argument struct. Every field is 8 bytes: a pointer (null for None), an i64 or a double."""
    layout = "".join("d" if isinstance(field, float) else "q" for field in fields)
    return struct.pack(layout, *(f.data_ptr() if isinstance(f, Tensor) else 0 if f is None else f for f in fields))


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
    function = load(variant, device)
    threads = threads or variant.threads
    shared_bytes = variant.shared_bytes * threads // variant.threads
    stream = torch.cuda.current_stream(device).cuda_stream
    with driver.context(device.index):
        driver.launch(function, grid, threads, shared_bytes, stream, [pack(fields), *tensor_maps])
