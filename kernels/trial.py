"""Another package's kernel is tried once on this card before it is trusted."""

from collections.abc import Callable

import torch
from torch import Tensor

from .dispatch import Call
from .jit import KernelError

_TOLERANCE = 0.08  # twice what the coarsest right kernel gives


def trial_inputs(call: Call, *shapes: tuple[int, ...]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, device="cpu").to(call.device, call.dtype) for shape in shapes]


def check_trial(run: Callable[[], Tensor], exact: Callable[[], Tensor], cure: str) -> None:
    try:
        # In this order, a kernel that writes nothing cannot find the answer in reused memory.
        found, expected = run().float(), exact().float()
        error = ((found - expected).norm() / expected.norm()).item()
    except Exception as failure:
        raise KernelError(f"its first call failed with {summary(failure)}; {cure}") from failure
    if not error < _TOLERANCE:
        raise KernelError(f"its first call gave wrong numbers, with a relative error of {error:.2g}; {cure}")


def summary(failure: BaseException) -> str:
    return ": ".join([type(failure).__name__, *str(failure).strip().splitlines()[:1]])
