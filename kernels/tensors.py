"""Small checks and helpers that every operation shares."""

import math
from collections.abc import Collection

import torch
from torch import Tensor


def ceil_div(count: int, unit: int) -> int:
    return (count + unit - 1) // unit


def vectorizable(x: Tensor) -> Tensor:
    """`x` if the kernels' 16-byte loads can read it, else a copy that they can."""
    *outer, inner = x.stride()
    if inner == 1 and (x.data_ptr() | math.gcd(*outer) * x.itemsize) % 16 == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def check_choice(argument: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ValueError(f"{argument} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def check_floating(argument: str, x: Tensor) -> None:
    if not x.is_floating_point() or x.element_size() < 2:
        raise TypeError(f"{argument} must be a floating-point tensor of 16 bits or more, not {x.dtype}")


def check_device(device: torch.device, **tensors: Tensor | None) -> None:
    for argument, x in tensors.items():
        if x is not None and x.device != device:
            raise ValueError(f"{argument} is on {x.device}, but the other arguments are on {device}")
