import re

from ..notices import summary


class KernelError(RuntimeError):
    """A kernel could not be built, loaded or launched."""


def is_out_of_memory(failure: BaseException) -> bool:
    """In the words of PyTorch, the driver, cuBLAS or cuDNN."""
    return bool(re.search("OutOfMemory|out of memory|ALLOC_FAILED", summary(failure)))
