"""The versions that a bug report needs."""

import platform
import re
from importlib import metadata
from pathlib import Path

import torch

from .jit import KernelError, driver, nvrtc

_PACKAGES = ("comfy-kitchen", "sageattention", "triton", "triton-windows")


def versions() -> dict[str, str | None]:
    return {
        "thyme": _own_version(),
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "hip": torch.version.hip,
        "driver": driver.version(),
        "nvrtc": _nvrtc_version(),
        **{package: _installed_version(package) for package in _PACKAGES},
    }


def _own_version() -> str | None:
    """A clone has its pyproject.toml, and an installed copy its metadata."""
    project = Path(__file__).parents[1] / "pyproject.toml"
    declared = project.is_file() and re.search(r'^version = "(.+)"', project.read_text("utf-8"), re.MULTILINE)
    return declared[1] if declared else _installed_version("comfy-thyme")


def _nvrtc_version() -> str | None:
    try:
        return nvrtc.version()
    except KernelError:
        return None


def _installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
