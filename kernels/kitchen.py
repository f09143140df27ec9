"""What both of comfy-kitchen's backends share. It is imported only on demand, because it imports Triton."""

import importlib
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from .cards import Card
from .notices import summary
from .tensors import vectorizable

CURE = "reinstall the comfy-kitchen that ComfyUI's requirements.txt names"


def kitchen_fault(card: Card) -> str | None:
    if card.kind == "cuda" and int((torch.version.cuda or "0").split(".")[0]) < 13:
        return (
            f"ComfyUI turns comfy-kitchen's CUDA kernels off below CUDA 13, and PyTorch has {torch.version.cuda}; "
            "install a PyTorch built for cu130 or later"
        )
    try:
        state = importlib.import_module("comfy_kitchen").list_backends()["cuda"]
    except Exception as failure:
        return f"comfy-kitchen does not import ({summary(failure)}); {CURE}"
    if card.kind == "cuda" and not state["available"]:
        return f"comfy-kitchen's CUDA kernels did not load ({state['unavailable_reason']}); {CURE}"
    if card.kind == "cuda" and state["disabled"]:
        return "comfy-kitchen's CUDA kernels are turned off; remove the option or the pack that turns them off"
    return None


def aligned(x: Tensor) -> Tensor:
    """A traced tensor has no address to check."""
    return x if torch.compiler.is_compiling() else vectorizable(x)


def on_device_of(x: Tensor) -> AbstractContextManager[object]:
    """Kitchen launches on the current device. Compiled code has selected it already."""
    return nullcontext() if torch.compiler.is_compiling() else torch.cuda.device_of(x)
