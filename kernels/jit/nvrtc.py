"""NVRTC, through ctypes."""

import ctypes
import functools
import sys
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p

import torch

from .errors import KernelError


@functools.cache
def _library() -> ctypes.CDLL:
    if torch.version.cuda is None:
        raise KernelError("this PyTorch is not a CUDA build, so it has no NVRTC; install one from pytorch.org")
    major = torch.version.cuda.split(".")[0]
    # Importing torch has already loaded it, so the name alone finds it.
    name = f"nvrtc64_{major}0_0.dll" if sys.platform == "win32" else f"libnvrtc.so.{major}"
    try:
        library = ctypes.CDLL(name)
    except OSError as error:
        raise KernelError(f"PyTorch's {name} does not load ({error}); reinstall PyTorch from pytorch.org") from error
    library.nvrtcGetErrorString.restype = c_char_p
    return library


def _check(status: int, detail: str = "") -> None:
    if status:
        raise KernelError(f"NVRTC failed with {_library().nvrtcGetErrorString(status).decode()} {detail}".strip())


def version() -> str:
    major, minor = c_int(), c_int()
    _check(_library().nvrtcVersion(byref(major), byref(minor)))
    return f"{major.value}.{minor.value}"


def supported_archs() -> list[int]:
    count = c_int()
    _check(_library().nvrtcGetNumSupportedArchs(byref(count)))
    archs = (c_int * count.value)()
    _check(_library().nvrtcGetSupportedArchs(archs))
    return list(archs)


def compile_cubin(name: str, files: dict[str, bytes], options: list[str]) -> tuple[bytes, str]:
    """The cubin and the log for `files[name]`. Headers go in as text, so the pack's path never reaches the compiler."""
    library, program = _library(), c_void_p()
    headers = {header.encode(): text for header, text in files.items() if header != name}
    if tuple(map(int, version().split("."))) >= (12, 9):
        options = [*options, "--no-cache"]  # the driver's cache has no log, which is where registers and spills are
    texts, names = _strings(list(headers.values())), _strings(list(headers))
    _check(library.nvrtcCreateProgram(byref(program), files[name], name.encode(), len(headers), texts, names))

    def output(get_size: Callable[..., int], get_bytes: Callable[..., int]) -> bytes:
        size = c_size_t()
        _check(get_size(program, byref(size)))
        buffer = ctypes.create_string_buffer(size.value)
        _check(get_bytes(program, buffer))
        return buffer.raw

    try:
        status = library.nvrtcCompileProgram(program, len(options), _strings([option.encode() for option in options]))
        log = output(library.nvrtcGetProgramLogSize, library.nvrtcGetProgramLog).decode(errors="replace").strip("\0\n")
        _check(status, f"on {name}: {log}")
        return output(library.nvrtcGetCUBINSize, library.nvrtcGetCUBIN), log
    finally:
        library.nvrtcDestroyProgram(byref(program))


def _strings(items: list[bytes]) -> "ctypes.Array[c_char_p]":
    return (c_char_p * len(items))(*items)
