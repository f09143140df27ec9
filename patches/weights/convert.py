"""Rotates and quantises 16-bit or FP8 weights, into RAM or, where that is short, a mapped file."""

import errno
import mmap
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

import comfy.model_management
import comfy.utils
import folder_paths
import psutil
import torch
from torch import Tensor

from ...kernels.linear import quantize_weight
from ...kernels.linear.operands import GROUP, Quantized
from ...kernels.notices import notice, remark

T = TypeVar("T")

_RAM_SHARE = 1 / 3  # of what is free: a second expert, the text encoder and the host's pinned copies want some too
_SPARE_DISK = 1 << 30


class Converted(NamedTuple):
    codes: Tensor
    scales: Tensor
    mapped: str | None = None  # where, if they are in a file


def why_width_stays(width: int) -> str | None:
    return f"their input width, {width}, is no multiple of {GROUP}" if width % GROUP else None


def quantized(weight: Tensor) -> Quantized:
    # The quantiser rounds to its input's type on the way, and FP16 does so more finely than BF16.
    return quantize_weight(weight.to(torch.float16))


def convert_all(sizes: dict[T, int], read: Callable[[T], Tensor], home: torch.device) -> Iterator[tuple[T, Converted]]:
    """`sizes` are the weights' numbers of elements, and `read` gives one on the card."""
    folder = _folder_to_map_from(sum(sizes.values())) if sizes and home.type == "cpu" else None
    results = ((key, *quantized(read(key))) for key in with_progress(sizes))
    if folder is None:
        for key, codes, scales in results:
            # A copy from the card would fault its fresh pages in one at a time, where zeroing does so on every core.
            yield key, Converted(torch.zeros_like(codes, device=home).copy_(codes), scales.to(home))
        return
    # It has no name on Linux, and Windows deletes it with its last handle, so not even a crash leaves it behind.
    with tempfile.TemporaryFile(prefix="thyme-", dir=folder) as file:
        written = []
        for key, codes, scales in results:
            written.append((key, file.tell(), codes.shape, scales.cpu()))
            file.write(codes.cpu().numpy().data)
        file.flush()
        whole = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.int8)
    where = (
        f"{len(whole) / 1e9:.1f} GB of converted weights are mapped from a temporary file in {folder}, as RAM is short"
    )
    remark(where)
    for key, start, shape, scales in written:
        yield key, Converted(whole[start : start + shape.numel()].view(shape), scales, where)


def _folder_to_map_from(needed: int) -> Path | None:
    ram = psutil.virtual_memory().available
    if needed <= _RAM_SHARE * ram:
        return None
    folder = Path(folder_paths.get_temp_directory())
    folder.mkdir(parents=True, exist_ok=True)
    if needed + _SPARE_DISK <= (disk := shutil.disk_usage(folder).free):
        return folder
    shortage = (
        f"the converted weights need {needed / 1e9:.1f} GB; {ram / 1e9:.1f} GB of RAM is free, and {disk / 1e9:.1f} GB "
        f"in {folder}. Free some there, give ComfyUI another --temp-directory, or load an INT8 checkpoint"
    )
    if needed > ram + psutil.swap_memory().free:
        raise OSError(errno.ENOSPC, f"Nothing was converted, as {shortage}.")
    notice(f"RAM is short, but no file can be mapped: {shortage}")
    return None


def with_progress(items: Collection[T]) -> Iterator[T]:
    """Shows a progress bar, and lets the user cancel."""
    progress = comfy.utils.ProgressBar(len(items))
    for item in items:
        comfy.model_management.throw_exception_if_processing_interrupted()
        yield item
        progress.update(1)
