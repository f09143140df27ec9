"""Compiles csrc/ with the NVRTC that comes with PyTorch, caches the cubins, and launches them. No toolchain needed."""

from .cache import cache_dir
from .compiler import SOURCE_DIR, Cubin, Variant, build, compiler_fault
from .errors import KernelError, is_out_of_memory
from .launcher import launch, load
from .ops import kernel_op, launch_op

__all__ = [
    "SOURCE_DIR",
    "Cubin",
    "KernelError",
    "Variant",
    "build",
    "cache_dir",
    "compiler_fault",
    "is_out_of_memory",
    "kernel_op",
    "launch",
    "launch_op",
    "load",
]
