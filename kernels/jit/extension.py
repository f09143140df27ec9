"""The second route to our kernels: a shared library, built by the CUDA toolkit and opened with ctypes."""

import ctypes
import hashlib
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import torch

from .cache import cache_dir
from .compiler import SOURCE_DIR
from .errors import KernelError

EntryPoint = Callable[..., None]

_TOOLS = "the CUDA toolkit that matches PyTorch, a C++ compiler (MSVC on Windows) and ninja"


def toolkit_fault() -> str | None:
    if os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or shutil.which("nvcc"):
        return None
    return f"no nvcc was found; it needs {_TOOLS}"


def build_library(name: str, defines: Sequence[str], arch: int) -> Path:
    """csrc/`name`.cu as a library in the cache. This needs no GPU."""
    # With an arch among the flags, torch does not look for one in the environment.
    flags = [f"-gencode=arch=compute_{arch},code=sm_{arch}", *(f"-D{define}" for define in defines)]
    try:
        sources = [path.read_bytes() for path in sorted(SOURCE_DIR.glob("*.*"))]
        key = hashlib.sha256(repr((torch.__version__, flags, sources)).encode()).hexdigest()[:32]
        library = cache_dir() / f"{name}-sm_{arch}-{key}{'.dll' if sys.platform == 'win32' else '.so'}"
        if not library.exists():
            _build(name, flags, library)
    except Exception as failure:  # torch raises all kinds for a missing tool
        raise KernelError(f"its library did not build ({_first_error(failure)}); it needs {_TOOLS}") from failure
    return library


def open_library(path: Path, signatures: Mapping[str, Sequence[type]]) -> dict[str, EntryPoint]:
    """The entry points, which raise KernelError where the library returns a message."""
    try:
        library = ctypes.CDLL(str(path))
        return {name: _entry_point(library, name, arguments) for name, arguments in signatures.items()}
    except (OSError, AttributeError) as failure:
        with suppress(OSError):
            path.unlink()
        fault = "does not load" if isinstance(failure, OSError) else "lacks an entry point"
        raise KernelError(f"its library {fault} ({failure}); the next start builds it again") from failure


def _build(name: str, flags: list[str], library: Path) -> None:
    from torch.utils import cpp_extension  # slow to import, and it logs a warning without a GPU

    library.parent.mkdir(parents=True, exist_ok=True)
    # In a shared folder, torch would wait for ever on the lock of a build that was killed.
    with tempfile.TemporaryDirectory(dir=library.parent, ignore_cleanup_errors=True) as folder:
        built = cpp_extension.load(
            f"thyme_{name}",
            [str(SOURCE_DIR / f"{name}.cu")],
            extra_cuda_cflags=flags,
            build_directory=folder,
            is_python_module=False,
        )
        # Torch has loaded its file, so Windows may refuse to move that one.
        Path(shutil.copy(str(built), Path(folder) / "draft")).replace(library)


def _entry_point(library: ctypes.CDLL, name: str, argument_types: Sequence[type]) -> EntryPoint:
    function = getattr(library, name)
    function.argtypes, function.restype = argument_types, ctypes.c_char_p

    def call(*arguments: object) -> None:
        if message := function(*arguments):
            raise KernelError(f"{name} failed: {message.decode()}")

    return call


def _first_error(failure: Exception) -> str:
    """A failed build's message is ninja's whole log."""
    lines = str(failure).strip().splitlines() or [type(failure).__name__]
    return next((line for line in lines[1:] if re.search(r"\b(error|fatal|cannot|not found)\b", line)), lines[0])[:300]
