"""What the owner of a card that Thyme's own kernels cannot use can do about it."""

import torch

from .backend import TENSOR_CORE_ARCHS
from .cards import Card
from .jit import KernelError, driver


def advice(card: Card) -> str | None:
    if card.kind == "cuda" and card.arch not in TENSOR_CORE_ARCHS:
        return (
            "Thyme's kernels need an RTX 30 or newer. An RTX 20 gets INT8 from comfy-kitchen, with a PyTorch built for "
            "cu130 or later; on an older card, Thyme only saves memory"
        )
    if card.kind == "hip":
        return "On an AMD card, INT8 comes from comfy-kitchen or from a ROCm build of SageAttention: install either"
    if card.kind == "mps":
        return "Apple GPUs have no INT8 kernels, so Thyme only saves memory there: for speed, bypass its nodes"
    return _why_no_gpu() if card.kind == "cpu" and not torch.cuda.is_available() else None


def _why_no_gpu() -> str | None:
    """Says nothing on a machine without NVIDIA's driver, which has no GPU to repair."""
    try:
        newest = driver.newest_cuda()
    except KernelError:
        return None
    if torch.version.cuda is None:
        return "This PyTorch is built without CUDA: install a CUDA build from pytorch.org"
    if newest[0] < int(torch.version.cuda.split(".")[0]):
        return (
            f"NVIDIA's driver runs CUDA {newest[0]}.{newest[1]} at most, and PyTorch needs {torch.version.cuda}: "
            "update the driver"
        )
    return None
