"""Seeded inputs, made on the device."""

import torch
from torch import Tensor

from harness.measure import DEVICE

CHECKED_ROWS = 512


def gaussian(*shape: int, dtype: torch.dtype, seed: int = 0) -> Tensor:
    return torch.randn(shape, dtype=dtype, device=DEVICE, generator=torch.Generator(DEVICE).manual_seed(seed))


def checked_rows(count: int) -> Tensor:
    """Indices spread from the first row to the last, for when an exact result of every row would cost too much."""
    return torch.linspace(0, count - 1, min(count, CHECKED_ROWS), dtype=torch.float64, device=DEVICE).round().long()
