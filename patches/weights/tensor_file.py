"""Writes a safetensors file a tensor at a time. The library's own writer wants all of them in RAM at once."""

import errno
import functools
import itertools
import json
import os
import shutil
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor


def write_new(
    names: Iterable[Path], plan: dict[str, Tensor], tensors: Iterable[tuple[str, Tensor]], metadata: dict[str, str]
) -> Path:
    """Writes to the first free one of `names`, which share a folder, or else leaves nothing.

    `plan` gives each tensor's type and shape, and `tensors` their values, in any order.
    """
    names = iter(names)
    first = next(names)
    header, offsets = _header(plan, metadata)
    needed, free = len(header) + sum(tensor.nbytes for tensor in plan.values()), shutil.disk_usage(first.parent).free
    if needed > free:
        raise OSError(errno.ENOSPC, f"The file needs {needed / 1e9:.1f} GB, and its disk has {free / 1e9:.1f} GB free")
    draft = first.with_name(f"{uuid.uuid4().hex}.partial")
    try:
        with draft.open("xb") as file:
            file.write(header)
            for key, tensor in tensors:
                if (tensor.dtype, tensor.shape) != (plan[key].dtype, plan[key].shape):
                    raise ValueError(f"{key} is {tensor.dtype} {list(tensor.shape)}, which is not what was planned")
                file.seek(len(header) + offsets.pop(key))
                file.write(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
            if offsets:
                raise ValueError(f"{next(iter(offsets))} was planned, but never given")
            file.flush()
            os.fsync(file.fileno())
        return _publish(draft, itertools.chain([first], names))
    finally:
        draft.unlink(missing_ok=True)


def _header(plan: dict[str, Tensor], metadata: dict[str, str]) -> tuple[bytes, dict[str, int]]:
    entries: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    offsets, end = {}, 0
    # Wider types go first, so that every tensor is aligned when the file is mapped.
    for key, tensor in sorted(plan.items(), key=lambda item: -item[1].element_size()):
        offsets[key], end = end, end + tensor.nbytes
        entries[key] = {"dtype": _name_of(tensor.dtype), "shape": tensor.shape, "data_offsets": [offsets[key], end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, offsets


@functools.cache
def _name_of(dtype: torch.dtype) -> str:
    """The library's table of names is private, but its files are not."""
    ((_, entry),) = safetensors.deserialize(safetensors.torch.save({"": torch.empty(1, dtype=dtype)}))
    return entry["dtype"]


def _publish(draft: Path, names: Iterable[Path]) -> Path:
    for name in names:
        try:
            name.touch(exist_ok=False)  # a rename alone would replace a file that appeared meanwhile
        except FileExistsError:
            continue
        try:
            return draft.replace(name)
        except OSError:
            name.unlink()
            raise
    raise FileExistsError("Every name for the file is taken")
