"""Signs that times say more about another program on the card than about the kernels. Such times are not stored."""

import statistics
from collections.abc import Sequence

import torch

from ..jit import driver

# A false alarm costs a trial at every start, so each limit is far from what a desktop on the same card does.
BUSY_PERCENT = 80
LEAST_FREE_BYTES = 64 << 20
SCATTER, SCATTERED_SHARE = 1.5, 0.25
_LONG_SECONDS = 0.001  # a shorter call is bound by Python, and scatters on an idle card too


def busy(device: torch.device) -> str | None:
    """Only before the child has launched anything."""
    if device.type != "cuda" or torch.version.hip:
        return None
    percent = driver.utilization(f"GPU-{torch.cuda.get_device_properties(device).uuid}")
    return f"another program kept the card {percent}% busy" if percent and percent >= BUSY_PERCENT else None


def full(device: torch.device) -> str | None:
    """Windows' driver raises no error then, but puts tensors in RAM, where kernels run many times slower."""
    is_full = device.type == "cuda" and torch.cuda.mem_get_info(device)[0] < LEAST_FREE_BYTES
    return "the card's memory was full" if is_full else None


def scattered(turns: Sequence[Sequence[float]]) -> str | None:
    """`turns` has the repeated times of each backend at each size."""
    ratios = [statistics.median(times) / min(times) for times in turns if min(times) >= _LONG_SECONDS]
    outliers = sum(ratio > SCATTER for ratio in ratios)
    return "the card's speed kept changing" if outliers > max(1, SCATTERED_SHARE * len(ratios)) else None
