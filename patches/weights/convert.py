"""Rotates and quantises a 16-bit or FP8 weight, for either host and for saving."""

from collections.abc import Collection, Iterator
from typing import TypeVar

import comfy.model_management
import comfy.utils
import torch
from torch import Tensor

from ...kernels.linear import quantize_weight
from ...kernels.linear.operands import GROUP, Quantized

T = TypeVar("T")


def why_width_stays(width: int) -> str | None:
    return f"their input width, {width}, is no multiple of {GROUP}" if width % GROUP else None


def converted(weight: Tensor, home: torch.device) -> Quantized:
    # The quantiser rounds to its input's type on the way, and FP16 does so more finely than BF16.
    codes, scales = quantize_weight(weight.to(torch.float16))
    # A copy from the card would fault its fresh pages in one at a time, where zeroing does so on every core.
    return torch.zeros_like(codes, device=home).copy_(codes), scales.to(home)


def with_progress(items: Collection[T]) -> Iterator[T]:
    """Shows a progress bar, and lets the user cancel."""
    progress = comfy.utils.ProgressBar(len(items))
    for item in items:
        comfy.model_management.throw_exception_if_processing_interrupted()
        yield item
        progress.update(1)
