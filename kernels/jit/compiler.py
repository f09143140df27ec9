"""From a kernel's compile-time choices to its cubin. This needs no GPU."""

import functools
import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from . import cache, nvrtc
from .errors import KernelError

SOURCE_DIR = Path(__file__).parents[2] / "csrc"
_ELEMENTS = {torch.bfloat16: "BFloat", torch.float16: "Half"}


class Variant(NamedTuple):
    """The kernel `name` of csrc/`name`.cu, with its macros."""

    name: str
    defines: tuple[str, ...]
    threads: int  # the most that a block is launched with
    shared_bytes: int  # dynamic shared memory, at that many threads

    @classmethod
    def of(cls, name: str, dtype: torch.dtype, threads: int, shared_bytes: int = 0, **defines: int | str) -> "Variant":
        macros = {"element": _ELEMENTS[dtype], "threads": threads, "shared_bytes": shared_bytes, **defines}
        texts = (f"{key.upper()}={int(value) if isinstance(value, bool) else value}" for key, value in macros.items())
        return cls(name, tuple(texts), threads, shared_bytes)

    def __str__(self) -> str:
        return f"{self.name}({', '.join(self.defines)})"


@dataclass(frozen=True)
class Cubin:
    variant: Variant
    image: bytes
    log: str

    @property
    def registers(self) -> int:
        return self._total(r"Used (\d+) registers")

    @property
    def spill_bytes(self) -> int:
        return self._total(r"(\d+) bytes (?:spill stores|stack frame)")

    @property
    def shared_bytes(self) -> int:
        return self._total(r"(\d+) bytes smem") + self.variant.shared_bytes

    def _total(self, pattern: str) -> int:
        return sum(map(int, re.findall(pattern, self.log)))


def compiler_fault(arch: int) -> str | None:
    """Why nothing can be compiled for the arch, with the cure."""
    try:
        if arch not in nvrtc.supported_archs():
            return f"PyTorch's NVRTC {nvrtc.version()} does not know sm{arch}; install a PyTorch built for a newer CUDA"
    except KernelError as error:
        return str(error)
    return None


def build(variant: Variant, arch: int) -> Cubin:
    target = "sm_90a" if arch == 90 else f"sm_{arch}"
    options = [
        f"-arch={target}",
        "-std=c++17",
        "-default-device",
        "--ptxas-options=-v",
        *(f"-D{define}" for define in variant.defines),
    ]
    files = _source_files(f"{variant.name}.cu")
    key = hashlib.sha256(repr((nvrtc.version(), options, sorted(files.items()))).encode()).hexdigest()[:32]
    cache_name = f"{variant.name}-{target}-{key}.cubin"
    stored = cache.read(cache_name)
    if stored is None:
        image, log = nvrtc.compile_cubin(f"{variant.name}.cu", files, options)
        stored = log.encode() + b"\0" + image
        cache.write(cache_name, stored)
    log_bytes, _, image = stored.partition(b"\0")
    return Cubin(variant, image, log_bytes.decode())


@functools.cache
def _source_files(name: str) -> dict[str, bytes]:
    """The file and all that it includes."""
    try:
        files = {name: (SOURCE_DIR / name).read_bytes()}
    except OSError as error:
        raise KernelError(f"csrc/{name} cannot be read ({error.strerror}); reinstall Thyme") from error
    for header in re.findall(rb'#include "(.+?)"', files[name]):
        files |= _source_files(header.decode())
    return files
