"""Compiles every kernel for an arch, without a GPU, and holds each against that arch's limits."""

import functools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from ..kernels import catalog, jit
from ..kernels.backend import TENSOR_CORE_ARCHS
from ..kernels.cards import shared_limit

_REGISTERS_PER_BLOCK = 65536


@dataclass(frozen=True)
class CompiledKernel:
    kernel: str
    registers: int = 0
    spill_bytes: int = 0
    shared_bytes: int = 0
    fault: str | None = None

    def __str__(self) -> str:
        fault = f"\n    FAULT: {self.fault}" if self.fault else ""
        return f"  {self.registers:9} {self.spill_bytes:7} {self.shared_bytes:7}  {self.kernel}{fault}"


@dataclass(frozen=True)
class CompiledArch:
    arch: int
    kernels: list[CompiledKernel]
    fault: str | None = None

    @property
    def ok(self) -> bool:
        return not self.fault and not any(kernel.fault for kernel in self.kernels)

    def __str__(self) -> str:
        if self.fault:
            return f"sm{self.arch}: {self.fault}"
        sound = sum(not kernel.fault for kernel in self.kernels)
        heading = f"sm{self.arch}: {sound} of {len(self.kernels)} kernels compile and fit"
        return "\n".join([heading, "  registers  spills  shared  kernel", *map(str, self.kernels)])


def compile_all(arch: int) -> CompiledArch:
    if arch < TENSOR_CORE_ARCHS.start:
        return CompiledArch(arch, [], "Thyme has no kernels for this arch; they need sm80 (RTX 30) or newer")
    if fault := jit.compiler_fault(arch):
        return CompiledArch(arch, [], fault)
    with ThreadPoolExecutor() as pool:
        return CompiledArch(arch, list(pool.map(functools.partial(compile_one, arch=arch), catalog.variants(arch))))


def compile_one(variant: jit.Variant, arch: int) -> CompiledKernel:
    try:
        cubin = jit.build(variant, arch)
    except jit.KernelError as error:
        return CompiledKernel(str(variant), fault=str(error))
    return CompiledKernel(str(variant), cubin.registers, cubin.spill_bytes, cubin.shared_bytes, _excess(cubin, arch))


def _excess(cubin: jit.Cubin, arch: int) -> str | None:
    if cubin.spill_bytes:
        return f"it spills {cubin.spill_bytes} bytes"
    if cubin.shared_bytes > shared_limit(arch):
        return f"it needs more than the {shared_limit(arch)} bytes of shared memory that a block may have"
    if cubin.registers * cubin.variant.threads > _REGISTERS_PER_BLOCK:
        return f"its {cubin.variant.threads} threads need more than the {_REGISTERS_PER_BLOCK} registers of a block"
    return None
