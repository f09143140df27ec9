"""What Sage's launches assume: the current device, the default stream, 16-byte loads and 32-bit offsets."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ...tensors import vectorizable
from ..peer import MOST_ELEMENTS, TOO_LARGE

NHD = 0  # Sage's number for our layout


def obstacle(*tensors: Tensor) -> str | None:
    """Why Sage cannot be launched on these tensors now."""
    if any(x.numel() > MOST_ELEMENTS for x in tensors):
        return TOO_LARGE
    if torch.cuda.is_current_stream_capturing():
        return "a CUDA graph cannot capture its launches on the default stream"
    return None


def reachable(x: Tensor) -> Tensor:
    """`x` if Sage can address it, else a copy that it can."""
    span = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return vectorizable(x) if span < MOST_ELEMENTS else x.contiguous()


@contextmanager
def on_default_stream(x: Tensor) -> Iterator[None]:
    """Puts the launches inside in order with the current stream, whichever of the two streams a build uses.

    Results must be allocated outside, so that the allocator ties them to the caller's stream.
    """
    with torch.cuda.device_of(x):
        current, default = torch.cuda.current_stream(), torch.cuda.default_stream()
        if current == default:
            yield
            return
        default.wait_stream(current)
        try:
            with torch.cuda.stream(default):
                yield
        finally:
            current.wait_stream(default)
