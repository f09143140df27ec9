"""The CUDA driver API, through ctypes."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_uint32, c_uint64, c_void_p
from types import TracebackType

import torch

from .errors import KernelError

_MAX_DYNAMIC_SHARED_BYTES = 8
_TENSOR_MAP_BYTES = 128
_OLD_DRIVER_STATUSES = (35, 200, 222, 803, 804)  # 200, an invalid image, is a cubin from a newer compiler
_UINT8, _NO_INTERLEAVE, _SWIZZLE_128B, _L2_PROMOTION_256B, _FILL_ZERO = 0, 0, 3, 3, 0


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError as error:
        raise KernelError(f"NVIDIA's driver does not load ({error}); install or update it") from error


def _call(function: str, *arguments: object) -> None:
    if status := getattr(_library(), function)(*arguments):
        text = c_char_p()
        _library().cuGetErrorString(status, byref(text))
        cure = "; update NVIDIA's driver" if status in _OLD_DRIVER_STATUSES else ""
        raise KernelError(f"{function} failed with CUDA error {status}: {(text.value or b'unknown').decode()}{cure}")


def newest_cuda() -> tuple[int, int]:
    """The newest CUDA that the driver runs."""
    number = c_int()
    _call("cuDriverGetVersion", byref(number))
    return number.value // 1000, number.value % 1000 // 10


@contextlib.contextmanager
def _management() -> Iterator[ctypes.CDLL | None]:
    """NVML, the management library, which a container may lack."""
    try:
        library = ctypes.CDLL("nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1")
    except OSError:
        library = None
    if library is None or library.nvmlInit_v2() != 0:
        yield None
        return
    try:
        yield library
    finally:
        library.nvmlShutdown()


@functools.cache
def version() -> str | None:
    """Such as "580.95.05"."""
    text = ctypes.create_string_buffer(96)
    with _management() as management:
        if management is not None:
            management.nvmlSystemGetDriverVersion(text, len(text))
    return text.value.decode() or None


def utilization(uuid: str) -> int | None:
    """The percentage of the last second or less in which any program ran a kernel on the card."""
    card, rates = c_void_p(), (c_uint32 * 2)()  # of the card, and of its memory
    with _management() as management:
        if management is None or management.nvmlDeviceGetHandleByUUID(uuid.encode(), byref(card)) != 0:
            return None
        return rates[0] if management.nvmlDeviceGetUtilizationRates(card, rates) == 0 else None


class Context:
    """A device's primary context, which torch uses too. Inside `with`, it is current on any thread."""

    def __init__(self, device_index: int) -> None:
        device, self._handle = c_int(), c_void_p()
        _call("cuInit", 0)
        _call("cuDeviceGet", byref(device), device_index)
        _call("cuDevicePrimaryCtxRetain", byref(self._handle), device)

    def is_current(self) -> bool:
        current = c_void_p()
        _call("cuCtxGetCurrent", byref(current))
        return current.value == self._handle.value

    def __enter__(self) -> None:
        _call("cuCtxPushCurrent_v2", self._handle)

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        _call("cuCtxPopCurrent_v2", byref(c_void_p()))


context = functools.cache(Context)


class Function:
    """A kernel that is loaded on one device."""

    def __init__(self, device_index: int, image: bytes, name: str, shared_bytes: int) -> None:
        self._context, module, self._handle = context(device_index), c_void_p(), c_void_p()
        self._device_index = device_index
        with self._context:
            _call("cuModuleLoadData", byref(module), image)
            _call("cuModuleGetFunction", byref(self._handle), module, name.encode())
            _call("cuFuncSetAttribute", self._handle, _MAX_DYNAMIC_SHARED_BYTES, shared_bytes)

    def launch(self, shape: tuple[int, ...], *parameters: bytes) -> None:
        """On torch's current stream. `shape` is the grid, the block and its shared bytes."""
        pointers = (c_char_p * len(parameters))(*parameters)
        # What Inductor and Triton call; torch.cuda.current_stream takes as long as the launch.
        stream = c_void_p(torch._C._cuda_getCurrentRawStream(self._device_index))
        if self._context.is_current():
            _call("cuLaunchKernel", self._handle, *shape, stream, pointers, None)
        else:
            with self._context:
                _call("cuLaunchKernel", self._handle, *shape, stream, pointers, None)


@functools.lru_cache(maxsize=4096)
def tensor_map(address: int, device_index: int, rows: int, row_bytes: int, stride: int, box_rows: int) -> bytes:
    """A TMA descriptor that reads a matrix as bytes, in swizzled boxes 128 bytes wide, with zeros past its edges."""
    buffer = ctypes.create_string_buffer(2 * _TENSOR_MAP_BYTES)
    aligned = ctypes.addressof(buffer) + -ctypes.addressof(buffer) % _TENSOR_MAP_BYTES
    geometry = (
        (c_uint64 * 2)(row_bytes, rows),
        (c_uint64 * 1)(stride),
        (c_uint32 * 2)(128, box_rows),
        (c_uint32 * 2)(1, 1),
    )
    modes = _NO_INTERLEAVE, _SWIZZLE_128B, _L2_PROMOTION_256B, _FILL_ZERO
    with context(device_index):
        _call("cuTensorMapEncodeTiled", c_void_p(aligned), _UINT8, 2, c_void_p(address), *geometry, *modes)
    return ctypes.string_at(aligned, _TENSOR_MAP_BYTES)
