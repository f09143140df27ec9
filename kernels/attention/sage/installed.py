"""Finds the installed SageAttention and its kernels, or says why not, with the cure."""

import functools
import importlib
import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from ...jit import KernelError
from ...notices import summary

PACKAGE = "sageattention"
PACKAGES = (PACKAGE, "triton")
REINSTALL = "install a SageAttention built for this card, Python, PyTorch and CUDA"

# The first pattern that an import's failure matches gives its cure.
_CURES = {
    r"No module named 'triton": "install Triton (on Windows, triton-windows) in the version that fits this PyTorch",
    r"GLIBCXX|CXXABI": "it needs a newer libstdc++: update the system's or conda's, or build SageAttention here",
    r"GLIBC_": "it needs a newer Linux: build SageAttention here",
    r"undefined symbol|procedure could not be found": f"it was built for another PyTorch: {REINSTALL}",
    r"libcudart|cudart64": f"it was built for another CUDA: {REINSTALL}",
    r"DLL load failed|WinError": f"{REINSTALL}, and Microsoft's Visual C++ Redistributable",
}


@functools.cache
def _imported(name: str) -> ModuleType | str:
    """The module, or why it does not import. A failure is kept, because a second try can register ops twice."""
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as failure:
        if isinstance(failure, ModuleNotFoundError) and failure.name == PACKAGE:
            return "SageAttention is not installed; it is optional, and `pip install sageattention` adds it"
        cure = next((cure for pattern, cure in _CURES.items() if re.search(pattern, str(failure))), REINSTALL)
        return f"{name} does not import ({summary(failure)}); {cure}"


def module(name: str = PACKAGE) -> ModuleType:
    found = _imported(name)
    if isinstance(found, str):
        raise KernelError(found)
    return found


def has_compiled_kernels() -> bool:
    """Version 2 always imports its quantisers' extension; version 1 is all Triton."""
    module()
    return f"{PACKAGE}._fused" in sys.modules


def kernel(extension: str, name: str) -> Callable[..., Any]:
    """From the extension module. In a stable-ABI wheel that is empty, and importing it registers torch ops."""
    for holder in (module(f"{PACKAGE}.{extension}"), getattr(torch.ops, PACKAGE + extension)):
        if hasattr(holder, name):
            return getattr(holder, name)
    raise KernelError(f"{PACKAGE}.{extension} has no {name}; update SageAttention to 2.2 or later")
